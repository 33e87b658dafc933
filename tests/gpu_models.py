"""The published models in `scripts/`, declared and planned on cards that are not here."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx

from meshserve.kernels_pallas.attention.xla_gpu import GpuXlaAttention
from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.model.layers.delta_net import GatedDeltaNet
from meshserve.model.layers.experts import Experts
from meshserve.model.layers.weight import Placement
from meshserve.model.loader.architecture import read_architecture
from meshserve.model.quantization.eight_bit import EightBitLinear
from meshserve.model.quantization.four_bit import FourBitLinear
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.engine.memory.devices import CARDS
from meshserve.serving.engine.memory.plan import MemoryPlan
from meshserve.serving.engine.worker.shapes import StageSpec
from meshserve.sharding.mesh import build_mesh
from tests.gpu_targets import TARGETS, Target
from tests.servers import ROOT

_CARDS = {"h100": "h100-80gb", "a100": "a100-80gb", "a6000": "rtx-a6000", "l4": "l4", "t4": "t4"}
# No kernel runs on a T4.
ALL_TARGETS = TARGETS | {"t4": Target("Tesla T4", (7, 5), 40, 64, 14)}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}


class Planned(NamedTuple):
    memory: MemoryPlan
    attention: Any

    def spec(self, capacity):
        return StageSpec.of(self.memory.model, self.attention, capacity, max_logprobs=20)


def planned(
    model_name,
    target_name,
    devices,
    layers,
    fp8_cache=False,
    *,
    dtype="bfloat16",
    kernels=True,
    expert_parallel=False,
    quantization=None,
):
    """With only its first `layers`, and either every kernel that the card would use or XLA's fallbacks.

    `layers` may also be a list of their numbers. `quantization` takes the place of the config's.
    """
    from meshserve.kernels_pallas.mosaic import (
        MosaicAttention,
        MosaicDeltaRule,
        MosaicFourBitMatmul,
        MosaicFp8Matmul,
        MosaicGroupedMatmul,
    )

    target = ALL_TARGETS[target_name]
    config = EngineConfig(
        model=ROOT / "scripts" / model_name, hf_overrides=quantization and {"quantization_config": quantization}
    )
    architecture = read_architecture(config.open_folder())
    text = architecture.config
    vision = architecture.vision
    kept = tuple(text.layers[number] for number in layers) if isinstance(layers, list) else text.layers[:layers]
    if vision and layers:
        vision = replace(vision, tower=replace(vision.tower, layers=len(kept)))
    architecture = replace(architecture, config=replace(text, layers=kept), vision=vision)
    mesh = build_mesh(devices, target.devices(devices))
    placement = Placement(mesh, jnp.dtype(dtype), fp8_cache=fp8_cache, expert_parallel=expert_parallel)
    model = architecture.declare(placement)
    for _, module in nnx.iter_modules(model) if kernels else ():
        if isinstance(module, EightBitLinear) and module.weight.dtype == FP8:
            module.matmul = MosaicFp8Matmul(target.card)
        elif isinstance(module, FourBitLinear):
            module.matmul = MosaicFourBitMatmul(target.card)
        elif isinstance(module, Experts):
            module.matmul = MosaicGroupedMatmul(target.card)
        elif isinstance(module, GatedDeltaNet):
            module.rule = MosaicDeltaRule(card=target.card)
    attention = MosaicAttention(target.card) if kernels else GpuXlaAttention()
    return Planned(MemoryPlan(architecture, [model], config, CARDS[_CARDS[target_name]]), attention)
