"""The grouped matmul in plain XLA. XLA's own `ragged_dot` would multiply every row by every weight."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.helpers import cdiv
from meshserve.kernels_pallas.fp8.interface import Activations
from meshserve.kernels_pallas.fp8.reference import XlaFp8Matmul
from meshserve.kernels_pallas.runs import ITERATION_BYTES, locate

_SMALLEST_TILE = 4
_LARGEST_TILE = 256

# From some rows and one group's weights to their product.
Multiply = Callable[[Array, Any], Array]


@dataclass(frozen=True)
class XlaGroupedMatmul:
    """A `GroupedMatmul` as a loop over tiles of rows: the reference for the kernels, and their fallback."""

    name = "XLA"

    def __call__(
        self,
        x: Float[Array, "rows in"],
        weight: Float[Array, "groups out in"],
        scale: Float[Array, "groups row_blocks column_blocks"] | None,
        group_sizes: Int[Array, " groups"],
    ) -> Float[Array, "rows out"]:
        return multiply_by_groups(_multiply, x, (weight, scale), group_sizes, weight.shape[1], x.dtype)


def multiply_by_groups(
    multiply: Multiply, x: Array, weights: Any, group_sizes: Array, outputs: int, dtype: DTypeLike
) -> Array:
    """Gives `multiply` each group's rows with its part of `weights`, a tree of arrays whose first axis is the group."""
    on_cpu = functools.partial(multiply_in_loop, multiply, outputs=outputs, dtype=dtype)
    on_gpu = functools.partial(on_cpu, iteration_bytes=ITERATION_BYTES)
    return lax.platform_dependent(x, weights, group_sizes, cpu=on_cpu, default=on_gpu)


def multiply_in_loop(
    multiply: Multiply,
    x: Array,
    weights: Any,
    group_sizes: Array,
    *,
    outputs: int,
    dtype: DTypeLike,
    iteration_bytes: int = 0,
) -> Array:
    """Cuts each group's rows into tiles. An iteration takes as many as `iteration_bytes` holds, and at least one."""
    groups = len(group_sizes)
    inputs = x.shape[1]
    # A little above the mean group size, so that most groups take one tile and their weight is read once.
    tile = min(max(5 * len(x) // (4 * groups), _SMALLEST_TILE), _LARGEST_TILE, len(x))
    tile_counts = cdiv(group_sizes, tile)
    first_rows = jnp.cumsum(group_sizes) - group_sizes
    # A quantized weight, which has several arrays, is copied and then widened.
    weight_bytes = outputs * inputs * (x.dtype.itemsize + (len(jax.tree.leaves(weights)) > 1))
    tile_bytes = weight_bytes + tile * (inputs + outputs) * 4
    at_once = max(min(iteration_bytes // tile_bytes, groups, len(x)), 1)

    def multiply_tile(tile_number: Array) -> tuple[Array, Array]:
        (group,), (number,) = locate(tile_number[None], tile_counts)
        offsets = number * tile + jnp.arange(tile)
        rows = jnp.where(offsets < group_sizes[group], first_rows[group] + offsets, len(x))
        own = jax.tree.map(lambda array: array[group], weights)
        return rows, multiply(x.at[rows].get(mode="clip"), own).astype(dtype)

    def iterate(iteration: Array, y: Array) -> Array:
        if at_once == 1:
            rows, results = multiply_tile(iteration)
        else:
            rows, results = jax.vmap(multiply_tile)(iteration * at_once + jnp.arange(at_once))
        return y.at[rows].set(results, mode="drop")

    return lax.fori_loop(0, cdiv(tile_counts.sum(), at_once), iterate, jnp.zeros((len(x), outputs), dtype))


@dataclass(frozen=True)
class DifferentiableGroupedMatmul:
    """`XlaGroupedMatmul` with a derivative in x alone, for tuning.

    JAX cannot differentiate a loop whose length is data, but the derivative is itself a grouped matmul.
    """

    name = "XLA"

    def __call__(self, x: Array, weight: Array, scale: Array | None, group_sizes: Array) -> Array:
        return _differentiable(x, weight, scale, group_sizes)


@jax.custom_vjp
def _differentiable(x: Array, weight: Array, scale: Array | None, group_sizes: Array) -> Array:
    return XlaGroupedMatmul()(x, weight, scale, group_sizes)


def _backward(frozen: tuple[Array, Array | None, Array], cotangent: Array) -> tuple[Array | None, ...]:
    weight, scale, group_sizes = frozen
    return XlaGroupedMatmul()(cotangent, weight.mT, None if scale is None else scale.mT, group_sizes), None, None, None


_differentiable.defvjp(lambda x, *frozen: (_differentiable(x, *frozen), frozen), _backward)


def _multiply(x: Array, weights: tuple[Array, Array | None]) -> Array:
    weight, scale = weights
    if scale is not None:
        return XlaFp8Matmul()(x, weight, scale, Activations(rounded=False), x.dtype)
    # By default a GPU rounds float32 operands to 10 bits.
    return jnp.einsum("ti,oi->to", x, weight, precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else None)
