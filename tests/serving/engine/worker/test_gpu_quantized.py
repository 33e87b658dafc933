"""The steps of 4-bit and int8 models at published widths, compiled for cards that are not here."""

import functools
from dataclasses import replace
from typing import NamedTuple

import pytest
from flax import nnx

from meshserve.model.quantization.four_bit import FourBitLinear
from meshserve.model.quantization.method import QuantizedLinear
from meshserve.serving.engine.memory.needs import bytes_per_device
from tests import gpu_census as census
from tests.gpu_models import AWQ, planned
from tests.gpu_targets import TARGETS, needs_cuda_compiler

pytestmark = needs_cuda_compiler

# No activation of these sizes has as many elements as a weight.
SIZES = {"decode": 1, "prefill": 1800}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}
INT8 = {"type": "int", "num_bits": 8, "symmetric": True}
W8A8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": INT8 | {"strategy": "channel"},
            "input_activations": INT8 | {"strategy": "token", "dynamic": True},
        }
    },
    "ignore": ["lm_head"],
}


class Setup(NamedTuple):
    """One layer of a model, and how many of its matmuls are quantized."""

    model: str
    quantization: dict | None
    card: str = "h100"
    devices: int = 1
    matmuls: int = 4
    expert_parallel: bool = False


LLAMA = Setup("llama-3.1-8b", AWQ)
GPT_OSS = Setup("gpt-oss-20b", None, matmuls=2)
IN_CI = {"llama": LLAMA, "gpt-oss": GPT_OSS}
FURTHER = {
    "llama, a100": LLAMA._replace(card="a100", devices=3),
    "llama, NVFP4": LLAMA._replace(quantization=NVFP4, devices=8),
    "qwen3": Setup("qwen3-30b-a3b", AWQ, devices=8),
    "qwen3, a100": Setup("qwen3-30b-a3b", NVFP4, "a100", 2, expert_parallel=True),
    "gpt-oss, a100": GPT_OSS._replace(card="a100", devices=2),
}
SETUPS = IN_CI | FURTHER | {"llama, W8A8": LLAMA._replace(quantization=W8A8)}


def marks_of(name):
    return pytest.mark.xdist_group(
        f"quantized {name}"
    ), pytest.mark.every_mesh if name in FURTHER else pytest.mark.whole_steps


def every_four_bit_step(test):
    """Each setup is compiled once, on one worker."""
    names = [pytest.param(name, marks=marks_of(name)) for name in IN_CI | FURTHER]
    return pytest.mark.parametrize("name", names)(pytest.mark.parametrize("step", SIZES)(test))


def plan_of(setup):
    return planned(
        setup.model,
        setup.card,
        setup.devices,
        1,
        expert_parallel=setup.expert_parallel,
        quantization=setup.quantization,
    )


def compile_steps(name):
    plan = plan_of(SETUPS[name])
    spec = plan.spec(replace(plan.memory.capacity, num_pages=9001, max_step_tokens=SIZES["prefill"] + 100))
    layers = [module for _, module in nnx.iter_modules(spec.model) if isinstance(module, QuantizedLinear)]
    stored = census.elements_per_device([layer.weight for layer in layers])
    weights = [count * layer.scheme.codes_per_byte for count, layer in zip(stored, layers, strict=True)]
    target = TARGETS[SETUPS[name].card]
    return {
        "code_bytes": stored,
        "weight_elements": weights + [count // layer.groups for count, layer in zip(weights, layers, strict=True)],
        "layer_bytes": bytes_per_device(spec.model.layers),
        "indexed": census.indexed_buffers(spec),
    } | {step: census.compile_program(target, spec, step, size) for step, size in SIZES.items()}


@functools.cache
def compiled(name):
    return census.run_with_dumps(compile_steps, name)


def launches(name, step):
    return list(census.launches(compiled(name)[step]["hlo"]))


def readers_of_codes(name, step):
    def is_codes(buffer):
        return buffer.dtype in ("u8", "s8") and buffer.elements in compiled(name)["code_bytes"]

    return [launch for launch in launches(name, step) if any(map(is_codes, launch.arguments))]


def copies_of_weights(name, step):
    sizes = compiled(name)["weight_elements"]
    return [launch.line for launch in launches(name, step) if any(each.elements in sizes for each in launch.results)]


@every_four_bit_step
def test_the_kernel_reads_each_weight_in_place_and_no_copy_is_made(name, step):
    assert [launch.kernel for launch in readers_of_codes(name, step)] == ["four_bit"] * SETUPS[name].matmuls
    assert copies_of_weights(name, step) == []
    # All but x are the step's own arguments, or with experts, the four arrays of their schedule.
    for launch in readers_of_codes(name, step):
        assert len(launch.operands) - len(launch.arguments) in (1, 5)


@every_four_bit_step
def test_a_step_spills_no_registers_and_is_one_cuda_graph_on_one_card(name, step):
    assert set(compiled(name)[step]["spills"]) == {0}
    launched = census.outermost(compiled(name)[step]["thunks"])
    assert "kWhile" not in launched
    assert SETUPS[name].devices > 1 or launched == ["kCommandBuffer"]


@pytest.mark.whole_steps
@pytest.mark.xdist_group("quantized llama")
def test_a_decode_step_in_awq_moves_a_third_of_bfloat16s_bytes():
    moved = sum(census.bytes_moved(launch, compiled("llama")["indexed"]) for launch in launches("llama", "decode"))
    # A step in bfloat16 must read at least these.
    in_bfloat16 = 2 * sum(2 * count for count in compiled("llama")["code_bytes"])
    assert compiled("llama")["layer_bytes"] < 0.265 * in_bfloat16
    assert compiled("llama")["layer_bytes"] < moved < 0.34 * in_bfloat16


@pytest.mark.whole_steps
@pytest.mark.xdist_group("quantized llama, W8A8")
@pytest.mark.parametrize("step", SIZES)
def test_w8a8_multiplies_its_weights_as_they_are_stored(step):
    assert len(readers_of_codes("llama, W8A8", step)) == LLAMA.matmuls
    assert copies_of_weights("llama, W8A8", step) == []


def layers_left_to_xla():
    from meshserve.kernels_pallas.mosaic import MosaicFourBitMatmul

    matmul = MosaicFourBitMatmul(TARGETS["h100"].card)
    setups = [Setup(model, kind) for model in ("llama-3.1-8b", "qwen3-30b-a3b") for kind in (AWQ, NVFP4)]
    return [
        matmul.left_to_xla(layer.on_device, layer.groups, "bfloat16")
        for setup in (*setups, GPT_OSS)
        for devices in range(1, 9)
        for _, layer in nnx.iter_modules(plan_of(setup._replace(devices=devices)).memory.model)
        if isinstance(layer, FourBitLinear)
    ]


@pytest.mark.every_mesh
def test_the_kernel_takes_every_layer_on_one_to_eight_cards():
    assert set(census.run_with_dumps(layers_left_to_xla)) == {None}
