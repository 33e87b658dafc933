"""The few sizes that programs are compiled for."""

import bisect

from meshserve.serving.scheduling.capacity import Capacity

_SMALLEST_PREFILL = 32


class Buckets:
    def __init__(self, capacity: Capacity, encoder_batch: int) -> None:
        self.rows = _doubling(1, capacity.max_rows)
        self.tokens = _doubling(_SMALLEST_PREFILL, capacity.max_step_tokens)
        self.tiles = _doubling(1, encoder_batch) if encoder_batch else []

    def for_rows(self, count: int) -> int:
        return self.rows[bisect.bisect_left(self.rows, count)]

    def for_tokens(self, count: int) -> int:
        return self.tokens[bisect.bisect_left(self.tokens, count)]

    def for_tiles(self, count: int) -> int:
        """The largest that they fill. A tile costs too much to pad with, so the rest go in further batches."""
        return self.tiles[bisect.bisect_right(self.tiles, count) - 1]


def _doubling(size: int, largest: int) -> list[int]:
    return [largest] if size >= largest else [size, *_doubling(2 * size, largest)]
