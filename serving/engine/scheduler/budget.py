"""How a step's tokens are shared among prompts: where a chunk ends, and which sequences may pass a long one."""

import bisect
import itertools
from collections.abc import Iterable

from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.output import SchedulerOutput
from meshserve.serving.engine.scheduler.policy import Fcfs
from meshserve.serving.engine.scheduler.sequence import Sequence

# A prompt passes one that has this many times as much left. Sharing a step among equals would only delay them all.
_SHORTER_BY = 4


class TokenBudget:
    """Cuts prompts into chunks. A long one leaves up to half of each step to the much shorter ones behind it."""

    def __init__(self, capacity: Capacity, policy: Fcfs) -> None:
        self._capacity = capacity
        self._policy = policy
        self._sizes = capacity.prefill_sizes

    def may_pass(self, sequence: Sequence, partway: Sequence, tokens_left: int) -> bool:
        """Whether a sequence may run before another, which had so many tokens left, has finished its prompt."""
        # The tile cache holds the images of one unfinished prompt, and whole images need all of a step.
        if sequence.request.images or (partway.request.images and self._capacity.whole_image_tokens):
            return False
        own, other = self._policy.priority(sequence), self._policy.priority(partway)
        return own < other or (own == other and _SHORTER_BY * sequence.tokens_left <= tokens_left)

    def limit(self, batch: SchedulerOutput, sequence: Sequence, later: list[Sequence], free_slots: int) -> int:
        """The most tokens that the batch may have after this chunk. `later` are the running sequences after it."""
        most = self._capacity.max_step_tokens
        left = sequence.tokens_left
        room = most - batch.tokens - len(later)
        if left <= room:
            return most - len(later)

        def wanted_by(others: Iterable[Sequence]) -> Iterable[int]:
            return (other.tokens_left for other in others if self.may_pass(other, sequence, left))

        wanted = sum(max(tokens - 1, 0) for tokens in wanted_by(later))
        wanted += sum(itertools.islice(wanted_by(self._policy.candidates()), free_slots))
        return most - len(later) - min(wanted, room // 2)

    def chunk_end(self, batch: SchedulerOutput, sequence: Sequence, limit: int, *, is_last: bool) -> int:
        """The position at which the sequence's next chunk ends. `is_last` says that no other chunk can follow it."""
        if self._capacity.whole_prompts:
            return sequence.length
        total = min(batch.tokens + sequence.tokens_left, limit)
        end = sequence.computed + (self._cut_to_size(batch, sequence, total) if is_last else total) - batch.tokens
        for image in sequence.request.images if self._capacity.whole_image_tokens else ():
            first, last = image.positions[[0, -1]].tolist()
            if first < end <= last:
                # An image's tokens see each other. The capacity leaves room for one that the chunk starts with.
                return first if first > sequence.computed else last + 1
        return end

    def _cut_to_size(self, batch: SchedulerOutput, sequence: Sequence, total: int) -> int:
        """A step's tokens, less the end of its last prompt if that is better left to the next step than padded."""
        index = bisect.bisect_left(self._sizes, total)
        if index == 0 or (smaller := self._sizes[index - 1]) <= batch.tokens:
            return total
        padding = self._sizes[index] - total
        cheap = self._capacity.cheap_tokens
        if padding > cheap * (20 if self._capacity.native_kernels else 4):
            # That costs more than another step.
            return smaller
        # Sequences that were already running bring a next step anyway. A first token is put off by one step at most.
        has_next_step = batch.sequences > len(batch.admitted)
        is_first_chunk = sequence.computed == sequence.cached_tokens
        is_wasteful = self._capacity.on_gpu and smaller >= cheap and padding > cheap // 2
        return smaller if is_wasteful and has_next_step and is_first_chunk else total
