"""The Mosaic GPU backend for FP8 matmuls."""

from dataclasses import dataclass

from jax.typing import DTypeLike
from jaxtyping import Array, Float

from meshserve.kernels_pallas.fp8.interface import FP8, Activations
from meshserve.kernels_pallas.fp8.reference import XlaFp8Matmul, has_fp8_arithmetic
from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.fp8.blockwise import blockwise_matmul
from meshserve.kernels_pallas.mosaic.fp8.widening import widening_matmul
from meshserve.kernels_pallas.mosaic.matmul.plan import BLOCK, HALF_BLOCK, STEP_BYTES, unsupported_sizes


def unsupported_fp8(weight: tuple[int, ...], scale: tuple[int, ...]) -> str | None:
    """Why the kernels cannot tile an FP8 matrix and its scales, if they cannot."""
    (outputs, inputs) = weight
    (row_blocks, column_blocks) = scale
    if reason := unsupported_sizes(outputs, inputs, STEP_BYTES // FP8.itemsize):
        return reason
    block = outputs // row_blocks, inputs // column_blocks
    if column_blocks > 1 and block not in ((BLOCK, BLOCK), (HALF_BLOCK, BLOCK)):
        return f"the kernels take blocks of {BLOCK} x {BLOCK} or {HALF_BLOCK} x {BLOCK}, not {block[0]} x {block[1]}"
    return None


@dataclass(frozen=True)
class MosaicFp8Matmul:
    """An `Fp8Matmul` that gives each layer to the widening kernel, the blockwise kernel or XLA."""

    card: Card

    @property
    def name(self) -> str:
        return "Mosaic GPU"

    def left_to_xla(
        self, weight: tuple[int, ...], scale: tuple[int, ...], activations: Activations, dtype: DTypeLike
    ) -> str | None:
        """Why no kernel takes a layer with these shapes and activations of this type, if none does."""
        if reason := self.card.unsupported(dtype):
            return reason
        if scale[1] == 1 and activations.rounded and has_fp8_arithmetic(self.card.capability):
            return "XLA uses this card's FP8 arithmetic where a row has one scale"
        return unsupported_fp8(weight, scale)

    def __call__(
        self,
        x: Float[Array, "tokens in"],
        weight: Float[Array, "out in"],
        scale: Float[Array, "row_blocks column_blocks"],
        activations: Activations,
        dtype: DTypeLike,
    ) -> Float[Array, "tokens out"]:
        if self.left_to_xla(weight.shape, scale.shape, activations, x.dtype):
            return XlaFp8Matmul(has_fp8_arithmetic(self.card.capability))(x, weight, scale, activations, dtype)
        if scale.shape[1] > 1 and self.card.has_wgmma and activations.rounded:
            return blockwise_matmul(self.card, x, weight, scale, activations.cap, dtype)
        return widening_matmul(self.card, x, weight, scale, dtype)
