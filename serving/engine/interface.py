"""What the engine needs of whatever runs its model. `ModelRunner` implements it on devices. It imports no JAX."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.output import SchedulerOutput
from meshserve.serving.engine.scheduler.sequence import Sequence
from meshserve.serving.protocol.engine_messages import Task, TokenLogprobs

# By request id: a bitmask for the next token, and one more for each draft token that may be accepted.
Masks = Mapping[int, list[np.ndarray]]
# A sequence, a token id, and its logprobs if they were asked for. Plain tuples are the quickest to make.
TokenResult = tuple[Sequence, int, TokenLogprobs | None]


class StepOutput(NamedTuple):
    """The results of one step, on the host."""

    # One for each fast-path decode.
    decoded_ids: list[int]
    # The prompt tokens whose logprobs were asked for.
    prompt_tokens: list[TokenResult]
    # One for each chunk that samples, and one more for each draft token that was accepted.
    sampled_tokens: list[TokenResult]
    # For a pooling model instead, the vector of each prompt that has ended.
    pooled: tuple[tuple[Sequence, np.ndarray], ...] = ()


class StepFuture(Protocol):
    """A step that has been dispatched."""

    def result(self) -> StepOutput:
        """Waits for it. Steps must be waited for in order."""


class HeadOrder(NamedTuple):
    """Indices that take a page's KV heads to the model's own, and back to the devices' with copies and padding."""

    stored: np.ndarray
    held: np.ndarray


class PageFormat(NamedTuple):
    """What a replica's KV pages are like."""

    # The same for two replicas that can use each other's.
    name: str
    # One for each array of a block.
    heads: list[HeadOrder]
    page_bytes: int


class PageCopier(Protocol):
    """Copies `capacity.copied_pages` KV pages at a time, between steps. A page past the last is padding."""

    def read_pages(self, pages: np.ndarray) -> Callable[[], list[np.ndarray]]:
        """Dispatches a read. Any thread may call the result, which waits for the contents."""

    def stage_pages(self, contents: list[np.ndarray]) -> Any:
        """Brings contents to the devices, and waits for that. It is for a thread other than the engine's."""

    def write_pages(self, pages: np.ndarray, staged: Any) -> None:
        """Dispatches a write of what `stage_pages` gave."""


class Runner(Protocol):
    """Runs scheduled batches. `execute` and `sample` are apart so that masks can be made while the model runs."""

    capacity: Capacity
    vocab_size: int

    @property
    def draft(self) -> "Runner | None":
        """The draft model's runner, if there is one."""

    def execute(self, batch: SchedulerOutput) -> None:
        """Dispatches the model's forward pass, without waiting for it. `sample` must follow."""

    def sample(self, batch: SchedulerOutput, masks: Masks) -> StepFuture:
        """Dispatches the choice of the batch's tokens, without waiting for it."""

    def draft_with_head(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        """The speculation head's drafts, for those of these that were in the last step. None may be in flight."""

    def run_task(self, task: Task) -> str | None:
        """Runs a utility call's task on every rank, and returns its error if it failed. No step may be in flight."""
