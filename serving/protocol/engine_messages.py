"""The commands that an engine takes and the reports that it gives: token ids, pixels and settings in, token ids out."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from meshserve.model.adapters.adapter import Adapter
from meshserve.serving.protocol.sampling_params import SamplingParams


class EngineError(RuntimeError):
    """The engine has failed or been closed, through no fault of the request."""


class Vocabulary(NamedTuple):
    """What a grammar needs to know of the tokens. Sent before the first request that has one."""

    tokenizer_json: str
    size: int
    eos_token_ids: tuple[int, ...]


class Constraints(NamedTuple):
    """The limits on which tokens a request may sample."""

    # In llguidance's form.
    grammar: str | None
    allowed_token_ids: list[int] | None
    # The last token of each may not follow the others.
    banned_sequences: list[list[int]]


class PromptImage(NamedTuple):
    """One image of a prompt, cut into the tiles that the vision encoder takes."""

    # Of the tiles and the features.
    digest: bytes
    tiles: list[np.ndarray]
    # Where its tokens are in the prompt, and what stands at each, as in `TiledImage`.
    positions: np.ndarray
    features: np.ndarray
    grid: tuple[int, int] | None = None


class PoolingSpans(NamedTuple):
    """Where the parts of a pooling model's prompt begin."""

    # The tokens before this position are not pooled.
    first_pooled: int
    # An encoder's tokens are of its second type from here on, as those of a pair's second text are.
    second_type: int


class KVSource(NamedTuple):
    """The address at which a replica gives out its KV pages."""

    host: str
    port: int


@dataclass(frozen=True)
class TokenRequest:
    """One sample of one prompt, already checked against the engine's limits."""

    # Never reused, so a late update cannot reach the wrong request.
    id: int
    prompt: list[int]
    params: SamplingParams
    # These take the place of their namesakes in `params`, with the model's defaults and limits applied.
    seed: int
    max_tokens: int
    stop_token_ids: frozenset[int]
    constraints: Constraints | None = None
    # Only requests with the same salt share pages.
    cache_salt: bytes = b""
    # In the order of the prompt.
    images: tuple[PromptImage, ...] = ()
    # Crosses the boundary without its layers, which the engine has been sent once.
    adapter: Adapter | None = None
    # Set for a pooling model, which gives one vector and no tokens.
    pooling: PoolingSpans | None = None
    # Lower goes first, under the priority policy.
    priority: int = 0
    # The replica that has computed its prompt.
    kv_source: KVSource | None = None
    # Set if it has been moved from a replica that failed: the tokens that its client already has.
    generated: list[int] | None = None
    # And the id of the first request that it was submitted with.
    group: int | None = None


class TokenLogprobs(NamedTuple):
    """The model's own logprobs at one position, before any sampling setting."""

    token_id: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class TokenUpdate(NamedTuple):
    """One new token of one request, or a pooling model's whole result."""

    request_id: int
    token_id: int
    finish_reason: str | None
    logprobs: TokenLogprobs | None
    # It may be left at zero after a request's first token.
    cached_tokens: int
    # For every prompt token but the first. Comes with a request's first token.
    prompt_logprobs: list[TokenLogprobs] | None
    # The pooler's vector, in float32. The token id then means nothing.
    pooled: np.ndarray | None = None


class Submit(NamedTuple):
    """Adds requests. The samples of a prompt share its objects, which cross to another process once."""

    requests: list[TokenRequest]


class Abort(NamedTuple):
    """Ends requests. Ids that have already ended are ignored."""

    request_ids: list[int]


class ForgetAdapter(NamedTuple):
    """Drops an adapter from the engine's host memory. Requests that have been submitted keep it."""

    digest: bytes


class Trace(NamedTuple):
    """Starts a profile, or with no folder ends it."""

    folder: str | None


class NewWeights(NamedTuple):
    """Replaces the model's weights."""

    # A hub name, a folder, or arrays by their names in a checkpoint.
    source: str | dict[str, np.ndarray]


class PauseAndRun(NamedTuple):
    """Gives a function in the engine's own process the model, and the cache's memory, until it returns."""

    function: Callable[[Any], None]


class ResetPrefixCache(NamedTuple):
    """Forgets every cached page. Running requests are computed again."""


class Sleep(NamedTuple):
    """Ends the ranks' processes, which gives their devices back, or with `False` starts them again."""

    is_asleep: bool


Task = Trace | NewWeights | PauseAndRun | ResetPrefixCache | Sleep


class UtilityCall(NamedTuple):
    """A task for every rank, between two steps."""

    number: int
    task: Task


class UtilityResult(NamedTuple):
    """The outcome of the `UtilityCall` with this number."""

    number: int
    # None if it succeeded.
    error: str | None


class Shutdown(NamedTuple):
    """Ends the engine's loop."""


Command = Vocabulary | Adapter | ForgetAdapter | Submit | Abort | UtilityCall | Shutdown


class EngineLoad(NamedTuple):
    """The scheduler's gauges and counters, for metrics."""

    running: int = 0
    waiting: int = 0
    pages_in_use: int = 0
    # Since the engine started.
    preemptions: int = 0
    steps: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    # From the host's memory or another replica.
    loaded_tokens: int = 0
    # For each position in a draft, how often its token was accepted.
    accepted_by_position: tuple[int, ...] = ()

    @classmethod
    def total(cls, loads: Iterable["EngineLoad"]) -> "EngineLoad":
        *counts, by_position = zip(*loads, strict=True)
        accepted = tuple(map(sum, itertools.zip_longest(*by_position, fillvalue=0)))
        return cls._make([*map(sum, counts), accepted])


class StepReport(NamedTuple):
    """All that the engine tells the front end after one step."""

    updates: list[TokenUpdate]
    load: EngineLoad
    # By request id, why a sample cannot go on. The fault is its own.
    failures: dict[int, str]
    utility_results: tuple[UtilityResult, ...] = ()
    # By request id, further tokens that are neither first nor last and have no logprobs. That is nearly all of them.
    fast_path_tokens: Mapping[int, int] = {}
    # The ids of the requests that have joined the batch.
    admitted: tuple[int, ...] = ()
    # Set by a replica that gives out its KV pages.
    kv_source: KVSource | None = None

    def all_updates(self) -> list[TokenUpdate]:
        plain = self.fast_path_tokens.items()
        return [TokenUpdate(request_id, token_id, None, None, 0, None) for request_id, token_id in plain] + self.updates


class RequestsLost(NamedTuple):
    """Requests that are not moved again, since a second replica has failed under them."""

    request_ids: list[int]
    reason: str


class ReplicasServing(NamedTuple):
    """How many replicas take requests, whenever that changes."""

    replicas: int


class AdaptableWeights(NamedTuple):
    """The shapes of the weights that adapters may change, which are known before any is loaded."""

    adaptable: dict[str, tuple[int, int]]
    dtype: str


@dataclass(frozen=True)
class EngineInfo:
    """What the engine settled on at start-up."""

    vocab_size: int
    max_model_len: int
    dtype: str
    device_kind: str
    tensor_parallel_size: int
    attention: str
    num_pages: int
    page_size: int
    # On the fullest device.
    weight_bytes: int = 0
    cache_bytes: int = 0
    # The pages that each replica can keep in host memory.
    host_pages: int = 0
    # The shapes of the weights that adapters may change.
    adaptable: dict[str, tuple[int, int]] = field(default_factory=dict)
