"""Decode: one query token a row.

The key blocks of all rows, laid end to end, are cut into equal shares, one for each worker. So the card is evenly
loaded by one long row, many short ones or any mix. A worker leaves a partial result for each row it touches, and a
second kernel merges them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.mosaic.flash import QueryTile, attend
from meshserve.kernels_pallas.mosaic.merge import Partials, merge
from meshserve.kernels_pallas.mosaic.products import products_for
from meshserve.kernels_pallas.mosaic.rings import KeyRun, private_ring, run_start
from meshserve.kernels_pallas.mosaic.rows import SKIP, scatter_rows
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Ref, Scalar
from meshserve.kernels_pallas.mosaic.tiling import WARPGROUP_QUERIES
from meshserve.kernels_pallas.mosaic.turns import Turns
from meshserve.kernels_pallas.paged import KVPages, PagedRows

# A smaller share costs more to merge than it saves.
_LEAST_SHARE = 2


class Shares(NamedTuple):
    """Worker w takes blocks [w * size, (w + 1) * size), and leaves its result for row r in slot w + r."""

    size: Int[Array, " 1"]
    first_blocks: Int[Array, " rows"]
    first_rows: Int[Array, " workers"]
    stop_rows: Int[Array, " workers"]
    first_slots: Int[Array, " rows"]
    slot_counts: Int[Array, " rows"]


def share_out(spec: KernelSpec, context_lens: Int[Array, " rows"], workers: int) -> Shares:
    blocks = pl.cdiv(context_lens - run_start(spec, context_lens - 1), spec.tiling.keys)
    stop_blocks = jnp.cumsum(blocks)
    first_blocks, total = stop_blocks - blocks, stop_blocks[-1:]
    size = jnp.maximum(pl.cdiv(total, workers), _LEAST_SHARE)

    share_starts = jnp.arange(workers) * size
    share_stops = jnp.minimum(share_starts + size, total)
    first_workers = lax.div(first_blocks, size)
    return Shares(
        size,
        first_blocks,
        first_rows=(stop_blocks <= share_starts[:, None]).sum(axis=1),
        stop_rows=(first_blocks < share_stops[:, None]).sum(axis=1),
        first_slots=first_workers + jnp.arange(len(blocks)),
        slot_counts=jnp.where(blocks > 0, pl.cdiv(stop_blocks, size) - first_workers, 0),
    )


def decode(
    spec: KernelSpec, queries: Float[Array, "rows heads head_dim"], cache: KVPages, rows: PagedRows
) -> Float[Array, "rows heads head_dim"]:
    tiles_per_group = pl.cdiv(spec.group, WARPGROUP_QUERIES)
    workers = max(spec.resident_blocks // (spec.kv_heads * tiles_per_group), 1)
    ring_type, layout = private_ring(spec), products_for(spec).layout

    def paged_decode(
        queries: Ref,
        cache: KVPages,
        page_table: Ref,
        context_lens: Ref,
        shares: Shares,
        outputs: Ref,
        log_totals: Ref,
        tile_buffer: Ref,
        *ring_scratch: Ref,
    ) -> None:
        worker, kv_head = lax.axis_index("worker"), lax.axis_index("kv_head")
        first_in_group = lax.axis_index("tile") * WARPGROUP_QUERIES
        ring = ring_type(spec, cache, page_table, *ring_scratch)

        @pl.loop(shares.first_rows[worker], shares.stop_rows[worker])
        def _(row: Scalar) -> None:
            position, size = context_lens[row] - 1, shares.size[0]
            row_start = run_start(spec, position)
            share_start = row_start + (worker * size - shares.first_blocks[row]) * spec.tiling.keys
            share_stop = share_start + size * spec.tiling.keys
            run = KeyRun(row, kv_head, jnp.maximum(share_start, row_start), jnp.minimum(share_stop, position + 1))
            tile = QueryTile(kv_head, row * spec.group + first_in_group, (row + 1) * spec.group, position - row)
            softmax = attend(spec, queries, tile, tile_buffer, run, ring, Turns())

            targets = tile.targets(spec, layout)
            targets = jnp.where(targets == SKIP, SKIP, targets + worker * spec.heads)
            scatter_rows(spec, outputs, targets, softmax.outputs(layout), layout)
            scatter_rows(spec, log_totals, targets, softmax.log_total(), layout)

    shares = share_out(spec, rows.context_lens, workers)
    slot_heads = (workers + len(queries)) * spec.heads
    partials = spec.kernel(
        paged_decode,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((slot_heads, spec.head_dim), (slot_heads,))],
        scratch_types=(spec.shared_heads(WARPGROUP_QUERIES), *ring_type.scratch(spec)),
        grid=(workers, spec.kv_heads, tiles_per_group),
        grid_names=("worker", "kv_head", "tile"),
    )(queries.reshape(-1, spec.head_dim), cache, rows.page_table, rows.context_lens, shares)
    return merge(spec, Partials(*partials), shares.first_slots, shares.slot_counts).reshape(queries.shape)
