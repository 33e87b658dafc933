"""Decode: one query token a row.

A worker streams its share of the key blocks through a ring, which does not drain where one row ends and the next
begins. It leaves a partial result for each row it touches, and a second kernel merges them.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from meshserve.kernels_pallas.mosaic.merge import Partials, merge
from meshserve.kernels_pallas.mosaic.rings import Block, Piece, Reader, Side
from meshserve.kernels_pallas.mosaic.rows import scatter_columns, store_per_column
from meshserve.kernels_pallas.mosaic.shares import Shares, Stream, share_out
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Ref, Scalar
from meshserve.kernels_pallas.mosaic.thin import ThinSoftmax, load_queries, score, value_slices
from meshserve.kernels_pallas.mosaic.tiling import REDUCTION_BYTES
from meshserve.kernels_pallas.paged import KVPages, PagedRows


def decode(
    spec: KernelSpec, queries: Float[Array, "rows heads head_dim"], cache: KVPages, rows: PagedRows
) -> Float[Array, "rows heads head_dim"]:
    tiles_per_group = spec.padded_group // spec.decode_queries
    workers = max(spec.resident_blocks // (spec.kv_heads * tiles_per_group), 1)
    stream, shares, slots = share_out(spec, rows, workers)

    def paged_decode(
        queries: Ref, cache: KVPages, stream: Stream, shares: Shares, partials: Partials, weights: Ref, *scratch: Ref
    ) -> None:
        _work(spec, queries, Reader.over(spec, cache, *scratch), stream, shares, partials, weights)

    slot_count = workers + len(queries)
    shapes = (slot_count * spec.heads, spec.head_dim), (slot_count * spec.padded_heads,)
    [partials] = spec.kernel(
        paged_decode,
        out_type=[Partials._make(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)],
        scratch_types=(plgpu.SMEM((spec.tiling.keys, spec.decode_queries), spec.dtype), *Reader.scratch(spec)),
        grid=(workers, spec.kv_heads, tiles_per_group),
        grid_names=("worker", "kv_head", "tile"),
        reduction_bytes=REDUCTION_BYTES,
    )(queries.reshape(-1, spec.head_dim), cache, stream, shares)
    return merge(spec, partials, slots.firsts, slots.counts).reshape(queries.shape)


def _work(
    spec: KernelSpec, queries: Ref, reader: Reader, stream: Stream, shares: Shares, partials: Partials, weights: Ref
) -> None:
    worker, kv_head, tile = map(lax.axis_index, ("worker", "kv_head", "tile"))
    first_in_group, stages = tile * spec.decode_queries, spec.tiling.stages
    first_block, stop_block = shares.first_blocks[worker], shares.stop_blocks[worker]
    first_row, stop_row = shares.first_rows[worker], shares.stop_rows[worker]
    fetched_row = shares.last_opening_rows[worker]
    opening = [
        [Piece(shares.opening_pages[worker, stage, i], kv_head) for i in range(spec.copies_per_block)]
        for stage in range(stages)
    ]
    for stage, pieces in enumerate(opening):
        block = Block(first_block + stage, stop_block)
        pl.when(block.exists)(partial(reader.ring.fetch_both, pieces, block))

    def attend_row(row: Scalar, fetched_row: Scalar) -> Scalar:
        group_start, context_len = row * spec.heads + kv_head * spec.group, stream.context_lens[row]
        row_queries = load_queries(spec, queries, group_start + first_in_group, group_start + spec.group)

        def attend_block(number: Scalar, carry: tuple[ThinSoftmax, Scalar]) -> tuple[ThinSoftmax, Scalar]:
            (softmax, fetched_row), block = carry, Block(number, stop_block)
            # Looking up the pages that will replace this block's first hides that latency behind the wait.
            fetched_row = stream.row_of(number + stages, fetched_row)
            successor = [Piece(page, kv_head) for page in stream.pages(spec, fetched_row, number + stages)]

            with reader.reading(block, Side.KEYS, successor) as keys:
                scores = score(spec, keys, row_queries, stream.first_key(spec, row, number), context_len)
            softmax = softmax.with_scores(spec, scores, weights)
            with reader.reading(block, Side.VALUES, successor) as values:
                softmax = softmax.with_values(spec, values, weights)
            return softmax, fetched_row

        start = jnp.where(row == first_row, first_block, stream.stop_blocks[jnp.maximum(row - 1, 0)])
        stop = jnp.minimum(stream.stop_blocks[row], stop_block)
        softmax, fetched_row = lax.fori_loop(start, stop, attend_block, (ThinSoftmax.empty(spec), fetched_row))

        outputs, log_totals = softmax.finish()
        slot = worker + row
        padded_head = slot * spec.padded_heads + kv_head * spec.padded_group + first_in_group
        store_per_column(spec, partials.log_totals, padded_head, log_totals)
        head = slot * spec.heads + kv_head * spec.group + first_in_group
        for part, columns in zip(outputs, value_slices(spec.head_dim), strict=True):
            scatter_columns(spec, partials.outputs, (head, columns.start), part, spec.group - first_in_group)
        return fetched_row

    lax.fori_loop(first_row, stop_row, attend_row, fetched_row)
