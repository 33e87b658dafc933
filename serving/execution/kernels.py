"""Chooses the kernels for a declared model, by trying them on the device."""

from typing import Any

import jax
from flax import nnx

from meshserve.kernels_pallas.choice import choose_attention
from meshserve.kernels_pallas.fp8.choice import LayerShape, choose_fp8_product
from meshserve.kernels_pallas.grouped.choice import GroupedShape, choose_grouped_product
from meshserve.kernels_pallas.paged import PagedAttention
from meshserve.model.layers.experts import Experts
from meshserve.model.layers.fp8_linear import Fp8Linear
from meshserve.model.text.decoder import Decoder
from meshserve.serving.config import EngineConfig


def choose_kernels(stages: list[Decoder], config: EngineConfig, device: jax.Device) -> PagedAttention:
    """The products are set on their layers."""
    model = stages[0]
    attention = choose_attention(
        config.attention_backend,
        device,
        model.config.score_rules,
        heads=model.heads.width,
        kv_heads=model.kv_heads.width,
        head_dim=model.config.head_dim,
        dtype=model.place.dtype,
        cache_dtype=model.place.cache_dtype,
        page_size=config.block_size,
    )
    modules = [module for stage in stages for _, module in nnx.iter_modules(stage)]
    mixtures = [module for module in modules if isinstance(module, Experts)]
    grouped = {id(layer) for mixture in mixtures for layer in mixture.projections}
    if layers := [module for module in modules if isinstance(module, Fp8Linear) and id(module) not in grouped]:
        shapes = {
            LayerShape(_on_device(layer.weight), _on_device(layer.weight_scale), layer.scheme.activations)
            for layer in layers
        }
        product = choose_fp8_product(config.fp8_backend, device, shapes, model.place.dtype)
        for layer in layers:
            layer.product = product
    if mixtures:
        grouped_shapes = {
            GroupedShape(
                _by_expert(layer.weight, mixture), None if layer.scale is None else _by_expert(layer.scale, mixture)
            )
            for mixture in mixtures
            for layer in mixture.projections
        }
        grouped_product = choose_grouped_product(config.expert_backend, device, grouped_shapes, model.place.dtype)
        for mixture in mixtures:
            mixture.product = grouped_product
    return attention


def _on_device(weight: Any) -> tuple[int, ...]:
    (declared,) = jax.tree.leaves(weight)
    return declared.sharding.shard_shape(declared.shape)


def _by_expert(weight: Any, mixture: Experts) -> tuple[int, int, int]:
    rows, columns = _on_device(weight)
    return mixture.config.count, rows // mixture.config.count, columns
