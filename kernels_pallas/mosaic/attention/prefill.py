"""The prefill attention kernels: any number of query tokens a row.

Rows of one token go to the decode kernel. The others are cut into tiles, and a thread block attends with one tile over
the keys that it can see, or over a part of them. A last kernel merges the parts.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from meshserve.kernels_pallas.attention.interface import KVPages, Lookaheads, PagedRows, Sinks
from meshserve.kernels_pallas.mosaic.attention.decode import decode
from meshserve.kernels_pallas.mosaic.attention.flash import QueryTile, Softmax, attend, coalesced_layout, gather_sinks
from meshserve.kernels_pallas.mosaic.attention.kv_loaders import (
    KeyRange,
    KVLoader,
    SingleWarpgroupLoader,
    WarpSpecializedLoader,
)
from meshserve.kernels_pallas.mosaic.attention.merge import MERGED_QUERIES, Partials, merge, merge_layout
from meshserve.kernels_pallas.mosaic.attention.ping_pong import PingPongBarrier, SharedQueriesBarrier, WarpgroupBarrier
from meshserve.kernels_pallas.mosaic.attention.pipelines import PipelineReader
from meshserve.kernels_pallas.mosaic.attention.tile_scheduler import (
    WHOLE,
    SplitTiles,
    Tiles,
    prefill_workers,
    schedule_tiles,
    slot_count,
)
from meshserve.kernels_pallas.mosaic.rows import row_numbers, scatter_rows
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Ref, Scalar
from meshserve.kernels_pallas.mosaic.tensor_cores import matmuls_for
from meshserve.kernels_pallas.mosaic.tiling import WARPGROUP_ROWS

# Three warpgroups start with 168 registers a thread. The producer hands most of its own to the two consumers.
_REGISTERS = 3 * 168
_PRODUCER_REGISTERS = 40
_WIDENING_REGISTERS = 56
# Thread blocks of the merge that a multiprocessor has registers for.
_MERGE_RESIDENTS = 4


class _Queries(NamedTuple):
    """A step's queries, with what else decides their weights. Arrays in XLA, and references in a kernel."""

    heads: Ref  # [tokens * heads, head_dim]
    sinks: Ref | None
    lookaheads: Ref | None


def prefill(
    spec: KernelSpec,
    decode_spec: KernelSpec,
    queries: Float[Array, "tokens heads head_dim"],
    cache: KVPages,
    rows: PagedRows,
    sinks: Sinks,
    lookaheads: Lookaheads,
) -> Float[Array, "tokens heads value_dim"]:
    """Attention for a prefill or mixed step. The three kernels each write their own tokens of one array."""
    decoding = rows._replace(context_lens=jnp.where(jnp.diff(rows.query_starts) == 1, rows.context_lens, 0))
    first_tokens = jnp.minimum(rows.query_starts[:-1], len(queries) - 1)
    decoded = decode(decode_spec, queries, cache, decoding, sinks, first_tokens)
    outputs = jax.new_ref(decoded.reshape(-1, spec.value_dim))

    tiles, split_tiles = schedule_tiles(spec, rows, len(queries), lookaheads)
    by_head = _Queries(queries.reshape(-1, spec.head_dim), sinks, lookaheads)
    partials = _attend_in_tiles(spec, by_head, cache, rows, tiles, outputs)
    _merge_split_tiles(spec, split_tiles, partials, sinks, outputs)
    return jax.freeze(outputs).reshape(decoded.shape)


