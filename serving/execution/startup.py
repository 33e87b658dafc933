"""From the user's arguments to a model on the mesh, ready to run."""

import logging
import time
from typing import Any

import jax
from flax import nnx

from meshserve.kernels_pallas.choice import choose_attention
from meshserve.kernels_pallas.fp8.choice import LayerShape, choose_fp8_product
from meshserve.kernels_pallas.grouped.choice import GroupedShape, choose_grouped_product
from meshserve.model.architecture import read_architecture
from meshserve.model.checkpoints.checkpoint import open_checkpoint
from meshserve.model.checkpoints.dummy import random_weights
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.loading import load_weights
from meshserve.model.checkpoints.readers import Readers
from meshserve.model.checkpoints.sources import find_sources, untie_if_different
from meshserve.model.layers.experts import Experts
from meshserve.model.layers.fp8_linear import Fp8Linear
from meshserve.model.layers.weight import Placement
from meshserve.model.text.decoder import Decoder
from meshserve.serving.config import EngineConfig
from meshserve.serving.console import transfer_meter
from meshserve.serving.execution.runner import Runner
from meshserve.serving.execution.runtime import configure_jax
from meshserve.serving.execution.steps import Steps
from meshserve.serving.messages import EngineInfo
from meshserve.serving.planning.devices import GIB
from meshserve.serving.planning.needs import bytes_per_device
from meshserve.serving.planning.plan import MemoryPlan, choose_dtype
from meshserve.serving.planning.present import describe
from meshserve.sharding.mesh import build_mesh

logger = logging.getLogger(__name__)


def start_runner(config: EngineConfig, folder: ModelFolder) -> tuple[Runner, EngineInfo]:
    """Whatever can be refused is, before the first long wait."""
    architecture = read_architecture(folder, config.quantization)
    configure_jax(config.tensor_parallel_size, config.gpu_memory_utilization)
    mesh = build_mesh(config.tensor_parallel_size)
    device, described = mesh.local_devices[0], describe(mesh.local_devices)
    dtype = choose_dtype(config.dtype, architecture, folder.config, described)
    declared = architecture.declare(Placement(mesh, dtype))
    MemoryPlan(architecture, declared, config, described).require_fit()

    with Readers(config.load_timeout, transfer_meter) as readers:
        sources = None
        if config.load_format != "dummy":
            checkpoint = open_checkpoint(folder, config.load_format, readers)
            by_config, architecture = architecture, untie_if_different(architecture, checkpoint, readers)
            if architecture is not by_config or architecture.quantization:
                declared = architecture.declare(declared.place, checkpoint)
            sources = find_sources(declared, architecture, checkpoint)
        capacity = MemoryPlan(architecture, declared, config, described).settle()

        attention = choose_attention(
            config.attention_backend,
            device,
            architecture.config.score_rules,
            heads=declared.heads.width,
            kv_heads=declared.kv_heads.width,
            head_dim=architecture.config.head_dim,
            dtype=dtype,
            page_size=capacity.page_size,
        )
        _choose_products(declared, config, device)
        started = time.monotonic()
        model = (
            random_weights(declared, config.seed or 0) if sources is None else load_weights(declared, sources, readers)
        )

    steps = Steps(declared, attention, capacity, config.max_logprobs)
    runner = Runner(model, steps)
    logger.info(
        "Loaded %s in %.1f s, as %s on %d x %s. On each: %.2f GiB of weights, %.2f GiB of KV cache (%s tokens).",
        config.model, time.monotonic() - started, dtype, mesh.size, device.device_kind, bytes_per_device(model) / GIB,
        bytes_per_device(steps.state_shapes.model.caches) / GIB, f"{capacity.cache_tokens:,}",
    )  # fmt: skip
    return runner, EngineInfo(
        vocab_size=architecture.config.vocab_size,
        max_model_len=capacity.max_model_len,
        dtype=dtype.name,
        device_kind=device.device_kind,
        tensor_parallel_size=mesh.size,
        attention=attention.name,
        num_pages=capacity.num_pages,
        page_size=capacity.page_size,
    )


def _choose_products(model: Decoder, config: EngineConfig, device: jax.Device) -> None:
    modules = [module for _, module in nnx.iter_modules(model)]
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


def _on_device(weight: Any) -> tuple[int, ...]:
    (declared,) = jax.tree.leaves(weight)
    return declared.sharding.shard_shape(declared.shape)


def _by_expert(weight: Any, mixture: Experts) -> tuple[int, int, int]:
    rows, columns = _on_device(weight)
    return mixture.config.count, rows // mixture.config.count, columns
