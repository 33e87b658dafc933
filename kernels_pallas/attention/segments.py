"""Bidirectional attention within runs of tokens, with no cache, in plain XLA: for images of any size."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from meshserve.helpers import cdiv

_MASKED = -1e30
# A CPU wants a tile's scores in its cache. A GPU waits for the host at each iteration, and so wants few.
CPU_TILE = 256
GPU_TILE = 2048


def segment_attention(
    queries: Float[Array, "tokens heads head_dim"],
    keys: Array,
    values: Array,
    segments: Int[Array, " tokens"],
    *,
    scale: float,
    tile: int,
) -> Float[Array, "tokens heads head_dim"]:
    """Each token sees those with the same segment number, which must be adjacent. Padding comes last, and has -1.

    A tile of queries visits only the keys of its own segments, so the cost follows their real lengths.
    """
    tokens, heads, head_dim = queries.shape
    tile = min(tile, tokens)
    # By default a GPU rounds float32 operands to 10 bits.
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    matmul = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    padding = 0, -tokens % tile
    segments = jnp.pad(segments, padding, constant_values=-1)
    tile_segments = segments.reshape(-1, tile)
    query_tiles, key_tiles, value_tiles = (
        jnp.pad(x, (padding, (0, 0), (0, 0))).reshape(-1, tile, heads, head_dim).swapaxes(1, 2)
        for x in (queries, keys, values)
    )

    def take_queries(number: Array, attended: Array) -> Array:
        own = tile_segments[number]

        def take_keys(key_number: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            old_max, total, weighted = so_far
            scores = scale * matmul("hqd,hkd->hqk", query_tiles[number], key_tiles[key_number])
            # Twice as low as the initial maximum, so that the weights vanish even if no key is visible.
            scores = jnp.where(own[:, None] == tile_segments[key_number], scores, 2 * _MASKED)
            new_max = jnp.maximum(old_max, scores.max(axis=2, keepdims=True))
            weights = jnp.exp(scores - new_max)
            decay = jnp.exp(old_max - new_max)
            added = matmul("hqk,hkd->hqd", weights.astype(values.dtype), value_tiles[key_number])
            return new_max, decay * total + weights.sum(axis=2, keepdims=True), decay * weighted + added

        last_real = own[jnp.count_nonzero(own >= 0) - 1]
        first = jnp.argmax(segments == own[0]) // tile
        last = (len(segments) - 1 - jnp.argmax(segments[::-1] == last_real)) // tile
        column = jnp.zeros((heads, tile, 1), jnp.float32)
        empty = column + _MASKED, column, jnp.zeros((heads, tile, head_dim), jnp.float32)
        _, total, weighted = lax.fori_loop(first, last + 1, take_keys, empty)
        return attended.at[number].set((weighted / total).astype(queries.dtype))

    real_tiles = cdiv(jnp.count_nonzero(segments >= 0), tile)
    attended = lax.fori_loop(0, real_tiles, take_queries, jnp.zeros_like(query_tiles))
    return attended.swapaxes(1, 2).reshape(-1, heads, head_dim)[:tokens]
