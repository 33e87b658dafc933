"""The interface of matmuls with 4-bit weights. Every format that loads is repacked into this one layout."""

from dataclasses import dataclass, field
from typing import Protocol

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped, UInt8

# What the codes 0 to 15 stand for in FP4 (E2M1).
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
# The zero point of integer codes that have none of their own.
SYMMETRIC_ZERO = 8
# The size of a group divides this. A checkpoint's larger groups are cut as they load.
LARGEST_GROUP = 128


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FourBitWeight:
    """A matrix of 4-bit codes, whose rows are cut into equal groups. Experts' matrices lie one below another.

    An entry is `(code - zero_point) * scale * row_scale`, or for FP4 `FP4_VALUES[code] * scale * row_scale`.
    """

    # Two to a byte, with the earlier input in the low half.
    codes: UInt8[Array, "out in/2"]
    # In float32, 16 bits or FP8, or as bytes that stand for 2 ** (byte - 127).
    scale: Shaped[Array, "out groups"]
    zero_point: UInt8[Array, "out groups"] | None = None
    row_scale: Float[Array, "out 1"] | None = None
    is_fp4: bool = field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], 2 * self.codes.shape[1]

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scale.shape[1]


class FourBitMatmul(Protocol):
    """Dense and grouped matmuls on one device, with a `FourBitWeight` that this object has packed.

    Packing may reorder an array's bits, and keeps its shape and type. It is done once, as the weight loads.
    """

    @property
    def name(self) -> str: ...

    def pack(self, array: Array, part: str, declared: FourBitWeight, experts: int) -> Array:
        """Packs the field named `part` of a weight, whose other fields may not have loaded. `declared` has shapes."""

    def unpack(self, weight: FourBitWeight, experts: int) -> FourBitWeight:
        """Undoes `pack` on every field."""

    def __call__(
        self,
        x: Float[Array, "rows in"],
        weight: FourBitWeight,
        dtype: DTypeLike,
        group_sizes: Int[Array, " experts"] | None = None,
    ) -> Float[Array, "rows out"]:
        """`x @ weight.T`. With `group_sizes`, each expert multiplies its own run of rows, as in a `GroupedMatmul`."""
