"""A step's metadata as one int32 array, because each transfer to a device has a fixed cost."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from meshserve.serving.scheduling.capacity import Capacity
from meshserve.serving.scheduling.scheduler import StepPlan

# Stands for a token that the previous step is still sampling.
ON_DEVICE = -1
# In place of a row of the feature table.
TEXT = -1


class StepFields(NamedTuple):
    """Views into a packed array, on the host or on the device."""

    token_ids: Any
    positions: Any
    token_slots: Any
    # For each group of layers in turn.
    token_pages: Any
    # Empty for a text model.
    feature_rows: Any
    row_slots: Any
    context_lens: Any
    query_starts: Any


class StepLayout(NamedTuple):
    tokens: int
    rows: int
    groups: int
    has_images: bool

    @classmethod
    def of(cls, tokens: int, capacity: Capacity) -> "StepLayout":
        return cls(tokens, min(tokens, capacity.max_sequences), len(capacity.windows), capacity.tile_features > 0)

    @property
    def size(self) -> int:
        return self._offsets[-1]

    def fields(self, packed: Any) -> StepFields:
        return StepFields(*(packed[start:end] for start, end in itertools.pairwise(self._offsets)))

    @property
    def _offsets(self) -> list[int]:
        sizes = [self.tokens * count for count in (1, 1, 1, self.groups, self.has_images)]
        sizes += [self.rows, self.rows, self.rows + 1]
        return [0, *itertools.accumulate(sizes)]


def pack_step(plan: StepPlan, layout: StepLayout, capacity: Capacity) -> np.ndarray:
    token_ids: list[int] = []
    positions: list[int] = []
    token_slots: list[int] = []
    token_pages: list[list[int]] = [[] for _ in capacity.windows]
    query_starts = [0]
    for sequence, slot, start, end, *_ in plan.chunks:
        token_ids += sequence.token_ids[start:end] or [ON_DEVICE]
        positions += range(start, end)
        token_slots += [slot] * (end - start)
        for pages, run in zip(token_pages, sequence.runs, strict=True):
            pages += [run[position // capacity.page_size] for position in range(start, end)]
        query_starts.append(len(positions))

    packed = np.empty(layout.size, np.int32)
    views = layout.fields(packed)
    _fill(views.token_ids, token_ids, 0)
    _fill(views.positions, positions, 0)
    # Padding tokens name a slot and a page past the end, so their writes are dropped.
    _fill(views.token_slots, token_slots, capacity.max_sequences)
    for view, pages in zip(views.token_pages.reshape(layout.groups, -1), token_pages, strict=True):
        _fill(view, pages, capacity.num_pages)
    views.feature_rows[:] = TEXT
    for token_indices, rows in plan.images.features:
        views.feature_rows[token_indices] = rows
    _fill(views.row_slots, [chunk.slot for chunk in plan.chunks], 0)
    _fill(views.context_lens, [chunk.end for chunk in plan.chunks], 0)
    _fill(views.query_starts, query_starts, len(positions))
    return packed


def _fill(view: np.ndarray, values: list[int], padding: int) -> None:
    view[: len(values)] = values
    view[len(values) :] = padding
