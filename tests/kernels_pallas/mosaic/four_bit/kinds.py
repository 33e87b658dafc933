"""Kinds of 4-bit weight, as `declared_weight` takes them."""

import jax.numpy as jnp

from meshserve.kernels_pallas.fp8.interface import FP8

KINDS = {
    "AWQ": {"group_size": 128, "has_zero_point": True},
    "AWQ in 32s": {"group_size": 32, "scale_dtype": jnp.bfloat16, "has_zero_point": True},
    "GPTQ": {"group_size": 64, "scale_dtype": jnp.float32},
    "GPTQ in 32s": {"group_size": 32},
    "MXFP4": {"group_size": 32, "scale_dtype": jnp.uint8, "is_fp4": True},
    "NVFP4": {"group_size": 16, "scale_dtype": FP8, "is_fp4": True},
}
