"""The choice of a step's program, among the few sizes that programs are compiled for."""

import bisect

from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.output import SchedulerOutput
from meshserve.serving.engine.scheduler.step_sizes import sizes_up_to


class Buckets:
    """The sizes of `prefill`, of `decode`, of the programs that work on rows of logits, and of `encode`."""

    def __init__(self, capacity: Capacity, encoder_batch: int) -> None:
        self._capacity = capacity
        self.tokens = capacity.prefill_sizes
        self.decode_rows = capacity.decode_sizes
        self.rows = capacity.logits_sizes
        self.tiles = sizes_up_to(encoder_batch, (1,)) if encoder_batch else []

    def for_step(self, batch: SchedulerOutput) -> tuple[str, int]:
        """The program that runs the model, and its size."""
        if self._is_decode(batch):
            return "decode", _smallest_holding(batch.tokens, self.decode_rows)
        return "prefill", _smallest_holding(batch.tokens, self.tokens)

    def for_rows(self, count: int) -> int:
        return _smallest_holding(count, self.rows)

    def for_drafts(self, sequences: int) -> int:
        return _smallest_holding(sequences, self.decode_rows)

    def for_tiles(self, count: int) -> int:
        """The largest batch that this many tiles fill. Padding would cost too much, so the rest go in others."""
        return self.tiles[bisect.bisect_right(self.tiles, count) - 1]

    def for_whole_image(self, tiles: int) -> int:
        return _smallest_holding(tiles, self.tiles)

    def _is_decode(self, batch: SchedulerOutput) -> bool:
        capacity = self._capacity
        if capacity.pools:
            return False
        # A GPU's decode kernel writes the cache as it reads it, and a new request may share a page being filled.
        if batch.tokens > capacity.max_rows or (capacity.on_gpu and batch.admitted):
            return False
        if capacity.whole_image_tokens and batch.images.features:
            return False
        longest = capacity.max_decoded_chunk
        return batch.tokens == batch.sequences or all(chunk.end - chunk.start <= longest for chunk in batch.chunks)


def _smallest_holding(count: int, sizes: list[int]) -> int:
    return sizes[bisect.bisect_left(sizes, count)]
