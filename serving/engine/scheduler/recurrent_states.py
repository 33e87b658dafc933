"""The slots of the recurrent layers' state: one for each running sequence, and the rest for snapshots.

A state cannot be cut back to a prefix, so the prefix cache can resume only where a snapshot was taken. None is ever
copied: a step writes the state after any token to any slot, and a snapshot is a slot that is no longer written.
"""

from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.output import StateAccess
from meshserve.serving.engine.scheduler.page_pool import PagePool
from meshserve.serving.engine.scheduler.prefix_cache import prefix_key
from meshserve.serving.engine.scheduler.sequence import Sequence

# In a conversation's next turn, a chat template may rewrite this many tokens at the end of the last prompt.
_PROMPT_TAIL = 8


class RecurrentStates:
    """Says which slots each chunk reads and writes. Snapshots are taken at page edges, while there are free slots."""

    def __init__(self, capacity: Capacity, *, prefix_caching: bool) -> None:
        self._pool = PagePool(capacity.state_slots)
        self._page_size = capacity.page_size
        self._takes_snapshots = prefix_caching
        # The rows of a step run in any order. So the snapshots that it reads or writes are held until the next, and
        # none of its rows may start from one that it writes.
        self._held: list[int] = []
        self._unwritten: set[int] = set()

    def begin_step(self) -> None:
        while self._held:
            self._pool.release(self._held.pop())
        self._unwritten.clear()

    def has_snapshot(self, sequence: Sequence, length: int) -> bool:
        return self._pool.find(self._key(sequence, length)) is not None

    def open(self, sequence: Sequence, length: int) -> bool:
        """Starts a sequence from its snapshot at this length, or from nothing. False if it must wait."""
        snapshot = self._pool[self._key(sequence, length)] if length else None
        needed = 1 + (snapshot is not None and self._pool.is_free(snapshot))
        if snapshot in self._unwritten or needed > self._pool.free_count:
            return False
        if snapshot is not None:
            self._pool.share(snapshot)
        sequence.state = snapshot
        return True

    def advance(self, sequence: Sequence, end: int) -> StateAccess:
        """Plans a chunk from `sequence.computed` to `end`. After `open`, it must come before any other call."""
        self._settle_draft(sequence)
        start = sequence.computed
        read = sequence.state
        if read is not None and self._pool.free_count:
            self._publish(sequence, start, read)
        if read is None or self._pool.has_key(read):
            self._held += [] if read is None else [read]
            sequence.state = self._pool.allocate()
        assert sequence.state is not None
        writes = {end: sequence.state}
        for length in self._snapshot_lengths(sequence, end) if self._takes_snapshots and end > start + 1 else ():
            if start < length < end and self._pool.free_count and not self.has_snapshot(sequence, length):
                writes[length] = slot = self._pool.allocate()
                self._pool.publish(slot, self._key(sequence, length))
                self._held.append(slot)
                self._unwritten.add(slot)
        return StateAccess(read, writes)

    def with_draft(self, sequence: Sequence, access: StateAccess, count: int) -> StateAccess | None:
        """Gives the state after each draft token a slot, as any may be the last accepted. None if there is no room."""
        if count > self._pool.free_count:
            return None
        sequence.draft_states = {sequence.computed + 1 + number: self._pool.allocate() for number in range(count)}
        return access._replace(writes=access.writes | sequence.draft_states)

    def close(self, sequence: Sequence) -> None:
        self._settle_draft(sequence)
        assert sequence.state is not None
        self._publish(sequence, sequence.computed, sequence.state)
        self._pool.release(sequence.state)
        sequence.state = None

    def forget(self) -> None:
        self._pool.forget_keys()

    def _snapshot_lengths(self, sequence: Sequence, end: int) -> list[int]:
        """Near the prompt's end, for its next turn; where it left other prompts, for their like; and in a long one."""
        before_tail = len(sequence.request.prompt) - _PROMPT_TAIL
        lengths = before_tail, min(sequence.shared_length, before_tail), end if end < sequence.length else 0
        return [length - length % self._page_size for length in lengths]

    def _settle_draft(self, sequence: Sequence) -> None:
        """Goes on from the state after the last accepted token, and gives up the others."""
        if not sequence.draft_states:
            return
        assert sequence.state is not None
        states = {min(sequence.draft_states) - 1: sequence.state} | sequence.draft_states
        sequence.draft_states = {}
        sequence.state = states.pop(sequence.computed)
        for length, slot in states.items():
            if length < sequence.computed:
                self._publish(sequence, length, slot)
            self._pool.release(slot)

    def _publish(self, sequence: Sequence, length: int, slot: int) -> None:
        """Makes a slot a snapshot, if it is at a page's edge and is the first there."""
        is_wanted = self._takes_snapshots and not length % self._page_size and length <= len(sequence.token_ids)
        if not is_wanted or self.has_snapshot(sequence, length):
            return
        key = self._key(sequence, length)
        self._pool.publish(slot, key)
        if length > len(sequence.request.prompt):
            # Or one long answer would evict every other snapshot.
            self._pool.forget(sequence.output_snapshot)
            sequence.output_snapshot = key

    def _key(self, sequence: Sequence, length: int) -> bytes:
        return prefix_key(sequence, length // self._page_size, self._page_size)
