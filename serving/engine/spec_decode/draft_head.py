"""Draft tokens from the model's own speculation head: EAGLE-3 or MTP."""

from meshserve.serving.engine.interface import Runner
from meshserve.serving.engine.scheduler.scheduler import Scheduler
from meshserve.serving.engine.scheduler.sequence import Sequence


class HeadDrafter:
    """A `Drafter` for a head that runs after each of the model's steps, and keeps its cache in the model's pages."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._most_tokens = runner.capacity.max_draft_tokens

    def should_draft(self, sequence: Sequence) -> bool:
        return sequence.length + self._most_tokens <= self._runner.capacity.max_model_len

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        # It writes to its cache for each draft token but the first.
        ready = [each for each in counts if self._scheduler.reserve(each, each.computed + self._most_tokens - 1)]
        return {sequence: draft[: counts[sequence]] for sequence, draft in self._runner.draft_with_head(ready).items()}
