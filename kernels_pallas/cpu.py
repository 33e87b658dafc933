"""The matrix product, spelt as XLA's CPU backend runs it fastest."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

_FEW_TOKENS = 64


def cpu_product(
    x: Float[Array, "tokens in"], weight: Float[Array, "out in"], dtype: DTypeLike
) -> Float[Array, "tokens out"]:
    if len(x) > _FEW_TOKENS:
        return jnp.einsum("ti,oi->to", x, weight, preferred_element_type=dtype)
    # XLA repacks the right operand, so that should be the small one. The barriers keep it from folding the
    # transposes away.
    return lax.optimization_barrier(jnp.dot(weight, lax.optimization_barrier(x.T), preferred_element_type=dtype)).T
