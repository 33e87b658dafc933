"""Prefill: any number of query tokens a row.

Each row's queries are cut into tiles, and a tile attends over the keys it can see. A row that decodes is one tile.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.mosaic.flash import QueryTile, attend, coalesced_layout
from meshserve.kernels_pallas.mosaic.products import products_for
from meshserve.kernels_pallas.mosaic.rings import KeyRun, Ring, Scalar, SharedRing, private_ring, run_start
from meshserve.kernels_pallas.mosaic.rows import scatter_rows
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Ref
from meshserve.kernels_pallas.mosaic.tiling import WARPGROUP_QUERIES
from meshserve.kernels_pallas.paged import KVPages, PagedRows

# Three warpgroups start with 168 registers a thread. The one that fetches hands most of its own to the other two.
_ATTENDING_REGISTERS, _FETCHING_REGISTERS = 232, 40


class Tiles(NamedTuple):
    """The step's tiles, as the fields of a `QueryTile` and a `KeyRun`. Entries from `count` on mean nothing."""

    count: Int[Array, " 1"]  # type: ignore[assignment]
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
    key_starts = run_start(spec, lax.div(query_starts, spec.group) + position_offsets)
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
    ring_type = SharedRing if warpgroups > 1 else private_ring(spec)

    def paged_prefill(
        queries: Ref,
        cache: KVPages,
        page_table: Ref,
        tiles: Tiles,
        outputs: Ref,
        tile_buffers: Ref,
        ring_scratch: tuple[Ref, ...],
        *turns: Ref,
    ) -> None:
        # KV heads vary fastest, so that blocks are launched in the order of their tiles.
        block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
        worker, kv_head = lax.div(block, spec.kv_heads), lax.rem(block, spec.kv_heads)
        ring = ring_type(spec, cache, page_table, *ring_scratch)

        def for_each_tile(action: Callable[[QueryTile, KeyRun], None]) -> None:
            @pl.loop(0, pl.cdiv(tiles.count[0] - worker, workers))
            def _(lap: Scalar) -> None:
                i = lap * workers + worker
                start = tiles.query_starts[i] + warpgroup * WARPGROUP_QUERIES
                tile = QueryTile(kv_head, start, tiles.query_stops[i], tiles.position_offsets[i])
                action(tile, KeyRun(tiles.rows[i], kv_head, tiles.key_starts[i], tiles.key_stops[i]))

        def attend_tiles(swap_turns: Callable[[], None]) -> None:
            @for_each_tile
            def _(tile: QueryTile, run: KeyRun) -> None:
                buffer = tile_buffers.at[warpgroup]
                softmax = attend(spec, queries, tile, buffer, run, ring, swap_turns)
                # A pass through shared memory turns many narrow stores into a few wide ones.
                buffer[...] = softmax.outputs(products_for(spec).layout).astype(spec.dtype)
                layout = coalesced_layout(spec)
                scatter_rows(spec, outputs, tile.targets(spec, layout), plgpu.load(buffer, layout=layout), layout)

        if isinstance(ring, SharedRing):
            _specialise(warpgroup, ring, *turns, attend_tiles, lambda: for_each_tile(lambda _, run: ring.fill(run)))
        else:
            attend_tiles(lambda: None)

    flat_queries = queries.reshape(-1, spec.head_dim)
    turns = [plgpu.Barrier(num_arrivals=warpgroups)] if warpgroups > 1 else []
    return spec.kernel(
        paged_prefill,
        out_type=jax.ShapeDtypeStruct(flat_queries.shape, spec.dtype),
        scratch_types=(spec.shared_heads(warpgroups, WARPGROUP_QUERIES), ring_type.scratch(spec), *turns),
        grid=(workers * spec.kv_heads,),
        grid_names=("block",),
        num_threads=warpgroups + 1 if warpgroups > 1 else 1,
        thread_name="warpgroup",
    )(flat_queries, cache, rows.page_table, cut_tiles(spec, rows, tokens, most_tiles)).reshape(queries.shape)


def _specialise(
    warpgroup: Scalar,
    ring: SharedRing,
    turns: Ref,
    attend_tiles: Callable[[Callable[[], None]], None],
    fill_ring: Callable[[], None],
) -> None:
    """Two warpgroups attend and the third fetches.

    The two run half a block apart, so that one has the tensor cores while the other works out its softmax.
    """

    def swap_turns() -> None:
        plgpu.barrier_arrive(turns)
        plgpu.barrier_wait(turns)

    def attending() -> None:
        plgpu.set_max_registers(_ATTENDING_REGISTERS, action="increase")
        ring.open()
        pl.when(warpgroup == 1)(swap_turns)
        attend_tiles(swap_turns)
        pl.when(warpgroup == 0)(swap_turns)

    def fetching() -> None:
        plgpu.set_max_registers(_FETCHING_REGISTERS, action="decrease")
        fill_ring()
        ring.close()

    pl.when(warpgroup < 2)(attending)
    pl.when(warpgroup == 2)(fetching)
