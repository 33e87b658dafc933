"""Prefill: any number of query tokens a row.

Each row's queries are cut into tiles, and a tile attends over the keys it can see. A row that decodes is one tile.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.mosaic.feeds import Feed, KeyRun, PrivateFeed, SharedFeed
from meshserve.kernels_pallas.mosaic.flash import QueryTile, attend, coalesced_layout
from meshserve.kernels_pallas.mosaic.products import products_for
from meshserve.kernels_pallas.mosaic.rings import Reader
from meshserve.kernels_pallas.mosaic.rows import scatter_rows
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Ref, Scalar
from meshserve.kernels_pallas.mosaic.tiling import WARPGROUP_ROWS
from meshserve.kernels_pallas.mosaic.turns import PingPong, Turns
from meshserve.kernels_pallas.paged import KVPages, PagedRows

# Three warpgroups start with 168 registers a thread. The one that fetches hands most of its own to the other two.
_REGISTERS, _FETCHING_REGISTERS, _WIDENING_REGISTERS = 3 * 168, 40, 56


class Tiles(NamedTuple):
    """The step's tiles, as the fields of a `QueryTile` and a `KeyRun`. Entries from `total` on mean nothing."""

    total: Int[Array, " 1"]
    rows: Int[Array, " tiles"]
    query_starts: Int[Array, " tiles"]
    query_stops: Int[Array, " tiles"]
    position_offsets: Int[Array, " tiles"]
    key_starts: Int[Array, " tiles"]
    key_stops: Int[Array, " tiles"]


def cut_tiles(spec: KernelSpec, rows: PagedRows, tokens: int, most_tiles: int) -> Tiles:
    # The padding tokens form one more row. It has no keys, so its tiles write zeros.
    token_starts, token_stops = rows.query_starts, jnp.append(rows.query_starts[1:], tokens)
    context_lens = jnp.append(rows.context_lens, 0)
    stop_tiles = jnp.cumsum(pl.cdiv((token_stops - token_starts) * spec.group, spec.tiling.queries))

    tiles = jnp.arange(most_tiles)
    row = (stop_tiles[:-1] <= tiles[:, None]).sum(axis=1)
    # A row's last queries see the most keys. They go first, so that the step ends on short tiles.
    query_starts = token_starts[row] * spec.group + (stop_tiles[row] - 1 - tiles) * spec.tiling.queries
    query_stops = jnp.minimum(query_starts + spec.tiling.queries, token_stops[row] * spec.group)
    position_offsets = context_lens[row] - token_stops[row]
    key_starts = spec.first_visible_page(lax.div(query_starts, spec.group) + position_offsets)
    key_stops = jnp.maximum(pl.cdiv(query_stops, spec.group) + position_offsets, 0)
    return Tiles(stop_tiles[-1:], row, query_starts, query_stops, position_offsets, key_starts, key_stops)


def prefill(
    spec: KernelSpec, queries: Float[Array, "tokens heads head_dim"], cache: KVPages, rows: PagedRows
) -> Float[Array, "tokens heads head_dim"]:
    tokens, warpgroups = len(queries), spec.tiling.warpgroups
    # Every row may add a tile that is not full. Even an idle block takes time to launch, so the grid allows
    # for only a few of those, and when there are more its workers go round again.
    full_tiles = pl.cdiv(tokens * spec.group, spec.tiling.queries)
    most_tiles = full_tiles + min(len(rows.context_lens), tokens)
    workers = min(most_tiles, full_tiles + pl.cdiv(2 * spec.resident_blocks, spec.kv_heads))

    def paged_prefill(
        queries: Ref, cache: KVPages, page_table: Ref, tiles: Tiles, outputs: Ref, buffers: Ref, *scratch: Ref
    ) -> None:
        worker, kv_head, warpgroup = map(lax.axis_index, ("worker", "kv_head", "warpgroup"))

        def for_each_tile(action: Callable[[QueryTile, KeyRun], None]) -> None:
            @pl.loop(0, pl.cdiv(tiles.total[0] - worker, workers))
            def _(lap: Scalar) -> None:
                i = lap * workers + worker
                start = tiles.query_starts[i] + warpgroup * WARPGROUP_ROWS
                tile = QueryTile(kv_head, start, tiles.query_stops[i], tiles.position_offsets[i])
                action(tile, KeyRun(page_table, tiles.rows[i], kv_head, tiles.key_starts[i], tiles.key_stops[i]))

        def attend_and_store(feed: Feed, turns: Turns, tile: QueryTile, run: KeyRun) -> None:
            buffer, coalesced = buffers.at[warpgroup], coalesced_layout(spec)
            softmax = attend(spec, queries, tile, buffer, run, feed, turns)
            # A pass through shared memory turns many narrow stores into a few wide ones.
            buffer[...] = softmax.outputs(products_for(spec).layout).astype(spec.dtype)
            scatter_rows(spec, outputs, tile.targets(spec, coalesced), plgpu.load(buffer, layout=coalesced), coalesced)

        if warpgroups == 1:
            for_each_tile(partial(attend_and_store, PrivateFeed(spec, Reader.over(spec, cache, *scratch)), Turns()))
            return

        turn_barrier, *feed_scratch = scratch
        feed = SharedFeed.over(spec, cache, *feed_scratch)
        fetching_registers = _WIDENING_REGISTERS if spec.fp8_cache else _FETCHING_REGISTERS

        def attending() -> None:
            plgpu.set_max_registers((_REGISTERS - fetching_registers) // warpgroups, action="increase")
            feed.open()
            for_each_tile(partial(attend_and_store, feed, PingPong(warpgroup, turn_barrier)))

        def fetching() -> None:
            plgpu.set_max_registers(fetching_registers, action="decrease")
            for_each_tile(lambda _, run: feed.fill(run))
            feed.close()

        lax.cond(warpgroup < warpgroups, attending, fetching)

    if warpgroups == 1:
        threads, scratch = 1, Reader.scratch(spec)
    else:
        threads, scratch = warpgroups + 1, (plgpu.Barrier(num_arrivals=warpgroups), *SharedFeed.scratch(spec))
    flat_queries = queries.reshape(-1, spec.head_dim)
    return spec.kernel(
        paged_prefill,
        out_type=jax.ShapeDtypeStruct(flat_queries.shape, spec.dtype),
        scratch_types=(spec.shared_heads(warpgroups, WARPGROUP_ROWS), *scratch),
        # The last axis varies fastest, so blocks are launched in the order of their tiles.
        grid=(workers, spec.kv_heads),
        grid_names=("worker", "kv_head"),
        num_threads=threads,
        thread_name="warpgroup",
    )(flat_queries, cache, rows.page_table, cut_tiles(spec, rows, tokens, most_tiles)).reshape(queries.shape)