def _attend_in_tiles(
    spec: KernelSpec, queries: _Queries, cache: KVPages, rows: PagedRows, tiles: Tiles, outputs: Ref
) -> Partials:
    warpgroups = spec.tiling.warpgroups
    workers = prefill_workers(spec, len(queries.heads) // spec.heads)
    # The last axis varies fastest, so blocks are launched in the order of their tiles.
    grid = {"worker": workers, "kv_head": spec.kv_heads} | ({"strip": spec.tile_blocks} if spec.tile_blocks > 1 else {})

    def paged_prefill(
        queries: _Queries,
        cache: KVPages,
        page_table: Ref,
        tiles: Tiles,
        partials: Partials,
        buffers: Ref,
        *scratch: Ref,
    ) -> None:
        worker, kv_head, warpgroup = map(lax.axis_index, ("worker", "kv_head", "warpgroup"))
        # A warpgroup has either its own queries of a tile, or its own strip of their outputs.
        part = 0 if spec.is_wide else warpgroup
        strip = lax.axis_index("strip" if "strip" in grid else "warpgroup") if spec.is_wide else 0

        def for_each_tile(action: Callable[[Scalar], None]) -> None:
            pl.loop(worker, tiles.total[0], step=workers)(action)

        def keys_of(i: Scalar) -> KeyRange:
            return KeyRange(page_table, tiles.rows[i], kv_head, tiles.key_starts[i], tiles.key_stops[i])

        def attend_and_store(loader: KVLoader, barrier: WarpgroupBarrier, i: Scalar) -> None:
            buffer = buffers.at[part]
            first_query = part * WARPGROUP_ROWS
            tile = QueryTile(
                kv_head, tiles.query_starts[i] + first_query, tiles.query_stops[i], tiles.position_offsets[i], strip
            )
            slot = tiles.slots[i]
            softmax = attend(spec, queries.heads, queries.lookaheads, tile, buffer, keys_of(i), loader, barrier)
            lax.cond(
                slot == WHOLE,
                lambda: _store_whole(spec, softmax, tile, queries.sinks, buffer, outputs),
                lambda: _store_partial(spec, softmax, tile, partials, _partial_row(spec, slot, kv_head) + first_query),
            )

        if warpgroups == 1:
            for_each_tile(
                partial(
                    attend_and_store,
                    SingleWarpgroupLoader(spec, PipelineReader.over(spec, cache, *scratch)),
                    WarpgroupBarrier(),
                )
            )
            return

        meeting, *loader_scratch = scratch
        barrier = SharedQueriesBarrier(meeting) if spec.is_wide else PingPongBarrier(warpgroup, meeting)
        loader = WarpSpecializedLoader.over(spec, cache, *loader_scratch)
        producer_registers = _WIDENING_REGISTERS if spec.fp8_cache else _PRODUCER_REGISTERS

        def consume() -> None:
            plgpu.set_max_registers((_REGISTERS - producer_registers) // warpgroups, action="increase")
            loader.open()
            for_each_tile(partial(attend_and_store, loader, barrier))

        def produce() -> None:
            plgpu.set_max_registers(producer_registers, action="decrease")
            for_each_tile(lambda i: loader.fill(keys_of(i)))
            loader.close()

        lax.cond(warpgroup < warpgroups, consume, produce)

    if warpgroups == 1:
        threads = 1
        scratch = PipelineReader.scratch(spec)
    else:
        threads = warpgroups + 1
        scratch = plgpu.Barrier(num_arrivals=warpgroups), *WarpSpecializedLoader.scratch(spec)
    [partials] = spec.kernel(
        paged_prefill,
        out_type=[Partials.shapes(slot_count(spec) * spec.kv_heads * spec.tile_queries, spec.value_dim)],
        scratch_types=(spec.shared_heads(spec.tile_queries // WARPGROUP_ROWS, WARPGROUP_ROWS), *scratch),
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=threads,
        thread_name="warpgroup",
    )(queries, cache, rows.page_table, tiles)
    return partials


def _store_whole(
    spec: KernelSpec, softmax: Softmax, tile: QueryTile, sinks: Ref | None, buffer: Ref, outputs: Ref
) -> None:
    layout = matmuls_for(spec).layout
    own_sinks = gather_sinks(spec, sinks, tile.sources(spec, layout), layout)
    # A pass through shared memory turns many narrow stores into a few wide ones.
    coalesced = coalesced_layout(spec, spec.strip_columns)
    buffer = tile.own_columns(spec, buffer)
    buffer[...] = softmax.outputs(layout, own_sinks).astype(spec.dtype)
    targets = tile.targets(spec, coalesced)
    scatter_rows(spec, tile.own_columns(spec, outputs), targets, plgpu.load(buffer, layout=coalesced), coalesced)


def _store_partial(spec: KernelSpec, softmax: Softmax, tile: QueryTile, partials: Partials, first_row: Scalar) -> None:
    rows = pl.ds(first_row, WARPGROUP_ROWS)
    tile.own_columns(spec, partials.outputs)[rows] = softmax.outputs(matmuls_for(spec).layout)

    @pl.when(tile.strip == 0)
    def _() -> None:
        partials.lse[rows] = softmax.max_score + jnp.log2(softmax.total)


def _partial_row(spec: KernelSpec, slot: Scalar, kv_head: Scalar) -> Scalar:
    """Where a tile's partial result starts."""
    return (slot * spec.kv_heads + kv_head) * spec.tile_queries


def _merge_split_tiles(
    spec: KernelSpec, split_tiles: SplitTiles, partials: Partials, sinks: Sinks, outputs: Ref
) -> None:
    # Most steps split nothing, so the grid is one wave, which then leaves at once.
    workers = max(spec.card.multiprocessors * _MERGE_RESIDENTS // spec.kv_heads, 1)
    layout = merge_layout(spec)

    def merge_prefill(split_tiles: SplitTiles, partials: Partials, sinks: Ref | None) -> None:
        kv_head = lax.axis_index("kv_head")
        first_of_worker = lax.axis_index("worker") * MERGED_QUERIES

        @pl.loop(first_of_worker, split_tiles.total[0] * spec.tile_queries, step=workers * MERGED_QUERIES)
        def _(query: Scalar) -> None:
            i = lax.div(query, spec.tile_queries)
            in_tile = lax.rem(query, spec.tile_queries)
            queries = QueryTile(kv_head, split_tiles.query_starts[i] + in_tile, split_tiles.query_stops[i])
            first_row = _partial_row(spec, split_tiles.first_slots[i], kv_head) + in_tile

            @pl.when(queries.start < queries.stop)
            def _() -> None:
                merge(
                    spec,
                    partials,
                    outputs,
                    sources=first_row + row_numbers(MERGED_QUERIES, layout),
                    targets=queries.targets(spec, layout, MERGED_QUERIES),
                    slots=split_tiles.slot_counts[i],
                    slot_size=spec.kv_heads * spec.tile_queries,
                    sinks=gather_sinks(spec, sinks, queries.sources(spec, layout, MERGED_QUERIES), layout),
                )

    grid = workers, spec.kv_heads
    spec.kernel(merge_prefill, out_type=[], grid=grid, grid_names=("worker", "kv_head"))(split_tiles, partials, sinks)
