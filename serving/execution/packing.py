"""A step's metadata as one int32 array, because each transfer to a device has a fixed cost."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from meshserve.serving.scheduling.scheduler import Capacity, Chunk

# Stands for a token that the previous step is still sampling.
ON_DEVICE = -1


class StepFields(NamedTuple):
    """Views into a packed array, on the host or on the device."""

    token_ids: Any
    positions: Any
    token_slots: Any
    token_pages: Any
    row_slots: Any
    context_lens: Any
    query_starts: Any


class StepLayout(NamedTuple):
    tokens: int
    rows: int

    @classmethod
    def of(cls, tokens: int, capacity: Capacity) -> "StepLayout":
        return cls(tokens, min(tokens, capacity.max_sequences))

    @property
    def size(self) -> int:
        return self._offsets[-1]

    def fields(self, packed: Any) -> StepFields:
        return StepFields(*(packed[start:end] for start, end in itertools.pairwise(self._offsets)))

    @property
    def _offsets(self) -> list[int]:
        sizes = [self.tokens] * 4 + [self.rows, self.rows, self.rows + 1]
        return [0, *itertools.accumulate(sizes)]


def pack_step(chunks: list[Chunk], layout: StepLayout, capacity: Capacity) -> np.ndarray:
    token_ids: list[int] = []
    positions: list[int] = []
    token_slots: list[int] = []
    token_pages: list[int] = []
    query_starts = [0]
    for sequence, slot, start, end, *_ in chunks:
        token_ids += sequence.token_ids[start:end] or [ON_DEVICE]
        positions += range(start, end)
        token_slots += [slot] * (end - start)
        token_pages += [sequence.pages[position // capacity.page_size] for position in range(start, end)]
        query_starts.append(len(positions))

    packed = np.empty(layout.size, np.int32)
    # Padding tokens name a slot and a page past the end, so their writes are dropped.
    values_and_padding = StepFields(
        token_ids=(token_ids, 0),
        positions=(positions, 0),
        token_slots=(token_slots, capacity.max_sequences),
        token_pages=(token_pages, capacity.num_pages),
        row_slots=([chunk.slot for chunk in chunks], 0),
        context_lens=([chunk.end for chunk in chunks], 0),
        query_starts=(query_starts, len(positions)),
    )
    for view, (values, padding) in zip(layout.fields(packed), values_and_padding, strict=True):
        view[: len(values)] = values
        view[len(values) :] = padding
    return packed
