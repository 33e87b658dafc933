"""Attention in which every token of a tile sees every other, in plain XLA."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def dense_attention(
    queries: Float[Array, "tiles tokens heads head_dim"], keys: Array, values: Array, *, on_cpu: bool
) -> Float[Array, "tiles tokens heads head_dim"]:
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
