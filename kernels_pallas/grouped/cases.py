"""Random grouped matmuls, and how far an implementation's answer is from the exact one."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from meshserve.kernels_pallas.fp8.cases import matmul_error, random_fp8_case
from meshserve.kernels_pallas.grouped.interface import GroupedMatmul
from meshserve.kernels_pallas.random_data import random_normal


class GroupedCase(NamedTuple):
    """The arguments of a grouped matmul."""

    x: Float[np.ndarray, "rows in"]
    weight: Float[np.ndarray, "groups out in"]
    scale: Float[np.ndarray, "groups row_blocks column_blocks"] | None
    group_sizes: Int[np.ndarray, " groups"]

    def with_fewer_rows(self, group_sizes: Sequence[int]) -> "GroupedCase":
        """The same shapes with smaller groups, which leave rows of zeros after them, as under expert parallelism."""
        x = self.x.copy()
        x[sum(group_sizes) :] = 0
        return self._replace(x=x, group_sizes=np.array(group_sizes, np.int32))


def random_grouped_case(
    group_sizes: Sequence[int], weight: tuple[int, int], scale: tuple[int, int] | None, dtype: DTypeLike
) -> GroupedCase:
    """A random case, given one group's shapes. With scales the weights are FP8. An empty group's weight is NaN."""
    sizes = np.array(group_sizes, np.int32)
    outputs, inputs = weight
    groups = len(sizes)
    rows = sum(group_sizes)
    if scale is None:
        rng = np.random.default_rng(0)
        x, weights = (random_normal(rng, (n, inputs), dtype) for n in (rows, groups * outputs))
        scales = None
    else:
        x, weights, stacked = random_fp8_case(rows, (groups * outputs, inputs), (groups * scale[0], scale[1]), dtype)
        scales = stacked.reshape(groups, *scale)
    weights = weights.reshape(groups, *weight)
    weights[sizes == 0] = np.nan
    return GroupedCase(x, weights, scales, sizes)


def largest_grouped_error(matmul: GroupedMatmul, case: GroupedCase) -> float:
    """Runs the matmul, and gives its `grouped_error`."""
    return grouped_error(case, _run(matmul, case))


def grouped_error(case: GroupedCase, got: ArrayLike) -> float:
    """The distance from a float32 matmul for each group, on the host. Rows after the last are not compared."""
    outputs = np.asarray(got)
    stops = np.cumsum(case.group_sizes)

    def error(group: int) -> float:
        run = slice(stops[group] - case.group_sizes[group], stops[group])
        scale = None if case.scale is None else case.scale[group]
        return matmul_error(outputs[run], case.x[run], case.weight[group], scale, len(case.weight))

    return max(map(error, np.flatnonzero(case.group_sizes).tolist()), default=0.0)


@jax.jit(static_argnums=0)
def _run(matmul: GroupedMatmul, case: tuple[jax.Array, ...]) -> jax.Array:
    x, weight, scale, group_sizes = case
    return matmul(x, weight, scale, group_sizes)
