"""The FP8 and grouped kernels compiled to machine code at real sizes, with no GPU present.

`pytest -s` prints what each one uses.
"""

import math
import re
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import pytest

pytest.importorskip("jax", minversion="0.11")

from meshserve.kernels_pallas.fp8.interface import FP8, Activations
from meshserve.kernels_pallas.mosaic import MosaicFp8Matmul, MosaicGroupedMatmul
from meshserve.kernels_pallas.mosaic.matmul.plan import BLOCK
from tests.gpu_targets import TARGETS, needs_cuda_compiler, run_in_subprocess

pytestmark = needs_cuda_compiler

MMA = "mma.sync.aligned.m16n8k16.row.col.f32."
WGMMA = "wgmma.mma_async.sync.aligned."


class Layer(NamedTuple):
    """One device's matmul, and the tensor-core instruction that it should use."""

    rows: int
    weight: tuple[int, ...]  # Three sizes make it grouped.
    scales: str | None  # "rows" or "blocks", for FP8.
    instruction: str
    dtype: str = "bfloat16"
    rounded: bool = True


# The largest tiles are the shortest of registers, and a few rows leave the most split-K sums.
LAYERS = {
    "h100": [
        Layer(2048, (13312, 16384), "blocks", WGMMA + "m64n128k32.f32.e4m3.e4m3"),
        Layer(128, (7168, 8192), "rows", MMA + "bf16", rounded=False),
        Layer(8, (128, 1536, 2048), None, WGMMA),  # Qwen3-30B-A3B's gate and up, for one token.
        Layer(4096, (8, 28672, 4096), None, WGMMA),
        Layer(2048, (6592, 7168), "blocks", WGMMA + "m64n128k32.f32.e4m3.e4m3"),  # It ends with half a tile.
    ],
    "a100": [
        Layer(1, (16384, 6656), "rows", MMA + "bf16"),
        Layer(16384, (128, 4096, 768), "blocks", MMA + "f16", "float16"),
        Layer(4096, (8, 28672, 4096), None, MMA + "bf16"),
        Layer(8192, (32, 2880, 2880), None, MMA + "bf16"),  # gpt-oss's down, which ends with half a tile.
        Layer(64, (576, 7168), "blocks", MMA + "bf16"),  # So does DeepSeek's latent.
    ],
    "l4": [
        Layer(2, (8, 4096, 1792), None, MMA + "f16", "float16"),  # Mixtral's down on 8 cards.
        Layer(16384, (128, 2048, 128), "rows", MMA + "bf16"),  # One step, which is compiled without a loop.
    ],
}


def compile_layer(target, layer):
    *groups, outputs, inputs = layer.weight
    blocks = outputs // math.gcd(outputs, BLOCK), inputs // BLOCK
    scale = {"rows": (*groups, outputs, 1), "blocks": (*groups, *blocks)}.get(layer.scales)
    x = (layer.rows, inputs), layer.dtype
    arguments = x, (layer.weight, FP8 if scale else layer.dtype), scale and (scale, jnp.float32)
    if groups:
        return target.compile_kernel(MosaicGroupedMatmul(target.card), *arguments, (groups, jnp.int32))
    matmul = partial(MosaicFp8Matmul(target.card), activations=Activations(layer.rounded), dtype=layer.dtype)
    return target.compile_kernel(matmul, *arguments)


def compile_layers(name):
    return [compile_layer(TARGETS[name], layer) for layer in LAYERS[name]]


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("h100", marks=pytest.mark.older_jax),
        *(pytest.param(card, marks=pytest.mark.slow) for card in ("a100", "l4")),
    ],
)
def test_a_matmul_is_one_cuda_graph_with_no_spill_and_no_copy_of_a_weight(target, tmp_path):
    # By default XLA makes no graph of a program this short.
    env = {"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_gpu_graph_min_graph_size=1"}
    for layer, usage in zip(LAYERS[target], run_in_subprocess(compile_layers, target, env=env), strict=True):
        print(target, layer, usage)
        assert usage["spilled_bytes"] == usage["stack_bytes"] == 0
        assert not usage["warnings"]
        groups = math.prod(layer.weight[:-2])
        assert usage["temporary_bytes"] < 0.6 * min(layer.rows, groups) * math.prod(layer.weight[-2:])
        assert any(name.startswith(layer.instruction) for name in usage["arithmetic"])
        # Flushing 16-bit subnormals would lose FP8's.
        assert not any("ftz" in name and "f16" in name for name in usage["arithmetic"])

    programs = list(tmp_path.glob("*thunk_sequence_after_thunk_passes.txt"))
    assert len(programs) == len(LAYERS[target])
    for program in programs:
        assert re.findall(r"^\d+: (k\w+)", program.read_text(), re.MULTILINE) == ["kCommandBuffer"]
