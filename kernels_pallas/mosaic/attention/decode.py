"""The decode attention kernels: one query token a row, with the keys of all rows split evenly among the workers.

A worker is a thread block. It streams its split of the key blocks through a shared-memory pipeline, which does not
drain between rows. It stores the rows that it has whole. For a row that it shares it leaves a partial result, which is
merged by the last worker to finish that row or, unfused, by a second kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.attention.interface import KVPages, PagedRows, Sinks
from meshserve.kernels_pallas.mosaic.attention.flash import gather_sinks
from meshserve.kernels_pallas.mosaic.attention.merge import MERGED_QUERIES, Partials, merge, merge_layout
from meshserve.kernels_pallas.mosaic.attention.pipelines import Block, PageCopy, PipelineReader, Side
from meshserve.kernels_pallas.mosaic.attention.split_kv import BlockStream, Slots, Splits, schedule_splits
from meshserve.kernels_pallas.mosaic.attention.store import NewTokens, store_heads
from meshserve.kernels_pallas.mosaic.attention.sync import arrives_last, commit_global_stores
from meshserve.kernels_pallas.mosaic.attention.transposed import (
    Queries,
    TransposedSoftmax,
    load_queries,
    load_sinks,
    score,
    value_slices,
)
from meshserve.kernels_pallas.mosaic.rows import (
    SKIP,
    WARPS,
    row_numbers,
    scatter_columns,
    scatter_rows,
    store_per_column,
)
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Ref, Scalar, swizzled
from meshserve.kernels_pallas.mosaic.tiling import REDUCTION_BYTES

# The loads that a thread has registers for while it rotates. Each reads one or more neighbouring features.
_ROTATION_LOADS = 4


class Schedule(NamedTuple):
    """Which worker takes which keys, and where the results go. XLA works it out once for all layers."""

    stream: BlockStream
    splits: Splits
    slots: Slots
    # For `arrives_last`, by row, KV head and tile. None if unfused.
    counters: Ref | None
    # Each row's token in a mixed step. None where row r has token r.
    tokens: Ref | None

    @classmethod
    def of(cls, spec: KernelSpec, rows: PagedRows, tokens: Int[Array, " rows"] | None = None) -> "Schedule":
        stream, splits, slots = schedule_splits(spec, rows, spec.decode_workers)
        counters = jnp.repeat(slots.counts - 1, spec.kv_heads * spec.decode_tiles) if spec.fused else None
        return cls(stream, splits, slots, counters, tokens)

    @property
    def row_count(self) -> int:
        return self.slots.counts.shape[0]

    def token(self, row: Scalar) -> Scalar:
        return row if self.tokens is None else self.tokens[row]


class _Results(NamedTuple):
    outputs: Ref
    partials: Partials
    # By slot, the queries that workers have rotated for themselves.
    queries: Ref | None = None

    @classmethod
    def shapes(cls, spec: KernelSpec, schedule: Schedule, tokens: int, *, rotates: bool = False) -> "_Results":
        slots = spec.decode_workers + schedule.row_count
        return cls(
            jax.ShapeDtypeStruct((tokens * spec.heads, spec.value_dim), spec.dtype),
            Partials.shapes(slots * spec.padded_heads, spec.value_dim),
            jax.ShapeDtypeStruct((slots * spec.heads, spec.head_dim), spec.dtype) if rotates else None,
        )


def decode(
    spec: KernelSpec,
    queries: Float[Array, "tokens heads head_dim"],
    cache: KVPages,
    rows: PagedRows,
    sinks: Sinks,
    tokens: Int[Array, " rows"] | None = None,
) -> Float[Array, "tokens heads value_dim"]:
    """Attention for one query token a row.

    In a mixed step, `tokens` has each row's query, and only the outputs of rows with a context are written.
    """
    schedule = Schedule.of(spec, rows, tokens)

    def paged_decode(
        queries: Ref, cache: KVPages, schedule: Schedule, sinks: Ref | None, results: _Results, *scratch: Any
    ) -> None:
        worker = _Worker(spec, cache, schedule, sinks, results, *scratch)
        worker.fill_pipeline(worker.first_block, worker.stop_block)
        worker.attend(queries, schedule.token)

    shapes = _Results.shapes(spec, schedule, len(queries))
    [results] = _kernel(spec, paged_decode, shapes)(queries.reshape(-1, spec.head_dim), cache, schedule, sinks)
    outputs = results.outputs if spec.fused else _merge_in_second_kernel(spec, schedule, sinks, results)
    return outputs.reshape(len(queries), spec.heads, spec.value_dim)


def store_and_decode(
    spec: KernelSpec, new: NewTokens, cache: KVPages, rows: PagedRows, sinks: Sinks
) -> tuple[Float[Array, "rows heads head_dim"], KVPages]:
    """Rope, the cache write, decode and the merge as one kernel. No row may read another row's new token."""
    schedule = Schedule.of(spec, rows)
    pools: Any = KVPages._make(map(jax.new_ref, cache))

    def store_and_decode(
        new: NewTokens, schedule: Schedule, sinks: Ref | None, results: _Results, *scratch: Any
    ) -> None:
        worker = _Worker(spec, pools, schedule, sinks, results, *scratch)
        # A row's last block waits for its new token. Those before the first such block can be on their way meanwhile.
        first_to_wait = schedule.stream.stop_blocks[worker.first_row] - 1
        worker.fill_pipeline(worker.first_block, first_to_wait)
        worker.rotate_and_store(new)
        worker.fill_pipeline(first_to_wait, worker.stop_block)
        worker.attend(results.queries, worker.slot)

    [results] = _kernel(spec, store_and_decode, _Results.shapes(spec, schedule, new.token_count, rotates=True))(
        new, schedule, sinks
    )
    return results.outputs.reshape(new.token_count, spec.heads, spec.head_dim), KVPages._make(map(jax.freeze, pools))


