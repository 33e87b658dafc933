"""Linear layers with FP8 or int8 weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from meshserve.kernels_pallas.fp8.interface import FP8, Activations, Fp8Matmul, quantize, quantize_int8
from meshserve.kernels_pallas.fp8.reference import XlaFp8Matmul, XlaInt8Matmul
from meshserve.model.checkpoints.tensors import StoredTensor
from meshserve.model.layers.linear import Embedding, Linear
from meshserve.model.layers.weight import Weight
from meshserve.model.quantization.method import QuantizedLinear, Table

INT8 = np.dtype(np.int8)


@dataclass(frozen=True)
class EightBitScheme:
    """A `Scheme` of FP8 or int8 codes: how the weight is scaled, and how the activations are quantized."""

    # The rows and columns that share a stored scale. None where each row has its own, or all have the same.
    block: tuple[int, int] | None = None
    activations: Activations = Activations()  # noqa: RUF009  (frozen)
    dtype: np.dtype = FP8
    codes_per_byte = 1

    @property
    def name(self) -> str:
        return "FP8" if self.dtype == FP8 else "INT8"

    @property
    def tables(self) -> tuple[Table, ...]:
        return (Table("weight_scale", self.block),)

    def as_stored(self, tensors: Mapping[str, StoredTensor], module: str) -> Self:
        return self

    def declare(self, plain: Linear) -> "EightBitLinear":
        return (EightBitEmbedding if isinstance(plain, Embedding) else EightBitLinear)(plain, self)

    def decode(self, weight: np.ndarray) -> np.ndarray:
        return weight.astype(np.float32)

    def quantize(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        codes, scale = jax.jit(quantize if self.dtype == FP8 else quantize_int8)(weight)
        return {"weight": np.asarray(codes), "weight_scale": np.asarray(scale)}


class EightBitLinear(QuantizedLinear):
    """A linear layer with an FP8 or int8 weight, and float32 scales."""

    weight_scale: Weight

    def __init__(self, plain: Linear, scheme: EightBitScheme) -> None:
        super().__init__(plain, scheme)
        self.activations = scheme.activations
        self.matmul: Fp8Matmul = XlaFp8Matmul() if scheme.dtype == FP8 else XlaInt8Matmul()

    @property
    def scale(self) -> Array:
        return self.weight_scale.get_value()

    def _multiply(self, x: Float[Array, "tokens in"], dtype: DTypeLike) -> Float[Array, "tokens out"]:
        # Each device scales its own shard of x, so rounding it to 8 bits needs no collective.
        def multiply(x: Array, weight: Array, scale: Array) -> Array:
            return self.matmul(x, weight, scale, self.activations, dtype)

        return self._on_each_device(multiply, x, self.weight[...], self.weight_scale[...])


class EightBitEmbedding(EightBitLinear, Embedding):
    """A token table with a scale for each row."""
