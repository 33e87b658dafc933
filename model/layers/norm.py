import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from meshserve.model.layers.weight import Part, Placement
from meshserve.sharding.dims import Dim


class RMSNorm(nnx.Module):
    def __init__(self, features: Dim, eps: float, place: Placement) -> None:
        self.eps = eps
        self.weight = place.weight(Part((features,)))

    def __call__(self, x: Float[Array, "tokens features"]) -> Float[Array, "tokens features"]:
        wide = x.astype(jnp.float32)
        normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return normed.astype(x.dtype) * self.weight[...]
