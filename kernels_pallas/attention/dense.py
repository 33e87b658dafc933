"""Attention with no cache, in plain XLA: for the tiles of images, and for tuning."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.attention.interface import AttentionParams, Sinks

# Bounds the scores that are held.
_QUERIES_AT_ONCE = 512


def dense_attention(
    queries: Float[Array, "tiles tokens heads head_dim"], keys: Array, values: Array, *, on_cpu: bool
) -> Float[Array, "tiles tokens heads head_dim"]:
    """Bidirectional attention within each tile of an image."""
    tiles, tokens, heads, head_dim = queries.shape
    by_head = [x.swapaxes(1, 2).reshape(tiles * heads, tokens, head_dim) for x in (queries, keys, values)]
    # One head's scores stay in a CPU's cache.
    attended = lax.map(lambda head: _one_head(*head), by_head) if on_cpu else jax.vmap(_one_head)(*by_head)
    return attended.reshape(tiles, heads, tokens, head_dim).swapaxes(1, 2)


def _one_head(queries: Float[Array, "tokens head_dim"], keys: Array, values: Array) -> Float[Array, "tokens head_dim"]:
    # By default a GPU rounds float32 operands to 10 bits.
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    scores = jnp.einsum("qd,kd->qk", queries, keys, precision=precision, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores * queries.shape[1] ** -0.5)
    return jnp.dot(weights.astype(values.dtype), values, precision=precision)


def packed_attention(
    queries: Float[Array, "tokens heads head_dim"],
    keys: Float[Array, "tokens kv_heads head_dim"],
    values: Float[Array, "tokens kv_heads head_dim"],
    positions: Int[Array, " tokens"],
    params: AttentionParams,
    sinks: Sinks = None,
) -> Float[Array, "tokens heads head_dim"]:
    """Causal attention over whole sequences that lie end to end. It can be differentiated."""
    tokens, kv_heads, head_dim = keys.shape
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    einsum = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    reach = jnp.minimum(positions, params.window - 1) if params.window else positions
    keys = keys.swapaxes(0, 1)
    values = values.swapaxes(0, 1)

    def attend(block: tuple[Array, Array, Array]) -> Array:
        queries, indices, reach = block
        grouped = queries.reshape(len(queries), kv_heads, -1, head_dim).swapaxes(0, 1)
        scores = params.scale * einsum("hqgd,hkd->hqgk", grouped, keys)
        if params.soft_cap:
            scores = params.soft_cap * jnp.tanh(scores / params.soft_cap)
        distance = indices[:, None] - jnp.arange(tokens)
        visible = (distance >= 0) & (distance <= reach[:, None])
        scores = jnp.where(visible[:, None], scores, -jnp.inf)
        weights = jax.nn.softmax(scores)
        if sinks is not None:
            weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1, keepdims=True) - sinks.reshape(kv_heads, 1, -1, 1))
        weights = weights.astype(values.dtype)
        return einsum("hqgk,hkd->hqgd", weights, values).astype(queries.dtype).swapaxes(0, 1).reshape(queries.shape)

    everything = queries, jnp.arange(tokens), reach
    if tokens <= _QUERIES_AT_ONCE:
        return attend(everything)
    size = next(size for size in range(_QUERIES_AT_ONCE, 0, -1) if tokens % size == 0)
    blocks = tuple(array.reshape(-1, size, *array.shape[1:]) for array in everything)
    return lax.map(jax.checkpoint(attend), blocks).reshape(queries.shape)
