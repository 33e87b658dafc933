"""The GPU kernels, in Pallas's Mosaic GPU backend: attention, the delta rule and four matmuls. Needs JAX 0.11."""

from meshserve.kernels_pallas.mosaic.attention.backend import MosaicAttention
from meshserve.kernels_pallas.mosaic.card import Card, card_and_interpreter
from meshserve.kernels_pallas.mosaic.delta.backend import MosaicDeltaRule
from meshserve.kernels_pallas.mosaic.four_bit.backend import MosaicFourBitMatmul
from meshserve.kernels_pallas.mosaic.fp8.backend import MosaicFp8Matmul
from meshserve.kernels_pallas.mosaic.grouped.backend import MosaicGroupedMatmul
from meshserve.kernels_pallas.mosaic.skinny_matmul import MosaicSkinnyMatmul
from meshserve.kernels_pallas.mosaic.tiling import Tiling, Workload

__all__ = [
    "Card",
    "MosaicAttention",
    "MosaicDeltaRule",
    "MosaicFourBitMatmul",
    "MosaicFp8Matmul",
    "MosaicGroupedMatmul",
    "MosaicSkinnyMatmul",
    "Tiling",
    "Workload",
    "card_and_interpreter",
]
