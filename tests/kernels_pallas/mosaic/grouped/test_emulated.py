"""The grouped kernels' PTX, run in the emulator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.gpu_targets import TARGETS, needs_cuda_compiler

pytest.importorskip("jax", minversion="0.11")

from meshserve.kernels_pallas.grouped.cases import grouped_error, random_grouped_case
from meshserve.kernels_pallas.mosaic import MosaicGroupedMatmul
from tests.ptx import emulate, emulating

pytestmark = needs_cuda_compiler

BF16 = jnp.bfloat16
F16 = jnp.float16
older_jax = pytest.mark.older_jax
plain = pytest.mark.emulates("grouped")
widening = pytest.mark.emulates("fp8_widening")


@pytest.mark.parametrize(
    ("target", "sizes", "weight", "scale", "dtype"),
    [
        pytest.param("h100", (3, 0, 17, 1), (320, 384), None, BF16, id="wgmma, 2.5 tiles", marks=[plain, older_jax]),
        pytest.param("a100", (0, 1, 1), (128, 704), None, F16, id="mma, split unevenly", marks=plain),
        pytest.param("h100", (1, 0, 2), (256, 256), (2, 2), BF16, id="block scales", marks=widening),
        pytest.param("a100", (2, 9), (192, 256), (3, 2), BF16, id="half blocks", marks=[widening, older_jax]),
        pytest.param("a100", (5, 130), (192, 256), (192, 1), BF16, id="row scales, widest tiles", marks=widening),
        pytest.param("a100", (0, 9, 2), (128, 128), (1, 1), F16, id="a scale a group, one step", marks=widening),
        pytest.param("a100", (0, 0, 270), (128, 64), None, BF16, id="one group has every row", marks=plain),
    ],
)
def test_matmuls_match_the_exact_result(target, sizes, weight, scale, dtype):
    # With two multiprocessors, a split is long enough to refill its pipeline.
    card = TARGETS[target].small_card(2)
    case = random_grouped_case(sizes, weight, scale, dtype)
    assert grouped_error(case, emulate(card, MosaicGroupedMatmul(card), *case, seed=0)) < jnp.finfo(dtype).eps


@pytest.mark.parametrize(
    ("target", "sizes", "weight", "scale"),
    [("h100", (3, 0, 17, 1), (320, 384), None), ("a100", (5, 130), (192, 256), (192, 1))],
    ids=["16-bit", "FP8"],
)
def test_groups_may_have_fewer_rows_than_there_are(target, sizes, weight, scale):
    """As under expert parallelism. The emulator's outputs start as NaN, so it shows that no spare block stores."""
    card = TARGETS[target].small_card(2)
    whole = random_grouped_case(sizes, weight, scale, BF16)
    matmul = jax.jit(MosaicGroupedMatmul(card).__call__)
    for fewer in np.minimum(sizes, 2), [sizes[0], *[0] * (len(sizes) - 1)], [0] * len(sizes):
        case = whole.with_fewer_rows(fewer)
        with emulating(card, seed=0) as launched:
            outputs = np.float32(matmul(*case))
        assert launched
        assert grouped_error(case, outputs) < jnp.finfo(BF16).eps
        assert np.isnan(outputs[sum(fewer) :]).all()
