"""Chooses the kernels for a declared model, by checking them on the device at the model's own shapes."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from meshserve.kernels_pallas.attention.interface import PagedAttention
from meshserve.kernels_pallas.cpu.native import library
from meshserve.kernels_pallas.cpu.native.four_bit import NativeFourBitMatmul
from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.kernels_pallas.registry import (
    ATTENTION,
    DELTA_RULE,
    FOUR_BIT_MATMUL,
    FP8_MATMUL,
    GROUPED_MATMUL,
    PACKED_MATMUL,
    SKINNY_MATMUL,
)
from meshserve.kernels_pallas.self_check.attention import SATURATED_ROWS, AttentionShape
from meshserve.kernels_pallas.self_check.delta import DeltaShape
from meshserve.kernels_pallas.self_check.four_bit import FourBitShape
from meshserve.kernels_pallas.self_check.matmul import Fp8Shape, GroupedShape
from meshserve.kernels_pallas.self_check.selection import KernelSelfCheck
from meshserve.kernels_pallas.self_check.skinny_matmul import SkinnyShape
from meshserve.kernels_pallas.tuning_table import tuning_for
from meshserve.model.layers.attention import SelfAttention
from meshserve.model.layers.delta_net import GatedDeltaNet
from meshserve.model.layers.experts import Experts
from meshserve.model.layers.latent_attention import LatentAttention
from meshserve.model.layers.linear import Linear
from meshserve.model.quantization.eight_bit import EightBitLinear
from meshserve.model.quantization.four_bit import FourBitLinear
from meshserve.model.quantization.method import QuantizedLinear
from meshserve.model.text.decoder import Decoder
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.transport.process_group import ProcessGroup

# More rows would reach no new path in a kernel, and only cost memory.
_MOST_CHECKED_ROWS = 1024


def open_self_check(device: jax.Device, process_group: ProcessGroup, *, afresh: bool = False) -> KernelSelfCheck:
    return KernelSelfCheck(
        device,
        rank=process_group.rank,
        all_gather=process_group.all_gather,
        tick=process_group.progress.tick,
        afresh=afresh,
    )


def choose_kernels(
    stages: list[Decoder], capacity: Capacity, config: EngineConfig, self_check: KernelSelfCheck
) -> PagedAttention:
    """Returns the attention kernel, and sets the other kernels on their layers.

    Every rank passes every stage, so that all run the same checks.
    """
    attention = self_check.select(ATTENTION, attention_shapes(stages, capacity), config.attention_backend)
    _choose_delta_rule(stages, config, self_check)

    dtype = stages[0].placement.dtype
    tokens = capacity.max_step_tokens
    modules = [module for stage in stages for _, module in nnx.iter_modules(stage)]
    mixtures = [module for module in modules if isinstance(module, Experts)]
    grouped = {id(layer) for mixture in mixtures for layer in mixture.projections}

    _choose_four_bit_matmul(modules, dtype, tokens, config, self_check)
    if _wants_packed_matmul(config, self_check):
        _choose_packed_matmul(stages, config, self_check)
    modules = [module for module in modules if not (isinstance(module, Linear) and module.packed_matmul)]
    mixtures = [mixture for mixture in mixtures if all(map(_takes_grouped_kernels, mixture.projections))]

    eight_bit = [module for module in modules if isinstance(module, EightBitLinear) and id(module) not in grouped]
    if layers := [layer for layer in eight_bit if layer.weight.dtype == FP8]:
        fp8_shapes = (
            Fp8Shape(_on_device(layer.weight), _on_device(layer.weight_scale), layer.activations, dtype, tokens)
            for layer in layers
        )
        fp8_matmul = self_check.select(FP8_MATMUL, fp8_shapes, config.fp8_backend)
        for layer in layers:
            layer.matmul = fp8_matmul

    if mixtures:
        grouped_shapes = (
            GroupedShape(
                weight=_by_expert(layer.weight, mixture),
                scale=None if layer.scale is None else _by_expert(layer.scale, mixture),
                dtype=dtype,
                rows=tokens * mixture.config.per_token,
                expert_parallel=mixture.is_parallel,
            )
            for mixture in mixtures
            for layer in mixture.projections
        )
        grouped_matmul = self_check.select(GROUPED_MATMUL, grouped_shapes, config.expert_backend)
        for mixture in mixtures:
            mixture.matmul = grouped_matmul

    if self_check.device.platform != "cpu":
        choose_skinny_matmul(stages, self_check)
    return attention


def _takes_grouped_kernels(layer: Linear) -> bool:
    return not layer.packed_matmul and jnp.issubdtype(layer.weight.dtype, jnp.floating)


def runs_natively(stages: list[Decoder]) -> bool:
    """Whether `choose_kernels` has chosen the native matmuls."""
    mixer = stages[0].own_layers[0].mixer
    layer = getattr(mixer, mixer.adaptable[-1])
    return bool(layer.packed_matmul) or isinstance(getattr(layer, "matmul", None), NativeFourBitMatmul)


def _choose_four_bit_matmul(
    modules: list[Any], dtype: DTypeLike, tokens: int, config: EngineConfig, self_check: KernelSelfCheck
) -> None:
    mixtures = {id(layer): module for module in modules if isinstance(module, Experts) for layer in module.projections}

    def shape(layer: FourBitLinear) -> FourBitShape:
        if not (mixture := mixtures.get(id(layer))):
            return FourBitShape.of(layer.on_device, dtype, tokens, None, expert_parallel=False)
        rows = tokens * mixture.config.per_token
        return FourBitShape.of(layer.on_device, dtype, rows, mixture.on_device, expert_parallel=mixture.is_parallel)

    if layers := [module for module in modules if isinstance(module, FourBitLinear)]:
        matmul = self_check.select(FOUR_BIT_MATMUL, map(shape, layers), config.four_bit_backend)
        for layer in layers:
            layer.matmul = matmul


def _choose_delta_rule(stages: list[Decoder], config: EngineConfig, self_check: KernelSelfCheck) -> None:
    mixers = [mixer for stage in stages for mixer in stage.mixers]
    if layers := [mixer for mixer in mixers if isinstance(mixer, GatedDeltaNet)]:
        shapes = (
            DeltaShape(layer.heads.width, layer.key_heads.width, layer.config.key_dim, layer.config.value_dim)
            for layer in layers
        )
        # There is no native kernel to insist on.
        requested = "auto" if config.attention_backend == "native" else config.attention_backend
        rule = self_check.select(DELTA_RULE, shapes, requested)
        for layer in layers:
            layer.rule = rule


def _wants_packed_matmul(config: EngineConfig, self_check: KernelSelfCheck) -> bool:
    """Whether to try the native matmuls. If they were not built, the log is to say so only once."""
    if self_check.device.platform != "cpu":
        return config.matmul_backend == "native"
    has_said_so = config.attention_backend == "auto" and not all(self_check.all_gather(library.is_built()))
    return config.matmul_backend == "native" or not has_said_so


def _choose_packed_matmul(stages: list[Decoder], config: EngineConfig, self_check: KernelSelfCheck) -> None:
    """Sets the native matmul on the text model's linear layers, if it passes the self-check."""
    parts = [part for each in stages for part in (*each.embedders, *each.own_layers, each.lm_head, each.draft_head)]
    modules = [module for part in filter(None, parts) for _, module in nnx.iter_modules(part)]
    mixtures = [module for module in modules if isinstance(module, Experts)]
    grouped = {id(layer) for mixture in mixtures for layer in mixture.projections}

    def has_no_other_backend(layer: Linear) -> bool:
        if isinstance(layer, FourBitLinear):
            return False
        if id(layer) in grouped:
            return config.expert_backend == "auto"
        return config.fp8_backend == "auto" or not isinstance(layer, EightBitLinear)

    layers = [module for module in modules if isinstance(module, Linear) and has_no_other_backend(module)]
    if matmul := self_check.select(PACKED_MATMUL, (layer.weight.dtype for layer in layers), config.matmul_backend):
        for layer in layers:
            layer.packed_matmul = matmul
        for mixture in mixtures if config.expert_backend == "auto" else ():
            mixture.matmul = matmul


