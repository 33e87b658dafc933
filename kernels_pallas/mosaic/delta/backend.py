"""The Mosaic GPU backend for the gated delta rule."""

from dataclasses import dataclass

from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from meshserve.kernels_pallas.delta.interface import DeltaTokens, StateRows
from meshserve.kernels_pallas.delta.reference import XlaDeltaRule
from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.delta.decode import STRIP_COLUMNS, decode

# A thread block has registers for no more.
KEY_DIMS = 64, 128


@dataclass(frozen=True, kw_only=True)
class MosaicDeltaRule(XlaDeltaRule):
    """A `DeltaRule` whose decode is a kernel. Prefill gives it the short rows, and keeps XLA's blocks for the long."""

    card: Card
    # Runs the kernel on the CPU.
    interpret: plgpu.InterpretGPUParams | None = None
    on_gpu: bool = True

    @property
    def name(self) -> str:
        return "Mosaic GPU"

    def unsupported(self, key_dim: int, value_dim: int) -> str | None:
        """Why the kernel cannot take states of this size, if it cannot."""
        if reason := self.card.too_old:
            return reason
        if key_dim not in KEY_DIMS or value_dim % STRIP_COLUMNS:
            sizes = f"key sizes {KEY_DIMS} and value sizes that are multiples of {STRIP_COLUMNS}"
            return f"the kernel takes {sizes}, not {key_dim} and {value_dim}"
        return None

    def decode(self, tokens: DeltaTokens, states: Array, rows: StateRows) -> tuple[Array, Array]:
        if self.unsupported(*states.shape[2:]):
            return super().decode(tokens, states, rows)
        return decode(tokens, states, rows, self.interpret)
