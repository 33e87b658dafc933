"""A step's inputs and outputs as host arrays. Every rank of a replica gets the same inputs, and needs nothing else."""

from typing import Any, NamedTuple

import numpy as np

from meshserve.model.adapters.adapter import Adapter


class SlotSetup(NamedTuple):
    """The device state to write for a sequence that has just been given a slot."""

    slot: int
    # By group, the pages found in the prefix cache. Empty if there were none.
    pages: list[np.ndarray]
    # The slot's marks and biases, if its sampling uses them.
    history: list[np.ndarray]


class TileBatch(NamedTuple):
    """Image tiles for the vision encoder, and the cache slots that take their features."""

    pixels: np.ndarray
    slots: np.ndarray
    # The rows and columns of the image's features, where it is encoded whole.
    grid: np.ndarray


class ForwardInput(NamedTuple):
    """The inputs of one forward pass. A `SampleInput` always follows it."""

    # Counts from 1, so that a rank can tell if it has missed a step.
    number: int
    # "prefill" or "decode", and its bucket.
    step: str
    size: int
    # The tokens, positions and page numbers, in one array for one transfer.
    packed: np.ndarray
    setups: list[SlotSetup]
    tiles: list[TileBatch]
    # By LoRA slot, the adapters to load before the pass.
    adapters: dict[int, Adapter]
    # Whether it is for the draft model.
    drafts: bool = False


class LogitsBatch(NamedTuple):
    """A batch of positions to compute logits for, and how to sample from them."""

    # A column for each, with three rows: its index among the step's tokens, its sequence's slot, and its LoRA slot.
    rows: np.ndarray
    wants_logprobs: bool
    # For prompt logprobs, the prompt's own next tokens. None to sample.
    token_ids: np.ndarray | None = None
    # None if every row is greedy.
    settings: np.ndarray | None = None
    masks: np.ndarray | None = None


class SampleInput(NamedTuple):
    """The logits to compute and the tokens to sample after a forward pass."""

    batches: list[LogitsBatch]
    # For a pooling model instead, the step's size and the fields of `PooledRows`, one below another.
    size: int = 0
    pooled_rows: np.ndarray | None = None
    # For a speculation head, the token that follows each of the step's. The sampled ones are filled in on the devices.
    next_token_ids: np.ndarray | None = None


class DraftInput(NamedTuple):
    """The sequences that a speculation head is to draft for, right after a step that they were in."""

    # A column for each. The rows are its last accepted token's index in that step, and the page of each later token.
    rows: np.ndarray
    # As the sampler takes them, for the first draft token.
    settings: np.ndarray


class PageCopy(NamedTuple):
    """A copy of KV pages between two steps: out of the cache, or into it if there are `contents`."""

    pages: np.ndarray
    contents: list[np.ndarray] | None = None


class SamplerOutput(NamedTuple):
    """The tokens and logprobs of one `LogitsBatch`, on the devices or read back."""

    token_ids: Any
    # The columns of `Logprobs`, or none.
    logprobs: list[Any]
    # A pooling model's vectors, for which there are no tokens.
    pooled: Any = None


class StepResult(NamedTuple):
    """A step's outputs, on their way from the last pipeline stage's host to the leader."""

    outputs: list[SamplerOutput]
