"""Chooses how a device multiplies by FP8 weights."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from meshserve.kernels_pallas.fp8.product import Activations, Fp8Product
from meshserve.kernels_pallas.fp8.reference import XlaFp8Product, has_fp8_arithmetic


class LayerShape(NamedTuple):
    """One device's share of a quantized layer."""

    weight: tuple[int, ...]
    scale: tuple[int, ...]
    activations: Activations


def choose_fp8_product(requested: str, device: jax.Device, layers: Iterable[LayerShape], dtype: np.dtype) -> Fp8Product:
    """`requested` is auto, pallas or xla."""
    if device.platform == "cpu":
        return XlaFp8Product()
    major, minor = map(int, device.compute_capability.split("."))
    return XlaFp8Product(has_fp8_arithmetic((major, minor)))
