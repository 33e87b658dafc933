"""The pooler, which reduces each prompt's hidden states to one vector, a chunk at a time and in float32."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from meshserve.model.layers.activations import activation
from meshserve.model.layers.linear import UnquantizedLinear
from meshserve.model.layers.weight import Placement
from meshserve.model.pooling.config import PoolerConfig
from meshserve.sharding.dims import unsplit


class PooledRows(NamedTuple):
    """A step's chunks, which lie end to end. Rows that only pad come last, with no tokens and a slot past the end."""

    slots: Int[Array, " rows"]
    # Each has the positions [start, end) of its prompt.
    starts: Int[Array, " rows"]
    ends: Int[Array, " rows"]
    # The tokens before this position are left out.
    firsts: Int[Array, " rows"]


class Pooler(nnx.Module):
    """Pools hidden states in each of its modes, and passes the result through its dense layers."""

    def __init__(self, config: PoolerConfig, placement: Placement) -> None:
        self.config = config
        precise = Placement(placement.mesh, jnp.dtype(jnp.float32))
        self.dense = nnx.List(
            UnquantizedLinear(unsplit(layer.inputs), unsplit(layer.outputs), precise, bias=layer.bias)
            for layer in config.dense
        )

    @jax.named_scope("pooler")
    def __call__(
        self, hidden: Float[Array, "tokens hidden"], rows: PooledRows, partials: Float[Array, "slots modes hidden"]
    ) -> tuple[Float[Array, "rows size"], Float[Array, "slots modes hidden"]]:
        """Returns each row's vector as if its prompt ended here, and the partial results for its next chunk."""
        hidden = hidden.astype(jnp.float32)
        earlier = partials.at[rows.slots].get(mode="clip")
        reduced = [_reduce(mode, hidden, rows, earlier[:, number]) for number, mode in enumerate(self.config.modes)]
        x = jnp.hstack([each / _divisor(mode, rows) for mode, each in zip(self.config.modes, reduced, strict=True)])
        for layer, own in zip(self.dense, self.config.dense, strict=True):
            x = activation(own.activation)(layer(x)) if own.activation else layer(x)
        return x, partials.at[rows.slots].set(jnp.stack(reduced, axis=1), mode="drop")


def _reduce(mode: str, hidden: Array, rows: PooledRows, earlier: Array) -> Float[Array, "rows hidden"]:
    """Each prompt's sum, maximum or chosen token so far. `earlier` is that of the chunks before."""
    token_ends = jnp.cumsum(rows.ends - rows.starts)
    # From a position in a row's prompt to its index among the step's tokens.
    offsets = token_ends - rows.ends
    continues = (rows.starts > rows.firsts)[:, None]
    if mode == "lasttoken":
        return hidden.at[token_ends - 1].get(mode="clip")
    if mode == "cls":
        return jnp.where(continues, earlier, hidden.at[offsets + rows.firsts].get(mode="clip"))

    count = len(rows.slots)
    tokens = jnp.arange(len(hidden))
    owners = jnp.searchsorted(token_ends, tokens, side="right", method="compare_all")
    positions = tokens - offsets.at[owners].get(mode="clip")
    # A token whose row is past the end is dropped.
    owners = jnp.where(positions >= rows.firsts.at[owners].get(mode="clip"), owners, count)
    if mode == "max":
        return jnp.maximum(jax.ops.segment_max(hidden, owners, count), jnp.where(continues, earlier, -jnp.inf))
    weighted = hidden * (positions[:, None] + 1) if mode == "weightedmean" else hidden
    return jax.ops.segment_sum(weighted, owners, count) + jnp.where(continues, earlier, 0)


def _divisor(mode: str, rows: PooledRows) -> Array | float:
    tokens = jnp.maximum(rows.ends - rows.firsts, 1).astype(jnp.float32)[:, None]
    if mode == "weightedmean":
        return tokens * (rows.firsts + rows.ends + 1)[:, None] / 2
    return {"mean": tokens, "mean_sqrt_len_tokens": jnp.sqrt(tokens)}.get(mode, 1.0)
