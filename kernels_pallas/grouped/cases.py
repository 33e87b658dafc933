"""Random grouped products, for comparing an implementation with the exact result."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from meshserve.kernels_pallas.fp8.cases import largest_product_error, random_fp8_case, restored
from meshserve.kernels_pallas.grouped.product import GroupedProduct


class GroupedCase(NamedTuple):
    x: Float[np.ndarray, "rows in"]
    weight: Float[np.ndarray, "groups out in"]
    scale: Float[np.ndarray, "groups row_blocks column_blocks"] | None
    group_sizes: Int[np.ndarray, " groups"]


def random_grouped_case(
    group_sizes: Sequence[int], weight: tuple[int, int], scale: tuple[int, int] | None, dtype: DTypeLike
) -> GroupedCase:
    """The shapes are those of one group. With scales the weights are FP8. An empty group's weight is NaN."""
    sizes, (outputs, inputs) = np.array(group_sizes, np.int32), weight
    groups, rows = len(sizes), sum(group_sizes)
    if scale is None:
        rng = np.random.default_rng(0)
        x, weights = (rng.standard_normal((n, inputs), np.float32).astype(dtype) for n in (rows, groups * outputs))
        scales = None
    else:
        x, weights, stacked = random_fp8_case(rows, (groups * outputs, inputs), (groups * scale[0], scale[1]), dtype)
        scales = stacked.reshape(groups, *scale)
    weights = weights.reshape(groups, *weight)
    weights[sizes == 0] = np.nan
    return GroupedCase(x, weights, scales, sizes)


def largest_grouped_error(product: GroupedProduct, case: GroupedCase) -> float:
    """Against a float32 product for each group, on the host."""
    got, stops = np.asarray(_run(product, case)), np.cumsum(case.group_sizes)

    def error(group: int) -> float:
        run = slice(stops[group] - case.group_sizes[group], stops[group])
        weight = case.weight[group] if case.scale is None else restored(case.weight[group], case.scale[group])
        return largest_product_error(got[run], case.x[run], weight)

    return max(map(error, np.flatnonzero(case.group_sizes).tolist()))


@jax.jit(static_argnums=0)
def _run(product: GroupedProduct, case: tuple[jax.Array, ...]) -> jax.Array:
    x, weight, scale, group_sizes = case
    return product(x, weight, scale, group_sizes)
