"""The KV cache manager: the host's record of which pages each sequence holds."""

import functools
from collections.abc import Callable, Hashable
from typing import Protocol

from meshserve.helpers import cdiv
from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.page_pool import PagePool
from meshserve.serving.engine.scheduler.prefix_cache import PrefixCache
from meshserve.serving.engine.scheduler.recurrent_states import RecurrentStates
from meshserve.serving.engine.scheduler.sequence import PageRun, Sequence


class KVConnector(Protocol):
    """Where pages can be had that the devices lack: the host's memory, or another replica."""

    def save(self, pool: PagePool) -> None:
        """Keeps the page that the pool is about to evict, if it keeps any."""

    def has(self, sequence: Sequence, key: Hashable) -> bool:
        """Whether it expects to be able to load this page for this sequence."""

    def load(
        self,
        sequence: Sequence,
        keys: list[Hashable],
        allocate: Callable[[], int],
        done: Callable[[dict[Hashable, int], list[int]], None],
    ) -> None:
        """Starts to fill a new page for each key. Between two steps, `done` gets those filled by key, and the rest."""

    def forget(self) -> None:
        """Drops all that it holds, and whatever it is loading."""


class PageTables:
    """Gives a sequence pages as it reaches them, and takes back those that fall behind a sliding window."""

    def __init__(self, capacity: Capacity, *, prefix_caching: bool, connector: KVConnector | None = None) -> None:
        self._capacity = capacity
        self._connector = connector
        self.pool = PagePool(capacity.num_pages, connector.save if connector else None)
        # By the connector, since the start.
        self.loaded_pages = 0
        self._prefix_cache = PrefixCache(self.pool, capacity) if prefix_caching else None
        self.states = RecurrentStates(capacity, prefix_caching=prefix_caching) if capacity.state_slots else None

    def open(self, sequence: Sequence, others: int) -> bool:
        """Starts a sequence from its cached prefix. False if there are too few pages, or it must wait for some."""
        prefix = {} if sequence.has_loaded else self._pages_with_connector(sequence)
        if None in prefix.values():
            self._start_load(sequence, prefix, others)
            return False
        runs = self._match(sequence)
        cached = [page for run in runs for page in run.pages]
        if not self._has_room(sequence, cached, others):
            return False
        if self.states and not self.states.open(sequence, runs[0].end * self._capacity.page_size):
            return False
        for page in cached:
            self.pool.share(page)
        sequence.has_loaded = False
        sequence.runs = runs
        sequence.published_pages = runs[0].end
        sequence.computed = runs[0].end * self._capacity.page_size
        return True

    def fits(self, sequence: Sequence, others: int) -> bool:
        """Whether there are pages enough to open it."""
        return self._has_room(sequence, [page for run in self._match(sequence) for page in run.pages], others)

    def extend(self, sequence: Sequence, end: int) -> bool:
        """Makes room for a step from `sequence.computed` to `end`. False if there are too few free pages."""
        for group, run in enumerate(sequence.runs):
            for _ in range(run.first, self._capacity.first_page_seen(group, sequence.computed)):
                self.pool.release(run.drop_first())
        return self.reserve(sequence, end)

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Allocates the pages up to position `end`. False if there are too few free pages."""
        missing = max(cdiv(end, self._capacity.page_size) - sequence.runs[0].end, 0)
        if missing * len(sequence.runs) > self.pool.free_count:
            return False
        for run in sequence.runs if missing else ():
            run.pages.extend(self.pool.allocate() for _ in range(missing))
        return True

    def publish(self, sequence: Sequence) -> None:
        if self._prefix_cache:
            self._prefix_cache.publish(sequence)

    def forget(self) -> None:
        self.pool.forget_keys()
        if self._connector:
            self._connector.forget()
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
                    self.pool.release(run[number])
        sequence.runs = []

    def _has_room(self, sequence: Sequence, cached: list[int], others: int) -> bool:
        needed = self._capacity.pages_for(sequence.length) - len(cached) + sum(map(self.pool.is_free, cached))
        # Leaving the others a page to grow into saves admitting one only to preempt it.
        return needed + others * len(self._capacity.windows) <= self.pool.free_count

    def _match(self, sequence: Sequence) -> list[PageRun]:
        if not self._prefix_cache:
            return [PageRun() for _ in self._capacity.windows]
        return self._prefix_cache.match(sequence, self.states.has_snapshot if self.states else None)

    def _pages_with_connector(self, sequence: Sequence) -> dict[Hashable, int | None]:
        """By key, the pages of the longest prefix that could be had. None is for one that the connector has."""
        if not (self._connector and self._prefix_cache):
            return {}
        keys = self._prefix_cache.keys_of_match(sequence, functools.partial(self._connector.has, sequence))
        return {key: self.pool.find(key) for key in keys}

    def _start_load(self, sequence: Sequence, prefix: dict[Hashable, int | None], others: int) -> None:
        """Has the connector fill in the prefix, if there is room for the whole sequence."""
        cached = [page for page in prefix.values() if page is not None]
        if self._connector and self._has_room(sequence, cached, others):
            # Or the load could evict the pages that it adds to.
            for page in cached:
                self.pool.share(page)
            sequence.is_loading = True
            missing = [key for key, page in prefix.items() if page is None]
            self._connector.load(
                sequence, missing, self.pool.allocate, functools.partial(self._end_load, sequence, cached)
            )

    def _end_load(
        self, sequence: Sequence, cached: list[int], filled: dict[Hashable, int], unfilled: list[int]
    ) -> None:
        """Puts the pages in the prefix cache, where the sequence will find them. It computes any that did not come."""
        for key, page in filled.items():
            self.pool.publish(page, key)
        for page in reversed([*cached, *filled.values(), *unfilled]):
            self.pool.release(page)
        self.loaded_pages += len(filled)
        sequence.is_loading = False
        sequence.has_loaded = True
