"""Which FP8 product a device and a layer get."""

import contextlib
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshserve.kernels_pallas.fp8 import choice
from meshserve.kernels_pallas.fp8.cases import random_fp8_case
from meshserve.kernels_pallas.fp8.choice import LayerShape, choose_fp8_product, fp8_product_for
from meshserve.kernels_pallas.fp8.cpu import CpuFp8Product
from meshserve.kernels_pallas.fp8.product import Activations
from meshserve.kernels_pallas.fp8.reference import XlaFp8Product
from tests.gpu_targets import HAS_MOSAIC, TARGETS, gpu, needs_mosaic

BF16 = jnp.dtype("bfloat16")
ROWS = LayerShape((1280, 8192), (1280, 1), Activations())
BLOCKS = LayerShape((1280, 8192), (10, 64), Activations())
UNALIGNED = LayerShape((1280, 8000), (1280, 1), Activations())


@pytest.fixture
def kernels_compute(monkeypatch):
    """Runs the start-up check on the CPU, with the XLA product of altered weights in the kernels' place."""

    def install(alter):
        def multiply(self, x, weight, scale, activations, dtype):
            return XlaFp8Product()(x.astype(jnp.float32), alter(weight), scale, activations, dtype)

        monkeypatch.setattr("meshserve.kernels_pallas.mosaic.MosaicFp8Product.__call__", multiply)

    monkeypatch.setattr(jax, "default_device", contextlib.nullcontext)
    monkeypatch.setattr(choice, "_TRIAL_TOKENS", (1,))
    # Under jit, one test's stand-in would be remembered in the next.
    monkeypatch.setattr("meshserve.kernels_pallas.fp8.cases._run", lambda product, case, *rest: product(*case, *rest))
    return install


def test_a_cpu_has_its_own_product():
    cpu = jax.devices("cpu")[0]
    assert choose_fp8_product("auto", cpu, [ROWS], BF16) == CpuFp8Product()
    with pytest.raises(ValueError, match="fp8_backend is pallas, but the device is a CPU"):
        choose_fp8_product("pallas", cpu, [ROWS], BF16)


@pytest.mark.parametrize(
    ("requested", "capability", "layer", "dtype", "reason"),
    [
        ("xla", "9.0", BLOCKS, BF16, "fp8_backend asks for it"),
        ("auto", "9.0", ROWS, BF16, "FP8 arithmetic"),
        ("auto", "7.5", ROWS, BF16, "not 7.5"),
        ("auto", "8.0", ROWS, jnp.float32, "not float32"),
        ("auto", "8.0", UNALIGNED, BF16, "not 1280 x 8000"),
        ("auto", "9.0", BLOCKS._replace(scale=(20, 128)), BF16, "not 64 x 64"),
    ],
)
def test_xla_serves_with_one_line_that_says_why(requested, capability, layer, dtype, reason, caplog):
    with caplog.at_level(logging.INFO, "meshserve"):
        product = choose_fp8_product(requested, gpu(capability), [layer], dtype)

    assert product == XlaFp8Product(fp8_arithmetic=capability == "9.0")
    (line,) = caplog.messages
    assert (reason if HAS_MOSAIC or requested == "xla" else "need JAX 0.11") in line


@needs_mosaic
def test_kernels_that_pass_the_check_are_used(kernels_compute, caplog):
    kernels_compute(lambda weight: weight)
    with caplog.at_level(logging.INFO, "meshserve"):
        product = choose_fp8_product("pallas", gpu("8.0"), iter([ROWS, BLOCKS, UNALIGNED]), BF16)

    assert {product} == {fp8_product_for(TARGETS["a100"].card)}
    assert "left to XLA, because the kernels take sizes" in caplog.text


@needs_mosaic
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param(lambda w: np.where(np.abs(w) < 2**-6, np.zeros_like(w), w), "differs", id="loses subnormals"),
        pytest.param(lambda w: w[:, ::-1], "differs", id="mixes up columns"),
        pytest.param(lambda w: w[:, 1:], "failed to run", id="raises"),
    ],
)
def test_faulty_kernels_are_turned_down(kernels_compute, fault, message, caplog):
    kernels_compute(fault)
    assert choose_fp8_product("auto", gpu("8.0"), [ROWS], BF16) == XlaFp8Product()
    assert message in caplog.text
    with pytest.raises(ValueError, match=f"fp8_backend is pallas, but .*{message}"):
        choose_fp8_product("pallas", gpu("8.0"), [ROWS], BF16)


@needs_mosaic
def test_a_layer_that_no_kernel_takes_gets_the_xla_product():
    arguments = *random_fp8_case(2, (8, 24), (8, 1), BF16), Activations(), jnp.float32
    np.testing.assert_array_equal(fp8_product_for(TARGETS["a100"].card)(*arguments), XlaFp8Product()(*arguments))
