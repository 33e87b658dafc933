"""The checks of the matmul kernels for 4-bit weights."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from meshserve.kernels_pallas.four_bit.cases import declared_weight, four_bit_error, pack_and_multiply, random_weight
from meshserve.kernels_pallas.four_bit.interface import FourBitMatmul, FourBitWeight
from meshserve.kernels_pallas.self_check.check import Check
from meshserve.kernels_pallas.self_check.matmul import (
    dense_row_counts,
    grouped_row_counts,
    outputs_that_fit,
    uneven_sizes,
)


class FourBitShape(NamedTuple):
    """One device's shard of a layer with a 4-bit weight. The sizes are those of one expert."""

    outputs: int
    inputs: int
    group_size: int
    scale_dtype: np.dtype
    has_zero_point: bool
    is_fp4: bool
    dtype: DTypeLike
    # Of the largest step.
    rows: int
    # None for a dense layer.
    experts: int | None = None
    # Whether other devices' experts may have most of the rows, or all.
    expert_parallel: bool = False

    @classmethod
    def of(
        cls, weight: FourBitWeight, dtype: DTypeLike, rows: int, experts: int | None, *, expert_parallel: bool
    ) -> "FourBitShape":
        outputs, inputs = weight.shape
        kind = weight.group_size, weight.scale.dtype, weight.zero_point is not None, weight.is_fp4
        return cls(outputs // (experts or 1), inputs, *kind, dtype, rows, experts, expert_parallel)

    @property
    def weight(self) -> FourBitWeight:
        sizes = (self.experts or 1) * self.outputs, self.inputs, self.group_size
        return declared_weight(*sizes, self.scale_dtype, has_zero_point=self.has_zero_point, is_fp4=self.is_fp4)


def checked_native_shape(shape: FourBitShape) -> FourBitShape:
    """The native kernel is compiled once for all sizes, so only the kind of weight counts."""
    inputs = 9 * shape.group_size
    return shape._replace(
        outputs=96, inputs=inputs, dtype=np.dtype(np.float32), rows=110, experts=5, expert_parallel=False
    )


def four_bit_checks(matmul: FourBitMatmul, shape: FourBitShape) -> Iterator[Check]:
    experts = shape.experts
    kept = shape._replace(outputs=outputs_that_fit(shape.outputs, (experts or 1) * shape.inputs))
    weight = random_weight(kept.weight)
    counts = grouped_row_counts(shape.rows, experts) if experts else dense_row_counts(shape.rows)
    x = np.random.default_rng(0).standard_normal((counts[-1], shape.inputs), np.float32).astype(shape.dtype)
    cases = [(rows, np.array(uneven_sizes(rows, experts), np.int32) if experts else None) for rows in counts]
    if experts and shape.expert_parallel:
        cases += [(counts[-1], np.array(uneven_sizes(rows, experts), np.int32)) for rows in (counts[-1] // 3, 0)]
    kernel = functools.partial(pack_and_multiply, matmul)
    for rows, group_sizes in cases:
        name = f"{rows} row(s) by {experts or 1} weight(s) of {kept.outputs} x {shape.inputs}"
        arguments = x[:rows], weight, group_sizes
        yield Check(name, kernel, arguments, functools.partial(four_bit_error, *arguments))
