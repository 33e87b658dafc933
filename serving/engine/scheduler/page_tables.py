"""The KV cache manager: the host's record of which pages each sequence holds."""

from meshserve.helpers import cdiv
from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.page_pool import PagePool
from meshserve.serving.engine.scheduler.prefix_cache import PrefixCache
from meshserve.serving.engine.scheduler.recurrent_states import RecurrentStates
from meshserve.serving.engine.scheduler.sequence import PageRun, Sequence


class PageTables:
    """Gives a sequence pages as it reaches them, and takes back those that fall behind a sliding window."""

    def __init__(self, capacity: Capacity, *, prefix_caching: bool) -> None:
        self._capacity = capacity
        self._pool = PagePool(capacity.num_pages)
        self._prefix_cache = PrefixCache(self._pool, capacity) if prefix_caching else None
        self.states = RecurrentStates(capacity, prefix_caching=prefix_caching) if capacity.state_slots else None

    @property
    def used_count(self) -> int:
        return self._pool.used_count

    def open(self, sequence: Sequence, others: int) -> bool:
        """Starts a sequence from its cached prefix. False if there are too few pages for the tokens that it has."""
        windows = self._capacity.windows
        has_state = self.states.has_snapshot if self.states else None
        runs = self._prefix_cache.match(sequence, has_state) if self._prefix_cache else [PageRun() for _ in windows]
        cached = [page for run in runs for page in run.pages]
        needed = self._capacity.pages_for(sequence.length) - len(cached) + sum(map(self._pool.is_free, cached))
        # Leaving the others a page to grow into saves admitting one only to preempt it.
        if needed + others * len(windows) > self._pool.free_count:
            return False
        if self.states and not self.states.open(sequence, runs[0].end * self._capacity.page_size):
            return False
        for page in cached:
            self._pool.share(page)
        sequence.runs = runs
        sequence.published_pages = runs[0].end
        sequence.computed = runs[0].end * self._capacity.page_size
        return True

    def extend(self, sequence: Sequence, end: int) -> bool:
        """Makes room for a step from `sequence.computed` to `end`. False if there are too few free pages."""
        for group, run in enumerate(sequence.runs):
            for _ in range(run.first, self._capacity.first_page_seen(group, sequence.computed)):
                self._pool.release(run.drop_first())
        return self.reserve(sequence, end)

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Allocates the pages up to position `end`. False if there are too few free pages."""
        missing = max(cdiv(end, self._capacity.page_size) - sequence.runs[0].end, 0)
        if missing * len(sequence.runs) > self._pool.free_count:
            return False
        for run in sequence.runs if missing else ():
            run.pages.extend(self._pool.allocate() for _ in range(missing))
        return True

    def publish(self, sequence: Sequence) -> None:
        if self._prefix_cache:
            self._prefix_cache.publish(sequence)

    def forget(self) -> None:
        self._pool.forget_keys()
        if self.states:
            self.states.forget()

    def close(self, sequence: Sequence) -> None:
        """Releases the sequence's pages, which stay in the prefix cache until they are reused."""
        self.publish(sequence)
        if self.states:
            self.states.close(sequence)
        # Last page first: the end of a prefix is of no use once its start has been evicted.
        for number in reversed(range(min(run.first for run in sequence.runs), sequence.runs[0].end)):
            for run in sequence.runs:
                if number >= run.first:
                    self._pool.release(run[number])
        sequence.runs = []
