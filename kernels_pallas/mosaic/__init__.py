"""Paged attention in Pallas's Mosaic GPU backend. Needs JAX 0.11 or later."""

from meshserve.kernels_pallas.mosaic.attention import MosaicAttention
from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.tiling import Tiling

__all__ = ["Card", "MosaicAttention", "Tiling"]