def _kernel(spec: KernelSpec, body: Callable[..., None], shapes: _Results) -> Callable[..., list[_Results]]:
    shape = spec.tiling.keys, spec.decode_queries
    # Rows of 64 bytes would share banks.
    weights = swizzled(shape, spec.dtype, 64) if spec.decode_queries == 32 else plgpu.SMEM(shape, spec.dtype)
    queries = [spec.shared_heads(spec.decode_queries)] if spec.is_wide else []
    return spec.kernel(
        body,
        out_type=[shapes],
        scratch_types=((weights, *queries), *PipelineReader.scratch(spec)),
        grid=(spec.decode_workers, spec.kv_heads, spec.decode_tiles),
        grid_names=("worker", "kv_head", "tile"),
        reduction_bytes=REDUCTION_BYTES,
    )


class _Worker:
    """One thread block: a split of the key blocks, for one KV head and one tile of its query heads."""

    def __init__(
        self,
        spec: KernelSpec,
        cache: KVPages,
        schedule: Schedule,
        sinks: Ref | None,
        results: _Results,
        buffers: tuple[Ref, ...],
        *scratch: Any,
    ) -> None:
        self.spec = spec
        self.cache = cache
        self.schedule = schedule
        self.sinks = sinks
        self.results = results
        self.weights = buffers[0]
        self.query_buffer = buffers[1] if spec.is_wide else None
        self.reader = PipelineReader.over(spec, cache, *scratch)

        self.number = lax.axis_index("worker")
        self.kv_head = lax.axis_index("kv_head")
        self.tile = lax.axis_index("tile")
        self.first_in_group = self.tile * spec.decode_queries
        self.first_head = self.kv_head * spec.group + self.first_in_group
        self.stop_head = (self.kv_head + 1) * spec.group

        splits = schedule.splits
        self.first_block = splits.first_blocks[self.number]
        self.stop_block = splits.stop_blocks[self.number]
        self.first_row = splits.first_rows[self.number]
        self.stop_row = splits.stop_rows[self.number]
        self.last_prologue_row = splits.last_prologue_rows[self.number]
        self.prologue = [
            [PageCopy(splits.prologue_pages[self.number, stage, i], self.kv_head) for i in range(spec.copies_per_block)]
            for stage in range(spec.tiling.stages)
        ]

    def slot(self, row: Array) -> Array:
        return self.number + row

    def fill_pipeline(self, start: Scalar, stop: Scalar) -> None:
        """Starts fetching those of the worker's prologue blocks that are in [start, stop)."""
        for stage, copies in enumerate(self.prologue):
            block = Block(self.first_block + stage, self.stop_block)
            is_due = block.exists & (block.number >= start) & (block.number < stop)
            pl.when(is_due)(partial(self.reader.pipeline.fetch_both, copies, block))

    def rotate_and_store(self, new: NewTokens) -> None:
        """Rotates the queries of the worker's rows, and caches the keys and values of the rows that end here."""
        spec = self.spec
        query_heads = min(spec.group, spec.decode_queries)
        row_items = query_heads + 2
        items_at_once = WARPS * max(_ROTATION_LOADS // new.loads_per_head(spec), 1)
        last_row = jnp.maximum(self.stop_row - 1, 0)
        stop_ending_row = jnp.where(
            self.schedule.stream.stop_blocks[last_row] > self.stop_block, last_row, self.stop_row
        )

        @pl.loop(0, pl.cdiv(jnp.maximum(self.stop_row - self.first_row, 0) * row_items, items_at_once))
        def _(iteration: Scalar) -> None:
            items = iteration * items_at_once + row_numbers(items_at_once, new.layout(spec))
            rows = self.first_row + lax.div(items, row_items)
            in_row = lax.rem(items, row_items)
            query = self.first_head + in_row
            key_or_value = spec.heads + (in_row - query_heads) * spec.kv_heads + self.kv_head
            heads = jnp.where(
                in_row < query_heads,
                jnp.where((rows < self.stop_row) & (query < self.stop_head), query, spec.all_heads),
                jnp.where(rows < stop_ending_row, key_or_value, spec.all_heads),
            )
            tokens = jnp.minimum(rows, last_row)
            store_heads(
                spec, new, self.cache, self.results.queries, tokens=tokens, heads=heads, query_tokens=self.slot(tokens)
            )

        commit_global_stores(spec)

    def attend(self, queries: Ref, query_token: Callable[[Scalar], Scalar]) -> None:
        """Attends with each of the worker's rows. `query_token` gives a row's token in `queries`."""
        if self.schedule.tokens is None:
            self._zero_padding_rows()  # While the first blocks are on their way.
        sinks = None if self.sinks is None else load_sinks(self.spec, self.sinks, self.first_head, self.stop_head)

        def attend_row(row: Scalar, fetched_row: Scalar) -> Scalar:
            start = query_token(row) * self.spec.heads
            row_queries = load_queries(
                self.spec, queries, start + self.first_head, start + self.stop_head, self.query_buffer
            )
            slots = self.schedule.slots.counts[row]
            softmax, fetched_row = self._attend_to_blocks(row, row_queries, fetched_row)
            # A shared row gets its sinks when it is merged.
            outputs, lse = softmax.finish(None if sinks is None else sinks + jnp.where(slots == 1, 0.0, -jnp.inf))
            pl.when(slots == 1)(partial(self._store_whole, row, outputs))
            pl.when(slots > 1)(partial(self._store_partial, row, outputs, lse))
            return fetched_row

        lax.fori_loop(self.first_row, self.stop_row, attend_row, self.last_prologue_row)
        if self.spec.fused:
            self._merge_shared_rows()

    def _attend_to_blocks(self, row: Scalar, queries: Queries, fetched_row: Scalar) -> tuple[TransposedSoftmax, Scalar]:
        """Attends to the worker's blocks of one row. `fetched_row` is the row of the newest block in the pipeline."""
        spec = self.spec
        stream = self.schedule.stream
        context_len = stream.context_lens[row]

        def attend_block(number: Scalar, carry: tuple[TransposedSoftmax, Scalar]) -> tuple[TransposedSoftmax, Scalar]:
            softmax, fetched_row = carry
            block = Block(number, self.stop_block)
            # Looking up the pages that will replace this block's first hides that latency behind the wait.
            later = number + spec.tiling.stages
            fetched_row = stream.row_of(later, fetched_row)
            successor = [PageCopy(page, self.kv_head) for page in stream.pages(spec, fetched_row, later)]

            with self.reader.reading(block, Side.KEYS, successor) as keys:
                scores = score(spec, keys, queries, stream.first_key(spec, row, number), context_len)
            softmax = softmax.with_scores(spec, scores, self.weights)
            with self.reader.reading(block, Side.VALUES, successor) as values:
                softmax = softmax.with_values(spec, values, self.weights)
            return softmax, fetched_row

        start = jnp.where(row == self.first_row, self.first_block, stream.stop_blocks[jnp.maximum(row - 1, 0)])
        stop = jnp.minimum(stream.stop_blocks[row], self.stop_block)
        return lax.fori_loop(start, stop, attend_block, (TransposedSoftmax.empty(spec), fetched_row))

    def _store_whole(self, row: Scalar, outputs: list[Array]) -> None:
        self._store(self.results.outputs, self.schedule.token(row) * self.spec.heads + self.first_head, outputs)

    def _store_partial(self, row: Scalar, outputs: list[Array], lse: Array) -> None:
        spec = self.spec
        first = self.slot(row) * spec.padded_heads + self.kv_head * spec.padded_group + self.first_in_group
        store_per_column(spec, self.results.partials.lse, first, lse)
        self._store(self.results.partials.outputs, first, outputs)

    def _store(self, target: Ref, first: Scalar, outputs: list[Array]) -> None:
        for part, columns in zip(outputs, value_slices(self.spec.value_dim), strict=True):
            scatter_columns(self.spec, target, (first, columns.start), part, self.stop_head - self.first_head)

    def _zero_padding_rows(self) -> None:
        spec = self.spec
        layout = merge_layout(spec)
        count = pl.cdiv(min(spec.group, spec.decode_queries), MERGED_QUERIES) * MERGED_QUERIES

        @pl.loop(self.number, self.schedule.row_count, step=spec.decode_workers)
        def _(row: Scalar) -> None:
            @pl.when(self.schedule.slots.counts[row] == 0)
            def _() -> None:
                heads = self.first_head + row_numbers(count, layout)
                zeros = plgpu.layout_cast(jnp.zeros((count, spec.value_dim), spec.dtype), layout)
                targets = jnp.where(heads < self.stop_head, row * spec.heads + heads, SKIP)
                scatter_rows(spec, self.results.outputs, targets, zeros, layout)

    def _merge_shared_rows(self) -> None:
        spec = self.spec
        schedule = self.schedule
        stop_head = jnp.minimum(self.first_head + spec.decode_queries, self.stop_head)

        def arrive(row: Scalar, slots: Scalar) -> None:
            counter = (row * spec.kv_heads + self.kv_head) * spec.decode_tiles + self.tile

            @pl.when(arrives_last(schedule.counters, counter, slots - 1))
            def _() -> None:
                @pl.loop(self.first_head, stop_head, step=MERGED_QUERIES)
                def _(first_head: Scalar) -> None:
                    _merge_heads(spec, schedule, self.sinks, self.results, row, first_head, stop_head)

        # Only a worker's first and last rows can be shared.
        @pl.loop(0, jnp.minimum(self.stop_row - self.first_row, 2))
        def _(end: Scalar) -> None:
            row = jnp.where(end == 0, self.first_row, self.stop_row - 1)
            slots = schedule.slots.counts[row]
            pl.when(slots > 1)(partial(arrive, row, slots))


def _merge_heads(
    spec: KernelSpec,
    schedule: Schedule,
    sinks: Ref | None,
    results: _Results,
    row: Scalar,
    first_head: Scalar,
    stop_head: Scalar | int,
) -> None:
    heads = first_head + row_numbers(MERGED_QUERIES, merge_layout(spec))
    real_heads = jnp.minimum(heads, stop_head - 1)
    padded_heads = real_heads + lax.div(real_heads, spec.group) * (spec.padded_group - spec.group)
    merge(
        spec,
        results.partials,
        results.outputs,
        sources=schedule.slots.firsts[row] * spec.padded_heads + padded_heads,
        targets=jnp.where(heads < stop_head, schedule.token(row) * spec.heads + heads, SKIP),
        slots=schedule.slots.counts[row],
        slot_size=spec.padded_heads,
        sinks=gather_sinks(spec, sinks, real_heads, merge_layout(spec)),
    )


def _merge_in_second_kernel(spec: KernelSpec, schedule: Schedule, sinks: Sinks, results: _Results) -> Array:
    outputs = jax.new_ref(results.outputs)

    def merge_decode(schedule: Schedule, sinks: Ref | None, partials: Partials) -> None:
        row = lax.axis_index("row")
        first_head = lax.axis_index("heads") * MERGED_QUERIES
        results = _Results(outputs, partials)
        merge_row = partial(_merge_heads, spec, schedule, sinks, results, row, first_head, spec.heads)
        pl.when(schedule.slots.counts[row] > 1)(merge_row)

    grid = schedule.row_count, pl.cdiv(spec.heads, MERGED_QUERIES)
    spec.kernel(merge_decode, out_type=[], grid=grid, grid_names=("row", "heads"))(schedule, sinks, results.partials)
    return jax.freeze(outputs)
