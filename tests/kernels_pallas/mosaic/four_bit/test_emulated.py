"""The 4-bit kernel's PTX, run in the emulator."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.gpu_targets import TARGETS, needs_cuda_compiler

pytest.importorskip("jax", minversion="0.11")

from meshserve.kernels_pallas.four_bit.cases import declared_weight, four_bit_error, random_weight
from meshserve.kernels_pallas.four_bit.reference import dequantize
from meshserve.kernels_pallas.fp8.cases import FINITE_CODES
from meshserve.kernels_pallas.mosaic import MosaicFourBitMatmul
from tests.kernels_pallas.mosaic.four_bit.kinds import KINDS
from tests.ptx import emulate

pytestmark = needs_cuda_compiler

BF16 = jnp.bfloat16
F16 = jnp.float16
F32 = jnp.float32
older_jax = pytest.mark.older_jax
slow = pytest.mark.slow
four_bit = pytest.mark.emulates("four_bit")


def multiply(target, x, weight, dtype, sizes=None):
    # With one multiprocessor, a split is long enough to refill its pipeline.
    card = TARGETS[target].small_card(1)
    matmul = MosaicFourBitMatmul(card)
    experts = 1 if sizes is None else len(sizes)

    def run(x, weight, sizes):
        packed = jax.tree.map_with_path(lambda path, array: matmul.pack(array, path[0].name, weight, experts), weight)
        return matmul(x, packed, dtype, sizes)

    return emulate(card, run, x, weight, sizes, seed=0)


@four_bit
@pytest.mark.parametrize(
    ("target", "kind", "rows", "sizes", "shape", "dtype", "result_dtype"),
    [
        pytest.param("h100", "AWQ", 3, None, (192, 1408), BF16, F32, id="split unevenly, a head", marks=older_jax),
        pytest.param("a100", "AWQ", 1, None, (192, 1408), F16, F16, id="cp.async, split unevenly", marks=older_jax),
        pytest.param("h100", "GPTQ", 130, None, (128, 384), F16, F16, id="wgmma, widest tiles"),
        pytest.param("a100", "MXFP4", 21, (3, 0, 17, 1), (192, 576), BF16, BF16, id="experts, long steps"),
        pytest.param("h100", "NVFP4", 40, (5, 0, 26), (192, 320), BF16, BF16, id="experts that leave rows"),
        pytest.param("h100", "MXFP4", 2, (1, 0, 1), (192, 2880), BF16, BF16, id="TMA, long steps", marks=slow),
        pytest.param("a100", "GPTQ", 2, None, (128, 448), BF16, BF16, id="cp.async, short steps", marks=slow),
        pytest.param("a100", "AWQ in 32s", 130, None, (128, 128), F16, F16, id="one step", marks=slow),
        pytest.param("a100", "NVFP4", 140, (131, 9), (128, 256), F16, F16, id="mma, widest tiles", marks=slow),
        pytest.param("h100", "AWQ in 32s", 2, (0, 2), (128, 64), BF16, BF16, id="one short step", marks=slow),
        pytest.param("h100", "MXFP4", 60, None, (128, 128), F16, F16, id="one piece", marks=slow),
        pytest.param("l4", "GPTQ", 8, None, (256, 640), BF16, BF16, id="little shared memory", marks=slow),
        pytest.param("b200", "GPTQ in 32s", 40, None, (256, 640), F16, F16, id="TMA and mma", marks=slow),
    ],
)
def test_matmuls_match_the_exact_result(target, kind, rows, sizes, shape, dtype, result_dtype):
    outputs, inputs = shape
    sizes = sizes and np.array(sizes, np.int32)
    weight = random_weight(declared_weight(outputs * (1 if sizes is None else len(sizes)), inputs, **KINDS[kind]))
    x = np.random.default_rng(0).standard_normal((rows, inputs)).astype(dtype)
    got = multiply(target, x, weight, result_dtype, sizes)
    assert got.dtype == result_dtype
    # The scale, the weight and the result are each rounded.
    assert four_bit_error(x, weight, sizes, got) < 1.5 * jnp.finfo(dtype).eps


@four_bit
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("NVFP4", F16),
        ("AWQ in 32s", BF16),
        pytest.param("NVFP4", BF16, marks=slow),
        pytest.param("MXFP4", BF16, marks=slow),
        pytest.param("GPTQ in 32s", F16, marks=slow),
    ],
)
def test_a_weight_is_the_references_if_its_scale_needs_no_rounding(kind, dtype):
    weight = random_weight(declared_weight(128, 64, **KINDS[kind]))
    if kind == "NVFP4":
        weight = replace(weight, scale=np.resize(FINITE_CODES, weight.scale.shape), row_scale=None)
    elif kind == "MXFP4":
        weight = replace(weight, scale=np.resize(np.arange(2, 253, dtype=np.uint8), weight.scale.shape))
    columns = multiply("h100", np.eye(64, dtype=dtype), weight, F32)
    np.testing.assert_array_equal(columns, np.float32(dequantize(weight, dtype).T))
