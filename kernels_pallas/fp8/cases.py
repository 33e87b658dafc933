"""Random FP8 products, for comparing an implementation with the exact result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from meshserve.kernels_pallas.fp8.product import FP8, LARGEST, Activations, Fp8Product

_ALL_CODES = np.arange(256, dtype=np.uint8).view(FP8)
FINITE_CODES = _ALL_CODES[np.isfinite(_ALL_CODES)]


class Fp8Case(NamedTuple):
    x: Float[np.ndarray, "tokens in"]
    weight: Float[np.ndarray, "out in"]
    scale: Float[np.ndarray, "row_blocks column_blocks"]


def random_fp8_case(tokens: int, weight: tuple[int, ...], scale: tuple[int, ...], dtype: DTypeLike) -> Fp8Case:
    """`quantize` loses nothing of these activations, so a product has one right answer whether it rounds or not."""
    rng = np.random.default_rng(0)
    x = rng.choice(FINITE_CODES, (tokens, scale[1], weight[1] // scale[1])).astype(np.float32)
    x[..., 0] = LARGEST
    x *= 2.0 ** rng.integers(-9, -5, (tokens, scale[1], 1))

    codes = rng.choice(FINITE_CODES, weight)
    # Subnormals get rows of their own: beside larger numbers, their loss would not show.
    codes[::7] = rng.choice(FINITE_CODES[np.abs(FINITE_CODES) < jnp.finfo(FP8).tiny], codes[::7].shape)
    return Fp8Case(x.reshape(tokens, -1).astype(dtype), codes, rng.uniform(2e-3, 2e-2, scale).astype(np.float32))


def largest_fp8_error(product: Fp8Product, case: Fp8Case, activations: Activations, dtype: DTypeLike) -> float:
    got = np.asarray(_run(product, case, activations, dtype))
    return largest_product_error(got, case.x, restored(case.weight, case.scale))


def restored(weight: np.ndarray, scale: np.ndarray) -> Float[np.ndarray, "out in"]:
    return weight.astype(np.float32) * np.kron(scale, np.ones(np.floor_divide(weight.shape, scale.shape), np.float32))


def largest_product_error(got: np.ndarray, x: np.ndarray, weight: np.ndarray) -> float:
    """From `x @ weight.T`, relative to each output and to the terms that it sums. NaN counts as infinitely far."""
    got, x, weight = (array.astype(np.float32) for array in (got, x, weight))
    expected, spread = x @ weight.T, np.sqrt(np.square(x) @ np.square(weight).T)
    return float(np.nan_to_num(np.abs(got - expected) / (np.abs(expected) + spread), nan=np.inf).max())


@jax.jit(static_argnums=(0, 2, 3))
def _run(product: Fp8Product, case: tuple[jax.Array, ...], activations: Activations, dtype: DTypeLike) -> jax.Array:
    x, weight, scale = case
    return product(x, weight, scale, activations, dtype)
