"""The prefix cache: reuse of the KV pages of prompts that start alike."""

import hashlib
from array import array
from collections.abc import Callable, Hashable

from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.page_pool import PagePool
from meshserve.serving.engine.scheduler.sequence import PageRun, Sequence


class PrefixCache:
    """Finds full pages by their group, and a hash of all the tokens and images up to their end."""

    def __init__(self, pool: PagePool, capacity: Capacity) -> None:
        self._pool = pool
        self._capacity = capacity
        self._page_size = capacity.page_size

    def match(self, sequence: Sequence, has_state: Callable[[Sequence, int], bool] | None = None) -> list[PageRun]:
        """For the longest usable start of the sequence, the pages that its next token sees in each group.

        With recurrent layers, a start is usable only if `has_state` is true of its length.
        """
        longest = self._longest(sequence, self._holds, has_state)
        first_seen = self._capacity.first_page_seen
        runs = [PageRun(first_seen(group, longest * self._page_size)) for group in range(len(self._capacity.windows))]
        for group, run in enumerate(runs):
            run.pages.extend(self._pool[self._key(sequence, group, number)] for number in range(run.first, longest))
        return runs

    def keys_of_match(self, sequence: Sequence, is_elsewhere: Callable[[Hashable], bool]) -> list[Hashable]:
        """The keys, in order, of the pages that `match` would give if those that are elsewhere were here."""
        longest = self._longest(sequence, lambda key: self._holds(key) or is_elsewhere(key), None)
        groups = range(len(self._capacity.windows))
        firsts = [self._capacity.first_page_seen(group, longest * self._page_size) for group in groups]
        return [self._key(sequence, group, n) for n in range(longest) for group in groups if n >= firsts[group]]

    def _holds(self, key: Hashable) -> bool:
        return self._pool.find(key) is not None

    def _longest(
        self,
        sequence: Sequence,
        has_page: Callable[[Hashable], bool],
        has_state: Callable[[Sequence, int], bool] | None,
    ) -> int:
        """The length, in pages, of the longest usable start."""
        # A token must run through the model to give logits: the last one, and any that gives a prompt logprob.
        pending = sequence.pending_logprob_positions
        usable = pending.start if pending else len(sequence.token_ids) - 1
        windows = self._capacity.windows
        first_seen = self._capacity.first_page_seen
        groups = range(len(windows))
        # A sliding group can do without its early pages, so a gap there is not the end.
        last_gaps = [-1 for _ in groups]
        longest = 0
        sequence.shared_length = 0
        for number in range(usable // self._page_size):
            for group in groups:
                if not has_page(self._key(sequence, group, number)):
                    last_gaps[group] = number
            if all(last_gaps[group] < first_seen(group, (number + 1) * self._page_size) for group in groups):
                sequence.shared_length = (number + 1) * self._page_size
                if not has_state or has_state(sequence, sequence.shared_length):
                    longest = number + 1
            elif any(gap >= 0 and window is None for gap, window in zip(last_gaps, windows, strict=True)):
                break
        return longest

    def publish(self, sequence: Sequence) -> None:
        """Adds the sequence's full pages to the cache, even those that the step being scheduled will fill.

        That is safe because steps run in order, and each layer writes its cache before it attends.
        """
        full_pages = min(sequence.computed, len(sequence.token_ids)) // self._page_size
        for number in range(sequence.published_pages, full_pages):
            for group, run in enumerate(sequence.runs):
                if number >= run.first:
                    self._pool.publish(run[number], self._key(sequence, group, number))
        sequence.published_pages = full_pages

    def _key(self, sequence: Sequence, group: int, number: int) -> tuple[int, bytes]:
        return group, prefix_key(sequence, number + 1, self._page_size)


def prefix_key(sequence: Sequence, pages: int, page_size: int) -> bytes:
    """A hash of all that the sequence's first so many pages depend on."""
    keys = sequence.page_keys
    request = sequence.request
    while len(keys) < pages:
        start = len(keys) * page_size
        end = start + page_size
        # A collision would show one user another's context, so the hash is cryptographic.
        key = hashlib.sha256(keys[-1] if keys else request.cache_salt + b"long" * sequence.is_long)
        key.update(array("i", sequence.token_ids[start:end]))
        for image in request.images:
            if start <= image.positions[0] < end:
                key.update(image.positions[:1].tobytes() + image.digest)
        keys.append(key.digest())
    return keys[pages - 1]
