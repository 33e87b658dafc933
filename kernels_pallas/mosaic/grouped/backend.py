"""The Mosaic GPU backend for grouped matmuls."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.grouped.reference import XlaGroupedMatmul
from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.fp8.backend import unsupported_fp8
from meshserve.kernels_pallas.mosaic.fp8.widening import widening_matmul
from meshserve.kernels_pallas.mosaic.grouped.plain import plain_matmul
from meshserve.kernels_pallas.mosaic.matmul.plan import STEP_BYTES, unsupported_sizes


@dataclass(frozen=True)
class MosaicGroupedMatmul:
    """A `GroupedMatmul` that gives each layer to the 16-bit kernel, the FP8 widening kernel or XLA."""

    card: Card

    @property
    def name(self) -> str:
        return "Mosaic GPU"

    def left_to_xla(self, weight: tuple[int, ...], scale: tuple[int, ...] | None, dtype: DTypeLike) -> str | None:
        """Why no kernel takes a layer with these shapes and activations of this type, if none does."""
        if reason := self.card.unsupported(dtype):
            return reason
        if scale is not None:
            return unsupported_fp8(weight[1:], scale[1:])
        (_, outputs, inputs) = weight
        return unsupported_sizes(outputs, inputs, STEP_BYTES // jnp.dtype(dtype).itemsize)

    def __call__(
        self,
        x: Float[Array, "rows in"],
        weight: Float[Array, "groups out in"],
        scale: Float[Array, "groups row_blocks column_blocks"] | None,
        group_sizes: Int[Array, " groups"],
    ) -> Float[Array, "rows out"]:
        mixes_types = scale is None and weight.dtype != x.dtype
        if mixes_types or self.left_to_xla(weight.shape, None if scale is None else scale.shape, x.dtype):
            return XlaGroupedMatmul()(x, weight, scale, group_sizes)
        stacked = weight.reshape(-1, weight.shape[2])
        if scale is None:
            return plain_matmul(self.card, x, stacked, group_sizes)
        stacked_scale = scale.reshape(-1, scale.shape[2])
        return widening_matmul(self.card, x, stacked, stacked_scale, x.dtype, group_sizes)
