"""Matmuls with 4-bit weights in plain XLA: the reference for the kernels, and their fallback."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.four_bit.interface import SYMMETRIC_ZERO, FourBitMatmul, FourBitWeight
from meshserve.kernels_pallas.grouped.reference import multiply_by_groups


@dataclass(frozen=True)
class XlaFourBitMatmul:
    """A `FourBitMatmul` that widens a layer's matrix, or a few experts', for the length of the matmul."""

    name = "XLA"

    def pack(self, array: Array, part: str, declared: FourBitWeight, experts: int) -> Array:
        return array

    def unpack(self, weight: FourBitWeight, experts: int) -> FourBitWeight:
        return weight

    def __call__(
        self,
        x: Float[Array, "rows in"],
        weight: FourBitWeight,
        dtype: DTypeLike,
        group_sizes: Int[Array, " experts"] | None = None,
    ) -> Float[Array, "rows out"]:
        if group_sizes is None:
            return _multiply(x, weight).astype(dtype)
        stacked = _by_expert(weight, len(group_sizes))
        return multiply_by_groups(_multiply, x, stacked, group_sizes, stacked.codes.shape[1], dtype)


@dataclass(frozen=True)
class DifferentiableFourBitMatmul:
    """Another `FourBitMatmul`, with a derivative in x alone, for tuning."""

    forward: FourBitMatmul

    @property
    def name(self) -> str:
        return self.forward.name

    def pack(self, array: Array, part: str, declared: FourBitWeight, experts: int) -> Array:
        return self.forward.pack(array, part, declared, experts)

    def unpack(self, weight: FourBitWeight, experts: int) -> FourBitWeight:
        return self.forward.unpack(weight, experts)

    def __call__(self, x: Array, weight: FourBitWeight, dtype: DTypeLike, group_sizes: Array | None = None) -> Array:
        return _differentiable(self.forward, jnp.dtype(dtype), x, weight, group_sizes)


def dequantize(weight: FourBitWeight, dtype: DTypeLike) -> Float[Array, "out in"]:
    """The matrix that an unpacked weight stands for."""
    codes = jnp.stack([weight.codes & 15, weight.codes >> 4], axis=2).reshape(*weight.scale.shape, -1)
    if weight.is_fp4:
        # In a float16, these three bits are the number's exponent and mantissa, and it is 2 ** 14 times too small.
        bits = codes.astype(jnp.uint16)
        values = ((bits & 8) << 12 | (bits & 7) << 9).view(jnp.float16).astype(jnp.float32) * 2**14
    else:
        zero_point = SYMMETRIC_ZERO if weight.zero_point is None else weight.zero_point[..., None].astype(jnp.float32)
        values = codes.astype(jnp.float32) - zero_point
    scale = weight.scale
    scale = (scale.astype(jnp.uint32) << 23).view(jnp.float32) if scale.dtype == jnp.uint8 else scale.astype("float32")
    if weight.row_scale is not None:
        scale *= weight.row_scale
    return (values * scale[..., None]).astype(dtype).reshape(weight.shape)


def _multiply(x: Array, weight: FourBitWeight) -> Array:
    # Tying the weight to x keeps XLA from widening every layer's at the start of the step.
    x, weight = lax.optimization_barrier((x, weight))
    return _dot(x, dequantize(weight, x.dtype))


def _multiply_transposed(y: Array, weight: FourBitWeight) -> Array:
    return _dot(y, dequantize(weight, y.dtype).T)


def _dot(x: Float[Array, "rows in"], matrix: Float[Array, "out in"]) -> Float[Array, "rows out"]:
    # By default a GPU rounds float32 operands to 10 bits.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum("ti,oi->to", x, matrix, precision=precision, preferred_element_type=jnp.float32)


def _by_expert(weight: FourBitWeight, experts: int) -> FourBitWeight:
    return jax.tree.map(lambda array: array.reshape(experts, -1, array.shape[1]), weight)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(
    matmul: FourBitMatmul, dtype: DTypeLike, x: Array, weight: FourBitWeight, group_sizes: Array | None
) -> Array:
    return matmul(x, weight, dtype, group_sizes)


def _backward(matmul: FourBitMatmul, _: DTypeLike, arguments: tuple, cotangent: Array) -> tuple[Array | None, ...]:
    x, weight, group_sizes = arguments
    cotangent = cotangent.astype(x.dtype)
    if group_sizes is None:
        return _multiply_transposed(cotangent, matmul.unpack(weight, 1)).astype(x.dtype), None, None
    stacked = _by_expert(matmul.unpack(weight, len(group_sizes)), len(group_sizes))
    return multiply_by_groups(_multiply_transposed, cotangent, stacked, group_sizes, x.shape[1], x.dtype), None, None


_differentiable.defvjp(lambda *arguments: (_differentiable(*arguments), arguments[2:]), _backward)
