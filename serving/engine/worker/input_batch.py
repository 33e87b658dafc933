"""Packs each step's inputs, from arrays that persist from step to step."""

import functools
from typing import NamedTuple

import numpy as np

from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.output import Chunk, SchedulerOutput
from meshserve.serving.engine.worker.packing import ON_DEVICE, TEXT, StepFields, StepLayout
from meshserve.serving.engine.worker.token_inputs import further_inputs

# The rows of a table that has a column for each token. The pages of each group of layers follow, and then
# the inputs that only some models have.
_TOKEN_ID, _POSITION, _CONTEXT_LEN, _SLOT, _ADAPTER, _PAGES = range(6)


class _Template(NamedTuple):
    """A packed step in which everything is padding, and where the rows of a table of tokens go in it."""

    blank: np.ndarray
    # Indices into it. Those of `table` have a column for each token.
    fields: StepFields
    table: np.ndarray


class InputBatch:
    """The inputs of each slot's next fast-path decode, kept up to date, and their packing with a step's chunks."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        layout = StepLayout.of("decode", 1, capacity)
        # The first row after the pages, which is that of the state slots to read if there are any.
        self._further = _PAGES + layout.groups
        self._new_page_rows = slice(_PAGES, self._further + layout.state_slots)
        rows = self._new_page_rows.stop + layout.rope_inputs + layout.lookaheads + layout.token_types
        self._next = np.zeros((rows, capacity.max_sequences), np.int32)
        self._advance = np.zeros((len(self._next), 1), np.int32)
        self._advance[[_POSITION, _CONTEXT_LEN]] = 1
        self._template = functools.cache(functools.partial(_template, capacity))

    def next_positions(self, slots: np.ndarray) -> np.ndarray:
        return self._next[_POSITION, slots]

    def adapters(self, slots: np.ndarray) -> np.ndarray:
        return self._next[_ADAPTER, slots]

    def pack(self, batch: SchedulerOutput, decode_slots: np.ndarray, step: str, size: int) -> np.ndarray:
        """The step's one array, as `StepLayout` describes it."""
        if batch.new_pages:
            self._next.T[list(batch.new_pages), self._new_page_rows] = list(batch.new_pages.values())
        tokens = self._next.take(decode_slots, axis=1)
        self._next[:, decode_slots] = tokens + self._advance
        starts = None
        if batch.chunks:
            tokens = np.concatenate([tokens, self._columns(batch.chunks)], axis=1)
            starts = np.cumsum([0, *[1] * len(decode_slots), *(chunk.end - chunk.start for chunk in batch.chunks)])
            last = tokens[:, starts[len(decode_slots) + 1 :] - 1] + self._advance
            last[_TOKEN_ID] = ON_DEVICE
            self._next[:, last[_SLOT]] = last
        if self._capacity.state_slots:
            # Until its next page, a sequence updates its state in place.
            self._next[self._further] = self._next[self._further + 1]

        blank, fields, table = self._template(step, size)
        packed = blank.copy()
        packed[table[:, : batch.tokens]] = tokens
        for token_indices, rows in batch.images.features:
            packed[fields.feature_rows[token_indices]] = rows
        if step == "decode":
            packed[fields.row_slots[: batch.tokens]] = tokens[_SLOT]
            packed[fields.query_starts[batch.tokens + 1 :]] = batch.tokens
        else:
            starts = np.arange(batch.tokens + 1) if starts is None else starts
            packed[fields.row_slots[: batch.sequences]] = tokens[_SLOT, starts[:-1]]
            packed[fields.context_lens[: batch.sequences]] = tokens[_CONTEXT_LEN, starts[1:] - 1]
            packed[fields.query_starts] = batch.tokens
            packed[fields.query_starts[: len(starts)]] = starts
        return packed[:-1]

    def _columns(self, chunks: list[Chunk]) -> np.ndarray:
        """The table of the chunks' tokens."""
        page_size = self._capacity.page_size
        entries: list[int] = []
        for sequence, slot, start, end, _, _, draft, _ in chunks:
            token_ids = [*sequence.token_ids[start:end], *draft] or [ON_DEVICE]
            for position, token_id in zip(range(start, end), token_ids, strict=True):
                if position == start or not position % page_size:
                    rest = slot, sequence.adapter_slot, *[run[position // page_size] for run in sequence.runs]
                entries += token_id, position, position + 1, *rest
        table = np.array(entries, np.int32).reshape(-1, self._further).T
        if len(table) == len(self._next):
            return table
        return np.vstack([table, np.hstack([further_inputs(chunk, self._capacity) for chunk in chunks])])


def _template(capacity: Capacity, step: str, size: int) -> _Template:
    layout = StepLayout.of(step, size, capacity)
    # The extra entry takes the rows of the table that this step has no field for.
    blank = np.zeros(layout.size + 1, np.int32)
    unused = np.full(size, layout.size)
    fields = layout.fields(np.arange(layout.size))
    # Padding tokens name a slot and a page past the end, so their writes are dropped.
    blank[fields.token_slots] = capacity.max_sequences
    blank[fields.token_pages] = capacity.num_pages
    blank[fields.state_slots] = capacity.state_slots
    blank[fields.feature_rows] = TEXT
    blank[fields.query_starts] = np.arange(layout.rows + 1)
    context_lens = fields.context_lens if step == "decode" else unused
    adapters = fields.adapters if layout.has_adapters else unused
    rest = np.concatenate(
        [fields.token_pages, fields.state_slots, fields.rope_inputs, fields.lookaheads, fields.token_types]
    )
    table = np.stack(
        [fields.token_ids, fields.positions, context_lens, fields.token_slots, adapters, *rest.reshape(-1, size)]
    )
    return _Template(blank, fields, table)
