"""Transposed decode attention: keys take the tensor cores' 64 rows, and the few queries their 8 columns.

It uses mma on every card. Matmuls this small leave the tensor cores idle either way, and mma keeps the queries in
registers. Those of a wide head would not fit, and stay in shared memory.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from meshserve.kernels_pallas.mosaic.attention.flash import LOWEST_SCORE, capped, with_sinks
from meshserve.kernels_pallas.mosaic.rows import gather_elements, gather_rows, row_numbers, warp_per_row
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Ref, Scalar
from meshserve.kernels_pallas.mosaic.tensor_cores import mma, multiply_add
from meshserve.kernels_pallas.mosaic.tiling import ELEMENT_BYTES, WARPGROUP_ROWS

# In registers as [head_dim, queries], or in shared memory as [queries, head_dim].
Queries = Ref
Scores = Float[Array, "keys queries"]
PerQuery = Float[Array, " queries"]

# mma leaves its sums in the same layout.
_SUMS = plgpu.Layout.WGMMA


def value_slices(value_dim: int) -> list[slice]:
    """A head's values, 64 columns at a time. The two slices of a head of 96 overlap."""
    starts = (min(start, value_dim - WARPGROUP_ROWS) for start in range(0, value_dim, WARPGROUP_ROWS))
    return [slice(start, start + WARPGROUP_ROWS) for start in starts]


def load_queries(spec: KernelSpec, queries: Ref, start: Scalar, stop: Scalar, buffer: Ref | None) -> Queries:
    """`queries[start:stop]`, cut or padded to a tile. The padding repeats the last. A wide head needs the `buffer`."""
    if buffer is not None:
        layout = warp_per_row(spec.swizzle // 64)  # No wider than a row of a swizzled tile.
        rows = jnp.minimum(start + row_numbers(spec.decode_queries, layout), stop - 1)
        buffer[...] = gather_rows(spec, queries, rows, layout)
        return buffer
    shape = (spec.head_dim, spec.decode_queries)
    layout = plgpu.Layout.MMA_RHS(spec.dtype)
    columns, rows = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout) for axis in (0, 1))
    return gather_elements(spec, queries, (jnp.minimum(start + rows, stop - 1), columns), layout)


def load_sinks(spec: KernelSpec, sinks: Ref, start: Scalar, stop: Scalar) -> PerQuery:
    """`sinks[start:stop]`, cut or padded to a tile. They are read singly, since a pair may be misaligned."""
    # With a known start, LLVM joins the loads into wider ones, which may end past the array.
    start = lax.optimization_barrier(start)
    layout = _SUMS.reduce(0)
    columns = plgpu.broadcasted_iota(jnp.int32, (spec.decode_queries,), 0, layout=layout)
    loaded = plgpu.layout_cast(jnp.zeros(spec.decode_queries, jnp.float32), layout)
    for column in range(min(spec.group, spec.decode_queries)):
        loaded = jnp.where(columns == column, sinks[jnp.minimum(start + column, stop - 1)].astype(jnp.float32), loaded)
    return loaded


def score(spec: KernelSpec, keys: Ref, queries: Queries, first_key: Scalar, context_len: Scalar) -> Scores:
    """A block's scores, in base 2, and -inf for the keys that the row's last token cannot see."""
    logits = _zeros(spec, spec.tiling.keys)
    if spec.is_wide:
        depth = spec.swizzle // ELEMENT_BYTES
        for columns in (slice(start, start + depth) for start in range(0, spec.head_dim, depth)):
            left = plgpu.load(keys.at[:, columns], layout=plgpu.Layout.MMA_LHS(spec.dtype))
            logits = multiply_add(logits, left, queries.at[:, columns].transpose((1, 0)), spec.interpret is not None)
    else:
        logits = _multiply_add(spec, logits, keys, queries)
    scores, scale = capped(spec, logits)
    positions = first_key + plgpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=_SUMS)
    is_visible = positions < context_len
    if spec.params.window is not None:
        is_visible &= positions >= context_len - spec.params.window
    return jnp.where(is_visible, scores * scale, -jnp.inf)


class TransposedSoftmax(NamedTuple):
    """An online softmax, in base 2, and the values weighted by it, with a column for each query."""

    max_score: PerQuery
    totals: Scores  # Summed over the keys only at the end, because that takes all four warps.
    weighted: list[Float[Array, "64 queries"]]  # One for each of `value_slices`.

    @classmethod
    def empty(cls, spec: KernelSpec) -> "TransposedSoftmax":
        max_score = plgpu.layout_cast(jnp.full(spec.decode_queries, LOWEST_SCORE, jnp.float32), _SUMS.reduce(0))
        weighted = [_zeros(spec, WARPGROUP_ROWS) for _ in value_slices(spec.value_dim)]
        return cls(max_score, _zeros(spec, spec.tiling.keys), weighted)

    def with_scores(self, spec: KernelSpec, scores: Scores, weights_buffer: Ref) -> "TransposedSoftmax":
        """Adds a block's scores. Its weights go to the buffer: each warp computes a quarter, and needs them all."""
        max_score = jnp.maximum(self.max_score, scores.max(axis=0))
        decay = jnp.exp2(self.max_score - max_score)
        weights = jnp.exp2(scores - _down(max_score, len(scores)))
        weights_buffer[...] = weights.astype(spec.dtype)
        weighted = [part * _down(decay, len(part)) for part in self.weighted]
        return TransposedSoftmax(max_score, self.totals * _down(decay, len(scores)) + weights, weighted)

    def with_values(self, spec: KernelSpec, values: Ref, weights_buffer: Ref) -> "TransposedSoftmax":
        weights = plgpu.load(weights_buffer, layout=plgpu.Layout.MMA_RHS(spec.dtype), optimized=False)
        weighted = [
            _multiply_add(spec, part, values.at[:, columns].transpose((1, 0)), weights)
            for part, columns in zip(self.weighted, value_slices(spec.value_dim), strict=True)
        ]
        return self._replace(weighted=weighted)

    def finish(self, sinks: PerQuery | None) -> tuple[list[Float[Array, "64 queries"]], PerQuery]:
        """The outputs, and each query's log-sum-exp in base 2."""
        total = with_sinks(self.totals.sum(axis=0), self.max_score, sinks)
        scale = _down(1 / jnp.maximum(total, 1e-30), WARPGROUP_ROWS)
        return [part * scale for part in self.weighted], self.max_score + jnp.log2(total)


def _multiply_add(spec: KernelSpec, total: Array, left_tile: Ref, right: Array) -> Array:
    left = plgpu.load(left_tile, layout=plgpu.Layout.MMA_LHS(spec.dtype))
    return mma(total, left, right, spec.interpret is not None)


def _zeros(spec: KernelSpec, height: int) -> Float[Array, "height queries"]:
    return plgpu.layout_cast(jnp.zeros((height, spec.decode_queries), jnp.float32), _SUMS)


def _down(per_query: PerQuery, height: int) -> Float[Array, "height queries"]:
    """Repeats each query's value down its column."""
    return plgpu.layout_cast(lax.broadcast_in_dim(per_query, (height, len(per_query)), (1,)), _SUMS)
