"""Linear layers with 4-bit weights, integer or FP4."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from meshserve.kernels_pallas.four_bit.interface import (
    FP4_VALUES,
    LARGEST_GROUP,
    SYMMETRIC_ZERO,
    FourBitMatmul,
    FourBitWeight,
)
from meshserve.kernels_pallas.four_bit.reference import XlaFourBitMatmul
from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.kernels_pallas.grouped.interface import GroupedMatmul
from meshserve.model.checkpoints.tensors import FLOAT_TYPES, StoredTensor
from meshserve.model.layers.linear import Linear, on_each_shard
from meshserve.model.quantization.method import ZERO_POINT, QuantizedLinear, Table

BYTE = np.dtype(np.uint8)
# As a group's size, it makes one group of any row.
WHOLE_ROW = 1 << 30
# A layer's attribute for each field of its `FourBitWeight`.
_ATTRIBUTES = {"codes": "weight", "scale": "weight_scale", "zero_point": ZERO_POINT, "row_scale": "weight_scale_2"}
# The levels that `quantize` tries for a group's largest magnitude. Past -8, it is clipped to spare the rest.
_PEAK_LEVELS = np.linspace(-9, -6.6, 13, dtype=np.float32)


@dataclass(frozen=True)
class FourBitScheme:
    """A `Scheme` of 4-bit codes, with a scale for each group of a row's inputs."""

    group_size: int
    has_zero_point: bool = False
    is_fp4: bool = False
    # Scales keep the type that they are stored in, which a config gives only as so many bits.
    scale_dtype: np.dtype = np.dtype(np.float16)  # noqa: RUF009  (immutable)
    dtype = BYTE
    codes_per_byte = 2

    @property
    def name(self) -> str:
        return ("NVFP4" if self.scale_dtype == FP8 else "MXFP4") if self.is_fp4 else "INT4"

    @property
    def tables(self) -> tuple[Table, ...]:
        scale = Table("weight_scale", (1, self.group_size), self.scale_dtype, LARGEST_GROUP)
        if self.has_zero_point:
            return scale._replace(name=ZERO_POINT, dtype=BYTE), scale
        # FP8 has too little range to scale a whole tensor by itself.
        return (scale, Table("weight_scale_2", None)) if self.scale_dtype == FP8 else (scale,)

    def as_stored(self, tensors: Mapping[str, StoredTensor], module: str) -> Self:
        scale = tensors.get(f"{module}.weight_scale")
        if scale and scale.dtype in FLOAT_TYPES and not self.is_fp4:
            return replace(self, scale_dtype=scale.dtype)
        return self

    def declare(self, plain: Linear) -> "FourBitLinear":
        return FourBitLinear(plain, self)

    def decode(self, weight: np.ndarray) -> np.ndarray:
        integers = np.arange(16) - (0 if self.has_zero_point else SYMMETRIC_ZERO)
        values = np.array(FP4_VALUES if self.is_fp4 else integers, np.float32)
        return values[np.stack([weight & 15, weight >> 4], axis=2).reshape(len(weight), -1)]

    def quantize(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        """To symmetric integers, the only kind that meshserve makes."""
        codes, scale = _quantize(weight, self.group_size)
        return {"weight": np.asarray(codes), "weight_scale": np.asarray(scale)}


MXFP4 = FourBitScheme(32, is_fp4=True, scale_dtype=BYTE)
NVFP4 = FourBitScheme(16, is_fp4=True, scale_dtype=FP8)


class FourBitLinear(QuantizedLinear):
    """A linear layer with a 4-bit weight. Its activations are never quantized."""

    def __init__(self, plain: Linear, scheme: FourBitScheme) -> None:
        super().__init__(plain, scheme)
        self.is_fp4 = scheme.is_fp4
        # The weight is packed for it as it loads.
        self.matmul: FourBitMatmul = XlaFourBitMatmul()

    @property
    def matrices(self) -> FourBitWeight:
        parts = {part: getattr(self, name).get_value() for part, name in _ATTRIBUTES.items() if hasattr(self, name)}
        return FourBitWeight(**parts, is_fp4=self.is_fp4)

    @property
    def on_device(self) -> FourBitWeight:
        """The shapes of one device's part of the weight."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype), self.matrices)

    def packed(self, attribute: str, array: Array) -> Array:
        part = next((part for part, name in _ATTRIBUTES.items() if name == attribute), None)
        if part is None or isinstance(self.matmul, XlaFourBitMatmul):
            return array
        return on_each_shard(self.matmul.pack, array, part, self.on_device, self.groups)

    def multiply_groups(
        self, matmul: GroupedMatmul, x: Float[Array, "rows in"], matrices: Any, group_sizes: Int[Array, " groups"]
    ) -> Float[Array, "rows out"]:
        return self.matmul(x, matrices, x.dtype, group_sizes)

    def _multiply(self, x: Float[Array, "tokens in"], dtype: DTypeLike) -> Float[Array, "tokens out"]:
        return self._on_each_device(functools.partial(self.matmul, dtype=dtype), x, self.matrices)


@functools.partial(jax.jit, static_argnums=1)
def _quantize(weight: Array, group_size: int) -> tuple[UInt8[Array, "out in/2"], Float[Array, "out groups"]]:
    """Rounds to the nearest code, with the scale that gives each group the least squared error among a few."""
    outputs, inputs = weight.shape
    groups = jnp.pad(weight.astype(jnp.float32), ((0, 0), (0, -inputs % group_size))).reshape(outputs, -1, group_size)
    # The scale takes the peak's sign, so that the peak gets the longer side of -8 to 7.
    peak = jnp.take_along_axis(groups, jnp.abs(groups).argmax(axis=2, keepdims=True), axis=2)

    def levels(scale: Array) -> Array:
        return jnp.round(groups / jnp.where(scale == 0, 1, scale)).clip(-SYMMETRIC_ZERO, SYMMETRIC_ZERO - 1)

    def try_level(best: tuple[Array, Array], peak_level: Array) -> tuple[tuple[Array, Array], None]:
        rounded = levels(peak / peak_level)
        product = (rounded * groups).sum(axis=2, keepdims=True)
        fitted = product / jnp.maximum((rounded * rounded).sum(axis=2, keepdims=True), 1)
        # The part of the group's sum of squares that the codes account for.
        explained = fitted * product
        return (jnp.maximum(explained, best[0]), jnp.where(explained > best[0], fitted, best[1])), None

    (_, scale), _ = lax.scan(try_level, (jnp.zeros_like(peak), jnp.zeros_like(peak)), jnp.asarray(_PEAK_LEVELS))
    scale = scale.astype(jnp.float16)
    codes = (levels(scale) + SYMMETRIC_ZERO).astype(jnp.uint8).reshape(outputs, -1)[:, :inputs]
    return codes[:, 0::2] | codes[:, 1::2] << 4, scale[..., 0]
