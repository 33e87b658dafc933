"""Flash attention of one warpgroup's queries over one range of keys. Prefill runs this for each tile.

The outputs of a wide head do not fit in a warpgroup's registers. They are cut into strips of columns, and the warpgroup
of each strip computes all the scores.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.mosaic.attention.kv_loaders import KeyRange, KVLoader
from meshserve.kernels_pallas.mosaic.attention.ping_pong import WarpgroupBarrier
from meshserve.kernels_pallas.mosaic.attention.pipelines import Side
from meshserve.kernels_pallas.mosaic.rows import SKIP, across, gather_rows, row_numbers
from meshserve.kernels_pallas.mosaic.spec import MMA_COLUMNS, KernelSpec, Layout, Ref, Scalar
from meshserve.kernels_pallas.mosaic.tensor_cores import Outputs, Scores, matmuls_for
from meshserve.kernels_pallas.mosaic.tiling import WARPGROUP_ROWS

PerQuery = Float[Array, " queries"]

# A finite maximum keeps inf - inf out of a query that has seen no key yet.
LOWEST_SCORE = -1e30
LOG2_E = math.log2(math.e)


class QueryTile(NamedTuple):
    """Up to 64 queries of one row and KV head.

    A KV head's queries are numbered `token * group + head in the group`, so any group size packs a tile densely.
    This tile has those from `start` on, short of `stop`. Its spare rows repeat the last, and are never stored.
    """

    kv_head: Scalar
    start: Scalar
    stop: Scalar
    position_offset: Scalar | int = 0  # From a token's index in the batch to its position in its row.
    strip: Scalar | int = 0

    def own_columns(self, spec: KernelSpec, heads: Ref) -> Ref:
        """The tile's strip of an array with a head in each row."""
        return heads.at[:, pl.ds(self.strip * spec.strip_columns, spec.strip_columns)] if spec.is_wide else heads

    def sources(self, spec: KernelSpec, layout: Layout, count: int = WARPGROUP_ROWS) -> Int[Array, " queries"]:
        """Where each of the first `count` queries is in an array of [tokens * heads, head_dim]."""
        numbers = jnp.minimum(self.start + row_numbers(count, layout), self.stop - 1)
        tokens = lax.div(numbers, spec.group)
        return tokens * spec.heads + self.kv_head * spec.group + (numbers - tokens * spec.group)

    def targets(self, spec: KernelSpec, layout: Layout, count: int = WARPGROUP_ROWS) -> Int[Array, " queries"]:
        is_owned = self.start + row_numbers(count, layout) < self.stop
        return jnp.where(is_owned, self.sources(spec, layout, count), SKIP)

    def token(self, spec: KernelSpec, tile_rows: Int[Array, "*shape"] | int) -> Int[Array, "*shape"]:
        return lax.div(jnp.minimum(self.start + tile_rows, self.stop - 1), spec.group)

    def position(self, spec: KernelSpec, tile_rows: Int[Array, "*shape"] | int) -> Int[Array, "*shape"]:
        return self.token(spec, tile_rows) + self.position_offset


class Softmax(NamedTuple):
    """An online softmax, in base 2, and the values weighted by it."""

    max_score: PerQuery
    total: PerQuery
    weighted: Outputs

    @classmethod
    def empty(cls, queries: int, columns: int, layout: Layout) -> "Softmax":
        max_score = plgpu.layout_cast(jnp.full(queries, LOWEST_SCORE, jnp.float32), layout.reduce(1))
        total = plgpu.layout_cast(jnp.full(queries, 0, jnp.float32), layout.reduce(1))
        return cls(max_score, total, plgpu.layout_cast(jnp.zeros((queries, columns), jnp.float32), layout))

    def outputs(self, layout: Layout, sinks: PerQuery | None = None) -> Outputs:
        """The normalized outputs, which are zero for a query that saw no key. Only final ones take `sinks`."""
        total = with_sinks(self.total, self.max_score, sinks)
        return self.weighted * across(1 / jnp.maximum(total, 1e-30), self.weighted.shape[1], layout)


def with_sinks(total: PerQuery, max_score: PerQuery, sinks: PerQuery | None) -> PerQuery:
    """A softmax's total with the sinks' weights. If one overflows, its outputs become zeros, as they should."""
    return total if sinks is None else total + jnp.exp2(sinks * LOG2_E - max_score)


def gather_sinks(spec: KernelSpec, sinks: Ref | None, rows: Int[Array, " queries"], layout: Layout) -> PerQuery | None:
    """The sinks of these rows of an array of [tokens * heads, head_dim]."""
    return None if sinks is None else gather_rows(spec, sinks, lax.rem(rows, spec.heads), layout).astype(jnp.float32)


def coalesced_layout(spec: KernelSpec, columns: int) -> Layout:
    """The layout for moving these columns of a query tile to or from global memory."""
    return plgpu.Layout.SMEM_GMEM_COPY((WARPGROUP_ROWS, columns), spec.dtype, spec.swizzle)


