"""The checks of the FP8 and grouped matmul kernels, at a model's own layer shapes."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from meshserve.kernels_pallas.fp8.cases import fp8_error, random_fp8_case
from meshserve.kernels_pallas.fp8.interface import Activations, Fp8Matmul
from meshserve.kernels_pallas.grouped.cases import grouped_error, random_grouped_case
from meshserve.kernels_pallas.grouped.interface import GroupedMatmul
from meshserve.kernels_pallas.self_check.check import Check

# A larger layer is checked with fewer outputs, so that the check fits beside a JAX that has taken its memory.
_MOST_WEIGHTS = 2**27
_OUTPUT_TILE = 128
# These reach tiles of 16, 32 and 64 tokens. The last is a full step, whose tiles of 128 do not split the inputs.
_TOKENS = 1, 24, 50, 2048
_ROWS_PER_GROUP = 0.5, 16, 40, 512
_MOST_GROUPED_ROWS = 16384


class Fp8Shape(NamedTuple):
    """One device's shard of a quantized layer."""

    weight: tuple[int, ...]
    scale: tuple[int, ...]
    activations: Activations
    dtype: DTypeLike
    # Of the largest step.
    tokens: int = 2048


class GroupedShape(NamedTuple):
    """One device's shard of a layer's experts. Only FP8 weights have scales."""

    weight: tuple[int, int, int]
    scale: tuple[int, int, int] | None
    dtype: DTypeLike
    # Of the largest step: its tokens, once for each expert that they go to.
    rows: int = 16384
    # Whether other devices' experts may have most of the rows, or all.
    expert_parallel: bool = False


def fp8_checks(matmul: Fp8Matmul, shape: Fp8Shape) -> Iterator[Check]:
    def kernel(x: jax.Array, weight: jax.Array, scale: jax.Array) -> jax.Array:
        return matmul(x, weight, scale, shape.activations, shape.dtype)

    outputs, inputs = shape.weight
    kept = outputs_that_fit(outputs, inputs)
    scale = max(shape.scale[0] * kept // outputs, 1), shape.scale[1]
    counts = dense_row_counts(shape.tokens)
    largest = random_fp8_case(counts[-1], (kept, inputs), scale, shape.dtype)
    for tokens in counts:
        case = largest._replace(x=largest.x[:tokens])
        name = f"{tokens} token(s) by a {kept} x {inputs} weight"
        yield Check(name, kernel, tuple(case), functools.partial(fp8_error, case))


def grouped_checks(matmul: GroupedMatmul, shape: GroupedShape) -> Iterator[Check]:
    groups, outputs, inputs = shape.weight
    kept = outputs_that_fit(outputs, groups * inputs)
    scale = shape.scale and (max(shape.scale[1] * kept // outputs, 1), shape.scale[2])
    for rows in grouped_row_counts(shape.rows, groups):
        case = random_grouped_case(uneven_sizes(rows, groups), (kept, inputs), scale, shape.dtype)
        name = f"{rows} rows by {groups} weights of {kept} x {inputs}"
        yield Check(name, matmul, tuple(case), functools.partial(grouped_error, case))
    if not shape.expert_parallel:
        return
    for sizes in case.group_sizes // 3, np.zeros_like(case.group_sizes):
        fewer = case.with_fewer_rows(sizes.tolist())
        yield Check(f"{sizes.sum()} of {name}", matmul, tuple(fewer), functools.partial(grouped_error, fewer))


def dense_row_counts(most: int) -> list[int]:
    return sorted({min(tokens, most) for tokens in _TOKENS})


def grouped_row_counts(most: int, groups: int) -> list[int]:
    return sorted({min(max(int(each * groups), 2), most, _MOST_GROUPED_ROWS) for each in _ROWS_PER_GROUP})


def outputs_that_fit(outputs: int, weights_each: int) -> int:
    """It drops only whole tiles, so a last one of half the size is still checked."""
    tiles = max(_MOST_WEIGHTS // (weights_each * _OUTPUT_TILE), 1)
    return min(outputs, tiles * _OUTPUT_TILE + outputs % _OUTPUT_TILE)


def uneven_sizes(rows: int, groups: int) -> list[int]:
    """Group sizes where most start off a tile's edge, the first needs several tiles, and the second is empty."""
    rng = np.random.default_rng(0)
    fractions = rng.uniform(0.2, 1, groups)
    fractions[0] = 3
    fractions[1:2] = 0
    return rng.multinomial(rows, fractions / fractions.sum()).tolist()
