"""Continuous batching: first come, first served, with the newest request giving way when pages run out."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from meshserve.serving.messages import EngineLoad, TokenRequest
from meshserve.serving.scheduling.page_pool import PagePool
from meshserve.serving.scheduling.prefix_cache import PrefixCache
from meshserve.serving.scheduling.sequence import Sequence


@dataclass(frozen=True)
class Capacity:
    """The pages hold at least `max_model_len` tokens, and a step at least one token of every sequence."""

    num_pages: int
    page_size: int
    max_model_len: int
    max_sequences: int
    max_step_tokens: int


class Chunk(NamedTuple):
    """The positions [start, end) of a sequence, run in one step."""

    sequence: Sequence
    slot: int
    start: int
    end: int
    samples: bool
    # The positions whose logits give prompt logprobs.
    scored: range


@dataclass
class StepPlan:
    chunks: list[Chunk] = field(default_factory=list)
    # The chunks whose sequences have just taken a slot.
    admitted: list[Chunk] = field(default_factory=list)
    tokens: int = 0


class Scheduler:
    """Plans a step while the one before is still running.

    Pages and slots are reused as soon as they are given up: a step in flight may still write to them, but every later
    step runs after it.
    """

    def __init__(self, capacity: Capacity, *, prefix_caching: bool) -> None:
        self._capacity = capacity
        self._pool = PagePool(capacity.num_pages)
        self._prefix_cache = PrefixCache(self._pool, capacity.page_size) if prefix_caching else None
        self._free_slots = list(reversed(range(capacity.max_sequences)))
        # Both by request id, oldest first.
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}
        self._preemptions = self._steps = 0

    @property
    def load(self) -> EngineLoad:
        return EngineLoad(len(self._running), len(self._waiting), self._pool.used_count, self._preemptions, self._steps)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._running or request_id in self._waiting

    def __len__(self) -> int:
        return len(self._running) + len(self._waiting)

    def add(self, request: TokenRequest) -> None:
        self._waiting[request.id] = Sequence(request, request.prompt)

    def remove(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)
        if sequence := self._running.pop(request_id, None):
            self._release(sequence)

    def plan(self) -> StepPlan:
        plan = StepPlan()
        # Only the newest can be partway through its prompt, so decodes get their token first.
        for sequence in list(self._running.values()):
            # A request for no tokens is given one, which marks the end of its prompt.
            wants_more = sequence.generated + sequence.in_flight < max(sequence.request.max_tokens, 1)
            if wants_more and self._make_room(sequence):
                self._add_chunk(plan, sequence)
        while self._waiting and self._free_slots and plan.tokens < self._capacity.max_step_tokens:
            sequence = next(iter(self._waiting.values()))
            if not self._admit(sequence):
                break
            plan.admitted.append(self._add_chunk(plan, sequence))
        self._steps += bool(plan.chunks)
        return plan

    def record(self, sequence: Sequence, token_id: int) -> str | None:
        """Takes in a sampled token. Returns why the sequence has finished, if it has."""
        sequence.token_ids.append(token_id)
        sequence.in_flight -= 1
        stopped = token_id in sequence.request.stop_token_ids
        if not stopped and sequence.generated < sequence.request.max_tokens:
            return None
        self.remove(sequence.request.id)
        return "stop" if stopped else "length"

    def _add_chunk(self, plan: StepPlan, sequence: Sequence) -> Chunk:
        assert sequence.slot is not None
        start, length = sequence.computed, sequence.length
        end = min(length, start + self._capacity.max_step_tokens - plan.tokens)
        scored = range(sequence.scored, min(end, sequence.unscored.stop))
        chunk = Chunk(sequence, sequence.slot, start, end, end == length, scored)
        sequence.computed = end
        sequence.scored += len(scored)
        sequence.in_flight += chunk.samples
        if self._prefix_cache:
            self._prefix_cache.publish(sequence)
        plan.chunks.append(chunk)
        plan.tokens += end - start
        return chunk

    def _make_room(self, sequence: Sequence) -> bool:
        """Finds a page for the sequence's next token. False if it has been preempted, now or earlier in this plan."""
        while sequence.slot is not None and len(sequence.pages) < self._pages_for(sequence):
            if self._pool.free_count:
                sequence.pages.append(self._pool.allocate())
            else:
                self._preempt_newest()
        return sequence.slot is not None

    def _admit(self, sequence: Sequence) -> bool:
        """Gives the sequence a slot and pages for all the tokens it has, if they can be spared."""
        if sequence.in_flight:
            # It was just preempted, and cannot be recomputed before its last token is known.
            return False
        cached = self._prefix_cache.match(sequence) if self._prefix_cache else []
        missing = self._pages_for(sequence) - len(cached)
        # Leaving each running sequence a page to grow into saves admitting one only to preempt it.
        if missing + sum(map(self._pool.is_free, cached)) + len(self._running) > self._pool.free_count:
            return False
        for page in cached:
            self._pool.share(page)
        sequence.pages = cached + [self._pool.allocate() for _ in range(missing)]
        sequence.published_pages = len(cached)
        sequence.computed = len(cached) * self._capacity.page_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            # Copied only now, so that a thousand waiting samples of a long prompt share one list.
            sequence.token_ids = list(sequence.token_ids)
        sequence.slot = self._free_slots.pop()
        self._running[sequence.request.id] = self._waiting.pop(sequence.request.id)
        return True

    def _preempt_newest(self) -> None:
        request_id, sequence = self._running.popitem()
        self._release(sequence)
        self._waiting[request_id] = sequence
        self._waiting.move_to_end(request_id, last=False)
        self._preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        if self._prefix_cache:
            self._prefix_cache.publish(sequence)
        # Last page first: the end of a prefix is of no use once its start has been evicted.
        for page in reversed(sequence.pages):
            self._pool.release(page)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.pages = None, []

    def _pages_for(self, sequence: Sequence) -> int:
        return -(-sequence.length // self._capacity.page_size)
