"""The FP8 kernels' numbers, in Pallas's interpreter."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("jax", minversion="0.11")

from jax.experimental.pallas import mosaic_gpu as plgpu

from meshserve.kernels_pallas.fp8.cases import FINITE_CODES, largest_fp8_error, random_fp8_case
from meshserve.kernels_pallas.fp8.product import FP8, Activations, quantize
from meshserve.kernels_pallas.fp8.reference import XlaFp8Product
from meshserve.kernels_pallas.mosaic import MosaicFp8Product
from meshserve.kernels_pallas.mosaic.fp8.bits import widen
from tests.gpu_targets import TARGETS

# A wrong barrier count blocks inside XLA, where the default method's signal is never handled.
pytestmark = pytest.mark.timeout(120, method="thread")

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


def interpreted(target):
    """With two multiprocessors, a split is long enough to go round its ring."""
    card = replace(TARGETS[target].card, multiprocessors=2)
    return MosaicFp8Product(card, plgpu.InterpretGPUParams(detect_races=True))


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_code_widens_exactly_from_every_byte_of_a_word(dtype):
    assert len(FINITE_CODES) == 254
    codes = np.stack([np.roll(FINITE_CODES, 37 * byte) for byte in range(4)], axis=1)
    even, odd = widen(jnp.asarray(codes), dtype, interpret=True)

    np.testing.assert_array_equal(np.float32(even), np.float32(codes[:, 0::2]))
    np.testing.assert_array_equal(np.float32(odd), np.float32(codes[:, 1::2]))


def byte_holders(dtype, rows=128, row_bytes=128):
    """For each byte of a left operand of mma: its warp, its lane, and its place among that thread's bytes."""
    layout, size = plgpu.Layout.MMA_LHS(dtype).to_mgpu(), jnp.dtype(dtype).itemsize
    shape = rows, row_bytes // size
    tiled = layout.tiling.tile_shape(shape)
    axes = [*layout.partitioned_warp_dims, *layout.partitioned_lane_dims]
    axes += [axis for axis in range(-len(tiled), 0) if axis not in axes]
    indices = np.array([layout.tiling.tile_indices(index) for index in np.ndindex(shape)])
    elements = np.ravel_multi_index(indices.T[axes], [tiled[axis] for axis in axes])
    return (elements[:, None] * size + np.arange(size)).ravel()


@pytest.mark.parametrize("dtype", [FP8, BF16])
def test_a_thread_holds_the_same_bytes_whatever_their_type(dtype):
    """On a card the widening relabels registers, where the interpreter views an array as another type."""
    np.testing.assert_array_equal(byte_holders(dtype), byte_holders(jnp.uint32))


@pytest.mark.usefixtures("no_races")
@pytest.mark.parametrize(
    ("target", "tokens", "weight", "scale", "rounded", "dtype", "result_dtype"),
    [
        pytest.param("a100", 3, (256, 1408), (256, 1), True, BF16, BF16, id="rows, split unevenly"),
        pytest.param("a100", 70, (256, 384), (2, 3), True, F16, F32, id="blocks, two tiles of tokens"),
        pytest.param("h100", 20, (128, 128), (1, 1), False, F16, F16, id="one scale, one step"),
        pytest.param("h100", 1, (256, 1408), (2, 11), True, BF16, F32, id="wgmma, split unevenly"),
    ],
)
def test_products_match_the_exact_result(target, tokens, weight, scale, rounded, dtype, result_dtype):
    case = random_fp8_case(tokens, weight, scale, dtype)
    error = largest_fp8_error(interpreted(target), case, Activations(rounded), result_dtype)
    assert error < max(float(jnp.finfo(result_dtype).eps), 1e-5)


@pytest.mark.usefixtures("no_races")
@pytest.mark.parametrize("activations", [Activations(cap=2.0), Activations(rounded=False)], ids=["capped", "unrounded"])
def test_hopper_rounds_each_128_inputs_only_where_it_may(activations):
    _, weight, scale = random_fp8_case(1, (128, 256), (1, 2), BF16)
    x = jnp.asarray(np.random.default_rng(0).standard_normal((130, 256)), BF16)
    seen = x.astype(F32)
    if activations.rounded:
        codes, token_scales = quantize(x.reshape(130, 2, 128), activations.cap)
        seen = (codes.astype(F32) * token_scales).reshape(x.shape)

    expected = XlaFp8Product()(seen, weight, scale, activations, F32)
    np.testing.assert_allclose(interpreted("h100")(x, weight, scale, activations, F32), expected, atol=1e-4)
