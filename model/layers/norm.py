"""Normalization layers. Their statistics are computed in float32."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.sharding.dims import Dim


def rms_normalized(x: Float[Array, "*tokens features"], eps: float) -> Float[Array, "*tokens features"]:
    """Root-mean-square normalization with no weight. The result is in float32."""
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)


class RMSNorm(nnx.Module):
    """Root-mean-square normalization, which scales by `offset + weight`. Gemma's offset is 1."""

    def __init__(self, features: Dim, eps: float, placement: Placement, offset: float = 0) -> None:
        self.eps = eps
        self.offset = offset
        self.weight = placement.weight(WeightSlice((features,)))

    def __call__(self, x: Float[Array, "*tokens features"]) -> Float[Array, "*tokens features"]:
        normed = rms_normalized(x, self.eps)
        if self.offset:
            # In 16 bits, the sum would round most of the weight away.
            return (normed * (self.offset + self.weight[...].astype(jnp.float32))).astype(x.dtype)
        return normed.astype(x.dtype) * self.weight[...]


class LayerNorm(nnx.Module):
    """Layer normalization, with a weight and a bias."""

    def __init__(self, features: Dim, eps: float, placement: Placement) -> None:
        self.eps = eps
        self.weight = placement.weight(WeightSlice((features,)))
        self.bias = placement.weight(WeightSlice((features,)))

    def __call__(self, x: Float[Array, "*tokens features"]) -> Float[Array, "*tokens features"]:
        centred = x.astype(jnp.float32) - jnp.mean(x, axis=-1, keepdims=True, dtype=jnp.float32)
        normed = centred * lax.rsqrt(jnp.mean(centred * centred, axis=-1, keepdims=True) + self.eps)
        return (normed * self.weight[...] + self.bias[...]).astype(x.dtype)
