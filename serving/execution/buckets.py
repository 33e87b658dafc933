"""The few sizes that programs are compiled for."""

import bisect

from meshserve.serving.scheduling.scheduler import Capacity

_SMALLEST_PREFILL = 32


class Buckets:
    def __init__(self, capacity: Capacity) -> None:
        self.rows = _doubling(1, capacity.max_sequences)
        self.tokens = _doubling(_SMALLEST_PREFILL, capacity.max_step_tokens)

    def for_rows(self, count: int) -> int:
        return self.rows[bisect.bisect_left(self.rows, count)]

    def for_tokens(self, count: int) -> int:
        return self.tokens[bisect.bisect_left(self.tokens, count)]


def _doubling(size: int, largest: int) -> list[int]:
    return [largest] if size >= largest else [size, *_doubling(2 * size, largest)]
