"""Paged attention in plain XLA: the reference for the kernels, and the path for CPUs.

Both steps loop over blocks of keys and stop where the contexts do, so their cost follows the real lengths.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.helpers import cdiv
from meshserve.kernels_pallas.attention.interface import AttentionParams, KVPages, Lookaheads, PagedRows, Sinks
from meshserve.kernels_pallas.runs import locate

_MASKED = -1e30
# Measured on a CPU: large enough to hide a loop's overhead, small enough to stay in its cache.
_DECODE_KEYS = 64
_DECODE_BLOCKS_AT_ONCE = 32
_PREFILL_QUERIES = 64
_PREFILL_KEYS = 128


class Partial(NamedTuple):
    """Attention over some of the keys, before it is normalized."""

    max_score: Float[Array, "rows kv_heads queries group 1"]
    total: Float[Array, "rows kv_heads queries group 1"]
    weighted: Float[Array, "rows kv_heads queries group head_dim"]

    @classmethod
    def empty(cls, queries: Array, sinks: Array | None = None) -> "Partial":
        """Attention over no keys yet. `sinks` must broadcast to `max_score`."""
        column = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
        weighted = jnp.zeros(queries.shape, jnp.float32)
        return cls(column + _MASKED, column, weighted) if sinks is None else cls(column + sinks, column + 1, weighted)

    def rescaled(self, max_score: Array) -> "Partial":
        """The same result, relative to a larger maximum."""
        decay = jnp.exp(self.max_score - max_score)
        return Partial(max_score, self.total * decay, self.weighted * decay)

    def normalized(self) -> Array:
        return self.weighted / jnp.where(self.total > 0, self.total, 1)


@dataclass(frozen=True)
class XlaAttention:
    """`PagedAttention` in plain XLA, with an online softmax in float32."""

    name = "XLA"
    interpreted = False
    fused_store = None
    fused_decode = None

    def unsupported(self, *_: object) -> None:
        return None

    def decode(
        self,
        queries: Float[Array, "rows heads head_dim"],
        cache: KVPages,
        rows: PagedRows,
        params: AttentionParams,
        sinks: Sinks = None,
    ) -> Float[Array, "rows heads head_dim"]:
        """Lays the key blocks of all rows end to end, so that one long row does not slow the short ones."""
        count = len(queries)
        (_, kv_heads, page_size, head_dim) = cache.keys.shape
        block = max(_DECODE_KEYS, page_size)
        at_once = min(count, _DECODE_BLOCKS_AT_ONCE)
        grouped = queries.reshape(count, kv_heads, 1, -1, head_dim)
        positions = rows.context_lens - 1
        first_blocks = first_visible(positions, params) // block
        block_counts = positions // block + 1 - first_blocks

        def take_blocks(iteration: Array, so_far: Partial) -> Partial:
            row, number = locate(iteration * at_once + jnp.arange(at_once), block_counts)
            first_keys = (first_blocks[row] + number) * block
            new = attend(grouped[row], positions[row, None], cache, rows.page_table, row, first_keys, block, params)
            max_score = so_far.max_score.at[row].max(new.max_score)
            so_far = so_far.rescaled(max_score)
            new = new.rescaled(max_score[row])
            return Partial(max_score, so_far.total.at[row].add(new.total), so_far.weighted.at[row].add(new.weighted))

        empty = Partial.empty(grouped, None if sinks is None else sinks.reshape(kv_heads, 1, -1, 1))
        attended = lax.fori_loop(0, cdiv(block_counts.sum(), at_once), take_blocks, empty)
        return attended.normalized().astype(queries.dtype).reshape(queries.shape)[..., : params.latent_size]

    def prefill(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        cache: KVPages,
        rows: PagedRows,
        params: AttentionParams,
        sinks: Sinks = None,
        lookaheads: Lookaheads = None,
    ) -> Float[Array, "tokens heads head_dim"]:
        # A row of one token would waste all but one query of a tile, so those go through `decode`.
        starts = rows.query_starts[:-1]
        counts = jnp.diff(rows.query_starts)
        decoding = rows._replace(context_lens=jnp.where(counts == 1, rows.context_lens, 0))
        decoded = self.decode(queries.at[starts].get(mode="clip"), cache, decoding, params, sinks)
        lookaheads = jnp.zeros(len(queries), jnp.int32) if lookaheads is None else lookaheads
        tiled = self.attend_in_tiles(queries, cache, rows, params, jnp.where(counts > 1, counts, 0), sinks, lookaheads)
        return tiled.at[jnp.where(counts == 1, starts, len(queries))].set(decoded, mode="drop")

    def attend_in_tiles(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        cache: KVPages,
        rows: PagedRows,
        params: AttentionParams,
        query_counts: Int[Array, " rows"],
        sinks: Sinks,
        lookaheads: Int[Array, " tokens"],
    ) -> Float[Array, "tokens heads head_dim"]:
        """Attention for the rows whose `query_counts` are not zero, a tile at a time. Other outputs are zero."""
        tokens = len(queries)
        (_, kv_heads, page_size, head_dim) = cache.keys.shape
        tile = min(tokens, _PREFILL_QUERIES)
        block = max(_PREFILL_KEYS, page_size)
        tile_counts = cdiv(query_counts, tile)
        lanes = jnp.arange(tile)

        def take_tile(tile_number: Array, attended: Array) -> Array:
            row, number = locate(tile_number[None], tile_counts)
            offsets = number * tile + lanes
            real = offsets < query_counts[row]
            token_indices = jnp.where(real, rows.query_starts[row] + offsets, tokens)
            positions = jnp.where(real, rows.context_lens[row] - query_counts[row] + offsets, -1)
            grouped = queries.at[token_indices].get(mode="clip").reshape(1, tile, kv_heads, -1, head_dim).swapaxes(1, 2)
            ahead = lookaheads.at[token_indices].get(mode="fill", fill_value=0)

            def take_block(block_number: Array, so_far: Partial) -> Partial:
                keys = cache, rows.page_table, row, block_number[None] * block, block
                new = attend(grouped, positions[None], *keys, params, jnp.float32, ahead[None])
                max_score = jnp.maximum(so_far.max_score, new.max_score)
                so_far = so_far.rescaled(max_score)
                new = new.rescaled(max_score)
                return Partial(max_score, so_far.total + new.total, so_far.weighted + new.weighted)

            first = first_visible(positions[0], params) // block
            last = (positions + ahead).max() // block
            empty = Partial.empty(grouped, None if sinks is None else sinks.reshape(kv_heads, 1, -1, 1))
            result = lax.fori_loop(first, last + 1, take_block, empty).normalized()
            result = result.swapaxes(1, 2).reshape(tile, -1, head_dim).astype(queries.dtype)
            return attended.at[token_indices].set(result, mode="drop")

        return lax.fori_loop(0, tile_counts.sum(), take_tile, jnp.zeros_like(queries))[..., : params.latent_size]


def attend(
    queries: Float[Array, "items kv_heads queries group head_dim"],
    positions: Int[Array, "items queries"],
    cache: KVPages,
    page_table: Int[Array, "rows max_pages"],
    row: Int[Array, " items"],
    first_keys: Int[Array, " items"],
    block: int,
    params: AttentionParams,
    dtype: DTypeLike = jnp.float32,
    lookaheads: Int[Array, "items queries"] | None = None,
) -> Partial:
    """Each item's queries over one block of its row's keys. A block that they cannot see adds nothing.

    `dtype` is that of the matmuls' operands. Their results are always float32.
    """
    page_size = cache.keys.shape[2]
    page_numbers = first_keys[:, None] // page_size + jnp.arange(block // page_size)
    pages = page_table.at[row[:, None], page_numbers].get(mode="clip")
    keys, values = (_gathered(pool, pages).astype(dtype) for pool in cache)

    # A GPU's default precision holds 16-bit operands exactly, but not float32 ones.
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    matmul = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    scores = params.scale * matmul("ihqgd,ihkd->ihqgk", queries.astype(dtype), keys)
    if params.soft_cap:
        scores = params.soft_cap * jnp.tanh(scores / params.soft_cap)
    distance = positions[:, :, None] - (first_keys[:, None, None] + jnp.arange(block))
    visible = distance >= (0 if lookaheads is None else -lookaheads[:, :, None])
    if params.window:
        visible &= distance < params.window
    # Twice as low as the initial maximum, so that the weights vanish even if no key is visible.
    scores = jnp.where(visible[:, None, :, None], scores, 2 * _MASKED)

    max_score = scores.max(axis=-1, keepdims=True, initial=_MASKED)
    weights = jnp.exp(scores - max_score)
    weighted = matmul("ihqgk,ihkd->ihqgd", weights.astype(dtype), values)
    return Partial(max_score, weights.sum(axis=-1, keepdims=True), weighted)


def _gathered(pool: Array, pages: Int[Array, "items pages"]) -> Float[Array, "items kv_heads keys head_dim"]:
    """Copies pages as rows of a matrix, apart from the reshape. Otherwise a CPU copies at half the speed."""
    _, kv_heads, page_size, head_dim = pool.shape
    runs = (pages[:, None] * kv_heads + jnp.arange(kv_heads)[:, None]).ravel()
    copied = pool.reshape(-1, page_size * head_dim).at[runs].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return lax.optimization_barrier(copied).reshape(len(pages), kv_heads, -1, head_dim)


def first_visible(positions: Array, params: AttentionParams) -> Array:
    return jnp.maximum(positions - params.window + 1, 0) if params.window else jnp.zeros_like(positions)
