"""The interface of FP8 matmuls, and quantization to FP8."""

from dataclasses import dataclass
from typing import Protocol

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

FP8 = jnp.dtype("float8_e4m3fn")
LARGEST = 448.0
# Keeps a row of zeros from being divided by zero.
_SMALLEST_SCALE = 1 / (LARGEST * 512)


@dataclass(frozen=True)
class Activations:
    """Whether a layer's input may be quantized to FP8, on a card that can multiply two FP8 numbers, and how."""

    # False where only the weights may be FP8.
    rounded: bool = True
    # Larger magnitudes saturate, so that one outlier does not flatten the rest of its token.
    cap: float | None = None


class Fp8Matmul(Protocol):
    """`x @ weight.T` on one device, where each entry of the weight is multiplied by its block's scale.

    The float32 scales tile the weight evenly, so their shape gives the block. One for each row is [out, 1].
    """

    @property
    def name(self) -> str: ...

    def __call__(
        self,
        x: Float[Array, "tokens in"],
        weight: Float[Array, "out in"],
        scale: Float[Array, "row_blocks column_blocks"],
        activations: Activations,
        dtype: DTypeLike,
    ) -> Float[Array, "tokens out"]: ...


def quantize(
    values: Float[Array, "*rows features"], cap: float | None = None
) -> tuple[Float[Array, "*rows features"], Float[Array, "*rows 1"]]:
    """FP8 values, and for each row the float32 scale that restores them."""
    wide = values.astype(jnp.float32)
    largest = jnp.abs(wide).max(axis=-1, keepdims=True)
    scale = jnp.maximum((largest if cap is None else jnp.minimum(largest, cap)) / LARGEST, _SMALLEST_SCALE)
    # FP8 has no infinity: what overflows would become NaN.
    return jnp.clip(wide / scale, -LARGEST, LARGEST).astype(FP8), scale


def quantize_int8(values: Float[Array, "*rows features"]) -> tuple[Array, Float[Array, "*rows 1"]]:
    """The same for int8."""
    wide = values.astype(jnp.float32)
    scale = jnp.maximum(jnp.abs(wide).max(axis=-1, keepdims=True) / 127, jnp.finfo(jnp.float32).tiny)
    return jnp.round(wide / scale).astype(jnp.int8), scale
