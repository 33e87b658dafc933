"""The 4-bit kernel compiled to machine code at real sizes, with no GPU present.

`pytest -s` prints what each one uses.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

pytest.importorskip("jax", minversion="0.11")

from meshserve.kernels_pallas.four_bit.cases import declared_weight
from meshserve.kernels_pallas.mosaic import MosaicFourBitMatmul
from tests.gpu_targets import TARGETS, needs_cuda_compiler, run_in_subprocess
from tests.kernels_pallas.mosaic.four_bit.kinds import KINDS

pytestmark = needs_cuda_compiler

MMA = "mma.sync.aligned.m16n8k16.row.col.f32."
WGMMA = "wgmma.mma_async.sync.aligned."
# With more, four thread blocks would not fit on a multiprocessor.
MOST_DECODE_REGISTERS = 128


class Layer(NamedTuple):
    """One device's matmul, and the tensor-core instruction that it should use."""

    kind: str
    rows: int
    weight: tuple[int, ...]  # Three sizes make it grouped.
    instruction: str
    dtype: str = "bfloat16"


LAYERS = {
    "h100": [
        Layer("AWQ", 8, (4096, 14336), MMA + "bf16"),
        Layer("NVFP4", 2048, (28672, 4096), WGMMA + "m64n128k16.f32.f16", "float16"),
        Layer("MXFP4", 8192, (32, 2880, 2880), WGMMA + "m64n128k16.f32.bf16"),
    ],
    "a100": [
        Layer("GPTQ in 32s", 1, (28672, 4096), MMA + "f16", "float16"),
        Layer("AWQ", 2048, (6144, 4096), MMA + "bf16"),
        Layer("MXFP4", 4, (32, 5760, 2880), MMA + "bf16"),
        Layer("MXFP4", 8192, (32, 2880, 2880), MMA + "bf16"),
        Layer("NVFP4", 16384, (128, 2048, 128), MMA + "bf16"),  # Qwen3-30B-A3B's down on 8 cards is one step.
    ],
    "l4": [
        Layer("AWQ", 8, (28672, 4096), MMA + "bf16"),
        Layer("MXFP4", 4, (32, 2880, 2880), MMA + "bf16"),
    ],
}


def compile_layer(target, layer):
    *experts, outputs, inputs = layer.weight
    arrays, tree = jax.tree.flatten(declared_weight(math.prod(experts) * outputs, inputs, **KINDS[layer.kind]))

    def multiply(x, group_sizes, *arrays):
        return MosaicFourBitMatmul(target.card)(x, tree.unflatten(arrays), x.dtype, group_sizes)

    x = (layer.rows, inputs), layer.dtype
    group_sizes = (experts, jnp.int32) if experts else None
    return target.compile_kernel(multiply, x, group_sizes, *((array.shape, array.dtype) for array in arrays))


def compile_layers(name):
    return [compile_layer(TARGETS[name], layer) for layer in LAYERS[name]]


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("h100", marks=pytest.mark.older_jax),
        *(pytest.param(card, marks=pytest.mark.slow) for card in ("a100", "l4")),
    ],
)
def test_a_matmul_has_no_spill_and_no_copy_of_a_weight(target):
    for layer, usage in zip(LAYERS[target], run_in_subprocess(compile_layers, target), strict=True):
        print(target, layer, usage)
        assert usage["spilled_bytes"] == usage["stack_bytes"] == 0
        assert not usage["warnings"]
        assert layer.rows > 8 or usage["registers"] <= MOST_DECODE_REGISTERS
        experts = math.prod(layer.weight[:-2])
        assert usage["temporary_bytes"] < 0.2 * min(layer.rows, experts) * math.prod(layer.weight[-2:])
        assert any(name.startswith(layer.instruction) for name in usage["arithmetic"])
        # FP4 is widened through 16-bit subnormals.
        assert not any("ftz" in name and "f16" in name for name in usage["arithmetic"])
