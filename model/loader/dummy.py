"""Random weights, made on the devices, for measuring speed without a checkpoint."""

import functools
import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from meshserve.kernels_pallas.four_bit.interface import SYMMETRIC_ZERO
from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.model.quantization.method import ZERO_POINT

Model = TypeVar("Model", bound=nnx.Module)
_SCALE_EXPONENT = -9
_LARGEST_CODE = 8


def random_weights(model: Model, seed: int) -> Model:
    declared, structure = jax.tree.flatten_with_path(model)
    arrays = []
    for number, (path, leaf) in enumerate(declared):
        name = jax.tree_util.keystr(path)
        if leaf.ndim == 1 or "weight_scale" in name:
            arrays.append(jnp.full(leaf.shape, _constant(name, leaf), leaf.dtype, device=leaf.sharding))
        elif ZERO_POINT in name:
            arrays.append(jnp.full(leaf.shape, SYMMETRIC_ZERO, leaf.dtype, device=leaf.sharding))
        else:
            arrays.append(_random_matrix(np.uint32((seed + number) % 2**32), leaf.shape, leaf.dtype, leaf.sharding))
    return jax.tree.unflatten(structure, arrays)


def _constant(name: str, leaf: jax.ShapeDtypeStruct) -> float:
    """1 for a norm or a bias. Scales are small, so that random codes do not overflow the activations."""
    if "weight_scale" not in name or leaf.dtype == FP8:
        return 1
    return _SCALE_EXPONENT + 127 if leaf.dtype == np.uint8 else 2.0**_SCALE_EXPONENT


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _random_matrix(seed: jax.Array, shape: tuple[int, ...], dtype: np.dtype, sharding: jax.NamedSharding) -> jax.Array:
    key = jax.random.key(seed)
    if dtype.itemsize > 1:
        bound = math.prod(shape[1:]) ** -0.5
        values = jax.random.uniform(key, shape, dtype, -bound, bound)
    elif dtype == np.uint8:
        values = jax.random.bits(key, shape, dtype)
    else:
        values = jax.random.uniform(key, shape, jnp.bfloat16, -_LARGEST_CODE, _LARGEST_CODE).astype(dtype)
    return jax.lax.with_sharding_constraint(values, sharding)
