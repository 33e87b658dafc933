"""FP8 and int8 matmuls in plain XLA: the reference for the kernels, and their fallback."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from meshserve.kernels_pallas.fp8.interface import Activations, quantize, quantize_int8


def has_fp8_arithmetic(capability: tuple[int, int]) -> bool:
    """Whether a card's tensor cores multiply FP8: Ada, Hopper and later."""
    return capability >= (8, 9)


@dataclass(frozen=True)
class XlaFp8Matmul:
    """An `Fp8Matmul` in plain XLA. It widens the weight, unless `fp8_arithmetic` is set and a row has one scale."""

    fp8_arithmetic: bool = False

    @property
    def name(self) -> str:
        return "XLA"

    def __call__(
        self,
        x: Float[Array, "tokens in"],
        weight: Float[Array, "out in"],
        scale: Float[Array, "row_blocks column_blocks"],
        activations: Activations,
        dtype: DTypeLike,
    ) -> Float[Array, "tokens out"]:
        (out, _) = weight.shape
        (row_blocks, column_blocks) = scale.shape
        if column_blocks > 1:
            blocks = weight.astype(jnp.float32).reshape(row_blocks, out // row_blocks, column_blocks, -1)
            return _dot(x, (blocks * scale[:, None, :, None]).astype(x.dtype).reshape(weight.shape)).astype(dtype)

        row_scale = jnp.repeat(scale[:, 0], out // row_blocks)
        if self.fp8_arithmetic and activations.rounded and x.dtype != jnp.float32:
            rounded, token_scale = quantize(x, activations.cap)
            return (_dot(rounded, weight) * token_scale * row_scale).astype(dtype)
        return (_dot(x, weight.astype(x.dtype)) * row_scale).astype(dtype)


@dataclass(frozen=True)
class XlaInt8Matmul:
    """An `Fp8Matmul` for int8 weights. A GPU rounds the activations too, if they may be and a row has one scale."""

    name = "XLA"

    def __call__(self, x: Array, weight: Array, scale: Array, activations: Activations, dtype: DTypeLike) -> Array:
        def widened() -> Array:
            return XlaFp8Matmul()(x, weight, scale, activations, dtype)

        def in_integers() -> Array:
            rounded, token_scale = quantize_int8(x)
            sums = jnp.einsum("ti,oi->to", rounded, weight, preferred_element_type=jnp.int32)
            return (sums * token_scale * scale[:, 0]).astype(dtype)

        if activations.rounded and scale.shape == (len(weight), 1) and x.dtype != jnp.float32:
            return lax.platform_dependent(cpu=widened, default=in_integers)
        return widened()


def _dot(x: Float[Array, "tokens in"], weight: Float[Array, "out in"]) -> Float[Array, "tokens out"]:
    # By default a GPU rounds float32 operands to 10 bits.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum("ti,oi->to", x, weight, precision=precision, preferred_element_type=jnp.float32)
