"""The grouped kernels' numbers, in Pallas's interpreter."""

from dataclasses import replace

import jax.numpy as jnp
import pytest

pytest.importorskip("jax", minversion="0.11")

from jax.experimental.pallas import mosaic_gpu as plgpu

from meshserve.kernels_pallas.grouped.cases import largest_grouped_error, random_grouped_case
from meshserve.kernels_pallas.mosaic import MosaicGroupedProduct
from tests.gpu_targets import TARGETS

# A wrong barrier count blocks inside XLA, where the default method's signal is never handled.
pytestmark = pytest.mark.timeout(120, method="thread")

BF16, F16 = jnp.bfloat16, jnp.float16
slow = pytest.mark.whole_steps


@pytest.mark.usefixtures("no_races")
@pytest.mark.parametrize(
    ("target", "sizes", "weight", "scale", "dtype"),
    [
        pytest.param("h100", (3, 0, 17, 1), (256, 64), None, BF16, id="wgmma, a group of two tiles"),
        pytest.param("a100", (0, 1, 1), (128, 704), None, F16, id="mma, split unevenly"),
        pytest.param("h100", (1, 0, 2), (256, 256), (2, 2), BF16, id="blocks"),
        pytest.param("l4", (0, 9, 2), (128, 128), (128, 1), F16, id="rows"),
        pytest.param("h100", (0, 0, 270), (128, 384), None, F16, id="one group has every row", marks=slow),
        pytest.param("a6000", (70, 9, 0, 41), (256, 192), None, BF16, id="mma, wide tiles", marks=slow),
        pytest.param("a100", (5, 130), (128, 256), (1, 1), BF16, id="one scale a group", marks=slow),
        pytest.param("h100", (5,), (128, 128), None, BF16, id="a single group", marks=slow),
    ],
)
def test_products_match_the_exact_result(target, sizes, weight, scale, dtype):
    # With two multiprocessors, a split is long enough to go round its ring.
    card = replace(TARGETS[target].card, multiprocessors=2)
    product = MosaicGroupedProduct(card, plgpu.InterpretGPUParams(detect_races=True))
    case = random_grouped_case(sizes, weight, scale, dtype)
    assert not product.left_to_xla(case.weight.shape, scale and case.scale.shape, dtype)
    assert largest_grouped_error(product, case) < jnp.finfo(dtype).eps
