"""The native 4-bit matmuls, and XLA's, against the host's."""

import jax
import ml_dtypes
import numpy as np
import pytest

from meshserve.kernels_pallas import registry
from meshserve.kernels_pallas.four_bit.cases import random_weight
from meshserve.kernels_pallas.four_bit.reference import XlaFourBitMatmul
from meshserve.kernels_pallas.self_check.four_bit import FourBitShape, four_bit_checks

NATIVE = registry.native_four_bit_matmul(jax.devices()[0])
# A group's size, the scales' type, whether it has zero points, and whether it is FP4.
KINDS = [
    (128, np.float16, True, False),
    (8, ml_dtypes.bfloat16, False, False),
    (32, np.float32, False, False),
    (32, np.uint8, False, True),
    (16, ml_dtypes.float8_e4m3fn, False, True),
]


def shape_of(kind, experts):
    return FourBitShape(64, 5 * kind[0], *kind, np.float32, 60, experts, expert_parallel=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("matmul", "experts"), [(NATIVE, None), (NATIVE, 5), (XlaFourBitMatmul(), None)])
def test_every_kind_of_weight(matmul, kind, experts):
    assert max(check.measure() for check in four_bit_checks(matmul, shape_of(kind, experts))) < 1e-5


def test_unpacking_undoes_packing():
    weight = random_weight(shape_of(KINDS[0], 3).weight)
    packed = jax.tree.map_with_path(lambda path, array: NATIVE.pack(array, path[0].name, weight, 3), weight)
    assert not np.array_equal(packed.codes, weight.codes)
    jax.tree.map(np.testing.assert_array_equal, NATIVE.unpack(packed, 3), weight)
