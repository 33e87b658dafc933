"""FP8 linear layers."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from meshserve.kernels_pallas.fp8.interface import FP8, Activations, Fp8Matmul
from meshserve.kernels_pallas.fp8.reference import XlaFp8Matmul
from meshserve.model.layers.linear import Linear
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.sharding.dims import Dim


@dataclass(frozen=True)
class Fp8Scheme:
    """How an FP8 layer's weight is scaled, and how its activations are quantized."""

    # The rows and columns that share a stored scale. None where each row has its own, or all have the same.
    block: tuple[int, int] | None = None
    activations: Activations = Activations()  # noqa: RUF009  (frozen)


class Fp8Linear(Linear):
    """A linear layer with an FP8 weight and float32 scales. It replaces a declared `Linear`."""

    def __init__(self, plain: Linear, scheme: Fp8Scheme) -> None:
        self.mesh = plain.mesh
        self.inputs = plain.inputs
        self.outputs = plain.outputs
        self.bias = plain.bias
        self.groups = plain.groups
        self.scheme = scheme
        self.lora = nnx.data(None)
        self.matmul: Fp8Matmul = XlaFp8Matmul()
        self.weight = Placement(self.mesh, FP8).weight(*plain.weight.slices)

        if scheme.block is None:
            rows = 1
            columns = Dim(self.inputs.axis, 1, (range(1),) * len(self.inputs.runs), 1)
        else:
            rows = _uncut_size(scheme.block[0], *self.outputs)
            columns = self.inputs.in_groups_of(_uncut_size(scheme.block[1], self.inputs))
        slices = (WeightSlice((each.dims[0].in_groups_of(rows), columns), each.module) for each in plain.weight.slices)
        self.weight_scale = Placement(self.mesh, np.dtype("float32")).weight(*slices)

    @property
    def scale(self) -> Array:
        return self.weight_scale.get_value()

    @property
    def scale_block(self) -> tuple[int, ...]:
        """The rows and columns that share a scale on a device. Smaller than the stored block, if the mesh cuts that."""
        return tuple(size // count for size, count in zip(self.weight.shape, self.weight_scale.shape, strict=True))

    def _multiply(self, x: Float[Array, "tokens in"], dtype: DTypeLike) -> Float[Array, "tokens out"]:
        # Each device scales its own shard of x, so rounding it to FP8 needs no collective.
        def multiply(x: Array, weight: Array, scale: Array) -> Array:
            return self.matmul(x, weight, scale, self.scheme.activations, dtype)

        return self._on_each_device(multiply, x, self.weight[...], self.weight_scale[...])


def scale_values(stored: np.ndarray) -> np.ndarray:
    """Stored scales in float32. Bytes are exponents of two."""
    return (stored.view(ml_dtypes.float8_e8m0fnu) if stored.dtype == np.uint8 else stored).astype(np.float32)


def dequantized(weight: np.ndarray, scale: np.ndarray, block: tuple[int, int] | None) -> np.ndarray:
    """An FP8 weight in float32, on the host."""
    scale = scale_values(scale)
    rows, columns = weight.shape
    each = scale.repeat(block[0], 0).repeat(block[1], 1)[:rows, :columns] if block else scale.reshape(-1, 1)
    return weight.astype(np.float32) * each


def _uncut_size(block: int, *dims: Dim) -> int:
    """The largest group of entries that never straddles two blocks or two devices."""
    return math.gcd(block, *(dim.width for dim in dims), *(run.start for dim in dims for run in dim.runs if run))
