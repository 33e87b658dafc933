"""Decides when to draft: while a step has rows to spare, for sequences whose drafts have been accepted."""

import time
from typing import Protocol

from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.config.speculation import SpeculativeConfig
from meshserve.serving.engine.interface import Runner
from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.output import SchedulerOutput
from meshserve.serving.engine.scheduler.scheduler import Scheduler
from meshserve.serving.engine.scheduler.sequence import Sequence
from meshserve.serving.engine.spec_decode.backoff import Backoff
from meshserve.serving.engine.spec_decode.draft_head import HeadDrafter
from meshserve.serving.engine.spec_decode.draft_model import ModelDrafter
from meshserve.serving.engine.spec_decode.ngrams import NgramDrafter
from meshserve.serving.util.progress import Progress

# With less of a draft accepted, the longer step has cost more than it saved.
_BREAK_EVEN_ACCEPTANCE = 1 / 3
_MOST_MISSES = 6


class Drafter(Protocol):
    """Proposes draft tokens."""

    def should_draft(self, sequence: Sequence) -> bool:
        """Whether a draft for this sequence is likely to be accepted. It must be cheap, since every step asks."""

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """For each of these sequences, at most that many draft tokens."""


class Speculator:
    """Asks a drafter for tokens where the step has room for them, and tracks how each sequence's drafts fare."""

    def __init__(self, drafter: Drafter, config: SpeculativeConfig, scheduler: Scheduler, capacity: Capacity) -> None:
        # N-grams cost nothing to look up, and their own rule keeps the steps from growing in vain.
        self._backoff = Backoff() if config.backoff and config.method != "ngram" else None
        # When the last step ended, and how many programs had been compiled by then.
        self._last_end = 0.0
        self._programs = 0
        self._drafter = drafter
        self._scheduler = scheduler
        self._capacity = capacity
        self._most_sequences = min(capacity.verified_tokens // 2, config.disable_by_batch_size or 2**31)
        self._longest = config.max_model_len or capacity.max_model_len

    def draft_counts(self) -> dict[Sequence, int]:
        """How many tokens to draft for which sequences, as far as can be told from the tokens that the host has."""
        if len(self._scheduler) > self._most_sequences:
            return {}
        running = self._scheduler.running
        if not running or any(sequence.computed < sequence.length - 1 for sequence in running):
            return {}
        if self._backoff and not self._backoff.allows(len(running)):
            return {}
        each = self._capacity.draft_tokens_for(len(running))
        return {
            sequence: count
            for sequence in running
            if (count := min(each, min(sequence.final_length, self._longest) - sequence.length - 1)) > 0
            and sequence.generated
            and self._drafter.should_draft(sequence)
        }

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """The draft tokens for `draft_counts`. No step may be in flight."""
        return self._drafter.propose(counts) if counts else {}

    def observe(self, batch: SchedulerOutput) -> None:
        """Takes note of how a step's drafts have fared, and of its time. Record its tokens first."""
        accepted_tokens = 0
        for chunk in (chunk for chunk in batch.chunks if chunk.draft):
            sequence = chunk.sequence
            accepted = chunk.draft_tokens_up_to(sequence.computed - 1)
            accepted_tokens += accepted
            self._scheduler.count_accepted(accepted)
            missed = accepted < _BREAK_EVEN_ACCEPTANCE * len(chunk.draft)
            sequence.misses = min(sequence.misses + 1, _MOST_MISSES) if missed else sequence.misses // 2
            sequence.drafted_at = len(sequence.token_ids)
        if self._backoff:
            self._time(batch, accepted_tokens, self._backoff)

    def _time(self, batch: SchedulerOutput, accepted_tokens: int, backoff: Backoff) -> None:
        now = time.perf_counter()
        seconds = now - self._last_end
        self._last_end = now
        has_compiled = self._programs != Progress.programs_compiled
        self._programs = Progress.programs_compiled
        if has_compiled or batch.admitted or batch.tokens - batch.draft_tokens > batch.sequences:
            return
        if batch.draft_tokens:
            backoff.add_drafted_step(batch.sequences, accepted_tokens, seconds)
        else:
            backoff.add_plain_step(batch.sequences, seconds)


def make_speculator(runner: Runner, scheduler: Scheduler, config: EngineConfig) -> Speculator | None:
    """None unless the config asks for speculation."""
    if not (speculation := config.speculation):
        return None
    drafter: Drafter
    if runner.capacity.has_draft_head:
        drafter = HeadDrafter(runner, scheduler)
    elif runner.draft:
        drafter = ModelDrafter(runner.draft, runner.vocab_size, prefix_caching=config.enable_prefix_caching)
    else:
        drafter = NgramDrafter(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
    return Speculator(drafter, speculation, scheduler, runner.capacity)
