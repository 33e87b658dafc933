"""The Mosaic GPU backend for matmuls with 4-bit weights."""

from dataclasses import dataclass
from functools import partial

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.four_bit.interface import LARGEST_GROUP, FourBitWeight
from meshserve.kernels_pallas.four_bit.reference import XlaFourBitMatmul
from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.four_bit.dequantize import WORD_INPUTS
from meshserve.kernels_pallas.mosaic.four_bit.layout import CHUNK, reorder
from meshserve.kernels_pallas.mosaic.four_bit.matmul import four_bit_matmul
from meshserve.kernels_pallas.mosaic.matmul.plan import unsupported_sizes


@dataclass(frozen=True)
class MosaicFourBitMatmul:
    """A `FourBitMatmul` that gives each layer to the 4-bit kernel or XLA."""

    card: Card

    @property
    def name(self) -> str:
        return "Mosaic GPU"

    def left_to_xla(self, weight: FourBitWeight, experts: int, dtype: DTypeLike) -> str | None:
        """Why the kernel does not take a weight with activations of this type, if it does not."""
        return self.card.unsupported(dtype) or _unsupported_weight(weight, experts)

    def pack(self, array: Array, part: str, declared: FourBitWeight, experts: int) -> Array:
        return array if _unsupported_weight(declared, experts) else reorder(array, part, is_fp4=declared.is_fp4)

    def unpack(self, weight: FourBitWeight, experts: int) -> FourBitWeight:
        if _unsupported_weight(weight, experts):
            return weight
        undo = partial(reorder, is_fp4=weight.is_fp4, undo=True)
        return jax.tree.map_with_path(lambda path, array: undo(array, path[0].name), weight)

    def __call__(
        self,
        x: Float[Array, "rows in"],
        weight: FourBitWeight,
        dtype: DTypeLike,
        group_sizes: Int[Array, " experts"] | None = None,
    ) -> Float[Array, "rows out"]:
        experts = 1 if group_sizes is None else len(group_sizes)
        if self.left_to_xla(weight, experts, x.dtype):
            return XlaFourBitMatmul()(x, self.unpack(weight, experts), dtype, group_sizes)
        return four_bit_matmul(self.card, x, weight, dtype, group_sizes)


def _unsupported_weight(weight: FourBitWeight, experts: int) -> str | None:
    rows, inputs = weight.shape
    if weight.group_size % WORD_INPUTS or LARGEST_GROUP % weight.group_size:
        return f"the kernel takes groups of 16, 32, 64 or 128, not {weight.group_size}"
    return unsupported_sizes(rows // experts, inputs, CHUNK)
