"""The FP8 kernels' PTX, run in the emulator."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from tests.gpu_targets import TARGETS, needs_cuda_compiler

pytest.importorskip("jax", minversion="0.11")

from meshserve.kernels_pallas.fp8.cases import FINITE_CODES, fp8_error, random_fp8_case
from meshserve.kernels_pallas.fp8.interface import Activations, quantize
from meshserve.kernels_pallas.fp8.reference import XlaFp8Matmul
from meshserve.kernels_pallas.mosaic import MosaicFp8Matmul
from tests.ptx import emulate

pytestmark = needs_cuda_compiler

BF16 = jnp.bfloat16
F16 = jnp.float16
F32 = jnp.float32
older_jax = pytest.mark.older_jax
widening = pytest.mark.emulates("fp8_widening")
blockwise = pytest.mark.emulates("fp8_blockwise")


def multiply(target, arrays, activations, dtype):
    # With two multiprocessors, a split is long enough to refill its pipeline.
    card = TARGETS[target].small_card(2)
    return emulate(card, partial(MosaicFp8Matmul(card), activations=activations, dtype=dtype), *arrays, seed=0)


@pytest.mark.parametrize(
    ("target", "tokens", "weight", "scale", "rounded", "dtype", "result_dtype"),
    [
        pytest.param("a100", 3, (256, 1408), (256, 1), True, BF16, BF16, id="rows, split unevenly", marks=widening),
        pytest.param("a100", 70, (256, 384), (2, 3), True, F16, F32, id="blocks, two tiles of tokens", marks=widening),
        pytest.param("h100", 20, (128, 1408), (1, 1), False, F16, F16, id="one scale", marks=[widening, older_jax]),
        pytest.param(
            "h100", 1, (256, 1408), (2, 11), True, BF16, F32, id="wgmma, split-K", marks=[blockwise, older_jax]
        ),
        pytest.param("h100", 200, (128, 384), (1, 3), True, F16, F16, id="wgmma, widest tiles", marks=blockwise),
        pytest.param("h100", 3, (320, 256), (5, 2), True, BF16, BF16, id="half a tile", marks=[blockwise, older_jax]),
    ],
)
def test_matmuls_match_the_exact_result(target, tokens, weight, scale, rounded, dtype, result_dtype):
    case = random_fp8_case(tokens, weight, scale, dtype)
    error = fp8_error(case, multiply(target, case, Activations(rounded), result_dtype))
    assert error < max(float(jnp.finfo(result_dtype).eps), 1e-5)


@widening
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_code_widens_exactly_from_every_byte_of_a_word(dtype):
    assert len(FINITE_CODES) == 254
    weight = np.resize(FINITE_CODES, (256, 128))
    weight[:254, :4] = np.stack([np.roll(FINITE_CODES, 37 * byte) for byte in range(4)], axis=1)
    arrays = np.eye(4, 128, dtype=dtype), weight, np.ones((256, 1), np.float32)
    columns = multiply("a100", arrays, Activations(rounded=False), F32)
    np.testing.assert_array_equal(columns, np.float32(weight[:, :4].T))


@pytest.mark.parametrize(
    "activations",
    [
        pytest.param(Activations(cap=2.0), id="capped", marks=blockwise),
        pytest.param(Activations(rounded=False), id="unrounded", marks=widening),
    ],
)
def test_hopper_rounds_each_128_inputs_only_where_it_may(activations):
    _, weight, scale = random_fp8_case(1, (128, 256), (1, 2), BF16)
    x = jnp.asarray(np.random.default_rng(0).standard_normal((10, 256)), BF16)
    seen = x.astype(F32)
    if activations.rounded:
        codes, token_scales = quantize(x.reshape(10, 2, 128), activations.cap)
        seen = (codes.astype(F32) * token_scales).reshape(x.shape)

    expected = XlaFp8Matmul()(seen, weight, scale, activations, F32)
    np.testing.assert_allclose(multiply("h100", (x, weight, scale), activations, F32), expected, atol=1e-4)