def choose_skinny_matmul(stages: list[Decoder], self_check: KernelSelfCheck) -> None:
    """Sets the skinny matmul on the head and on dense layers with 16-bit weights, if it passes the self-check."""
    placement = stages[0].placement
    most_rows = tuning_for(self_check.device.device_kind).skinny_matmul_rows
    modules = [module for stage in stages for own in stage.own_layers for _, module in nnx.iter_modules(own)]
    grouped = {id(layer) for module in modules if isinstance(module, Experts) for layer in module.projections}
    layers = [(module, placement.dtype) for module in modules if type(module) is Linear and id(module) not in grouped]
    layers += [(stage.head.linear, jnp.dtype(jnp.float32)) for stage in stages if stage.head]
    shapes = [
        (layer, SkinnyShape(_on_device(layer.weight), placement.dtype, output_dtype, most_rows))
        for layer, output_dtype in layers
        if not isinstance(layer, QuantizedLinear)
    ]
    if shapes and (kernel := self_check.select(SKINNY_MATMUL, (shape for _, shape in shapes))):
        for layer, shape in shapes:
            if not kernel.left_to_xla(shape.weight, shape.dtype):
                layer.skinny_matmul = kernel


def attention_shapes(stages: list[Decoder], capacity: Capacity) -> list[AttentionShape]:
    mixers = [mixer for stage in stages for mixer in stage.mixers]
    return [
        AttentionShape(
            heads=mixer.heads.width,
            kv_heads=mixer.kv_heads.width,
            head_dim=mixer.head_dim,
            dtype=stages[0].placement.dtype,
            cache_dtype=stages[0].placement.cache_dtype,
            page_size=capacity.page_size,
            params=mixer.params,
            rotated=mixer.rotated,
            rows=min(max(capacity.max_rows, SATURATED_ROWS), _MOST_CHECKED_ROWS),
        )
        for mixer in mixers
        if isinstance(mixer, SelfAttention | LatentAttention)
    ]


def _on_device(weight: Any) -> tuple[int, ...]:
    (declared,) = jax.tree.leaves(weight)
    return declared.sharding.shard_shape(declared.shape)


def _by_expert(weight: Any, mixture: Experts) -> tuple[int, int, int]:
    rows, columns = _on_device(weight)
    return mixture.on_device, rows // mixture.on_device, columns
