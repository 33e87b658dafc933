"""The grouped matmul in plain XLA, against a NumPy loop over the groups."""

import jax.numpy as jnp
import pytest

from meshserve.kernels_pallas.grouped.cases import largest_grouped_error, random_grouped_case
from meshserve.kernels_pallas.grouped.reference import XlaGroupedMatmul, _multiply, multiply_in_loop

A_TILE_AT_A_TIME = XlaGroupedMatmul()


def as_on_a_gpu(x, weight, scale, group_sizes):
    sizes = {"outputs": weight.shape[1], "dtype": x.dtype, "iteration_bytes": 6000}
    return multiply_in_loop(_multiply, x, (weight, scale), group_sizes, **sizes)


@pytest.mark.parametrize(
    ("matmul", "sizes", "scale", "dtype"),
    [
        pytest.param(A_TILE_AT_A_TIME, (0, 600, 0), None, jnp.bfloat16, id="one group has every row"),
        pytest.param(A_TILE_AT_A_TIME, (0, 1), None, jnp.float16, id="one row"),
        pytest.param(A_TILE_AT_A_TIME, (5, 0, 9), (2, 3), jnp.float32, id="block scales"),
        pytest.param(as_on_a_gpu, (0, 3, 0, 0, 14, 1, 0), None, jnp.float32, id="empty groups"),
        pytest.param(as_on_a_gpu, (5, 0, 9), (16, 1), jnp.bfloat16, id="row scales"),
    ],
)
def test_matmuls_match_the_exact_result(matmul, sizes, scale, dtype):
    case = random_grouped_case(sizes, (16, 24), scale, dtype)
    assert largest_grouped_error(matmul, case) < max(float(jnp.finfo(dtype).eps), 1e-5)