def attend(
    spec: KernelSpec,
    queries: Ref,
    lookaheads: Ref | None,
    tile: QueryTile,
    tile_buffer: Ref,
    key_range: KeyRange,
    loader: KVLoader,
    barrier: WarpgroupBarrier,
) -> Softmax:
    """Loads a tile of queries into `tile_buffer`, and runs the online softmax over the range's blocks."""
    matmuls = matmuls_for(spec)
    layout = matmuls.layout
    ahead = None
    if lookaheads is not None:
        ahead = gather_rows(spec, lookaheads, tile.token(spec, row_numbers(WARPGROUP_ROWS, layout)), layout)

    def attend_block(block: Scalar, softmax: Softmax) -> Softmax:
        with loader.reading(key_range, block, Side.KEYS) as keys:
            scores = matmuls.score(tile_buffer, keys, meanwhile=barrier.swap)

        scores, scale = capped(spec, scores)
        scores = _mask(spec, scores, tile, ahead, key_range.start + block * spec.tiling.keys, layout)
        max_score = jnp.maximum(softmax.max_score, scores.max(axis=1) * scale)
        decay = jnp.exp2(softmax.max_score - max_score)
        weights = jnp.exp2(scores * scale - across(max_score, spec.tiling.keys, layout))
        total = softmax.total * decay + weights.sum(axis=1)
        weighted = softmax.weighted * across(decay, spec.strip_columns, layout)
        # Without this the compiler may sink the arithmetic above into the warpgroup's time on the tensor cores.
        weights, weighted = lax.optimization_barrier((weights.astype(spec.dtype), weighted))

        with loader.reading(key_range, block, Side.VALUES) as values:
            barrier.swap()
            weighted = matmuls.accumulate(weighted, weights, tile.own_columns(spec, values))
        return Softmax(max_score, total, weighted)

    loader.begin(key_range)
    _load_queries(spec, queries, tile, tile_buffer)
    if spec.card.has_wgmma:
        plgpu.commit_smem()  # wgmma does not see ordinary stores without this fence.
    barrier.join()
    softmax = lax.fori_loop(
        0, key_range.blocks(spec), attend_block, Softmax.empty(WARPGROUP_ROWS, spec.strip_columns, layout)
    )
    barrier.leave()
    return softmax


def _load_queries(spec: KernelSpec, queries: Ref, tile: QueryTile, buffer: Ref) -> None:
    def copy(source: Ref, target: Ref) -> None:
        layout = coalesced_layout(spec, source.shape[1])
        target[...] = gather_rows(spec, source, tile.sources(spec, layout), layout)

    def copy_columns(start: int) -> None:
        columns = slice(start, min(start + spec.strip_columns, spec.head_dim))
        copy(queries.at[:, columns], buffer.at[:, columns])

    if spec.is_wide and spec.tiling.warpgroups == 1:
        for start in range(0, spec.head_dim, spec.strip_columns):
            copy_columns(start)
        return
    copy(tile.own_columns(spec, queries), tile.own_columns(spec, buffer))
    if spec.head_dim > spec.value_dim:
        pl.when(tile.strip == 0)(lambda: copy_columns(spec.value_dim))


def capped(spec: KernelSpec, logits: Scores) -> tuple[Scores, float]:
    """The soft-capped scores, and the factor that takes them to base 2. Applied later, it fuses with a subtraction."""
    params = spec.params
    if params.soft_cap is None:
        return logits, params.scale * LOG2_E
    return jnp.tanh(logits * (params.scale / params.soft_cap)), params.soft_cap * LOG2_E


def _mask(
    spec: KernelSpec, scores: Scores, tile: QueryTile, lookaheads: Array | None, first_key: Scalar, layout: Layout
) -> Scores:
    """Hides keys after a query and its lookahead, or before its window. Most blocks have none, and skip the work."""
    window = spec.params.window
    (queries, keys) = scores.shape

    def hide(scores: Scores) -> Scores:
        # Built from the first few columns: a full-width iota would hold a register for each column through the loop.
        positions = across(tile.position(spec, row_numbers(queries, layout)), MMA_COLUMNS, layout)
        first_few = positions - first_key - plgpu.broadcasted_iota(jnp.int32, positions.shape, 1, layout=layout)
        distances = jnp.concatenate([first_few - column for column in range(0, keys, MMA_COLUMNS)], axis=1)
        is_visible = distances >= (0 if lookaheads is None else across(-lookaheads, keys, layout))
        if window is not None:
            is_visible &= distances < window
        return jnp.where(is_visible, scores, -jnp.inf)

    any_hidden = first_key + keys - 1 > tile.position(spec, 0)
    if window is not None:
        any_hidden |= first_key <= tile.position(spec, queries - 1) - window
    return lax.cond(any_hidden, hide, lambda scores: scores, scores)
