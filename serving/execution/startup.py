"""From the user's arguments to a model on the mesh, ready to run."""

import logging
import time

import jax
import jax.numpy as jnp
import numpy as np

from meshserve.kernels_pallas.choice import choose_attention
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.loading import load_weights, random_weights
from meshserve.model.checkpoints.safetensors_files import SafetensorsFiles
from meshserve.model.layers.weight import Placement
from meshserve.model.text.decoder import Decoder
from meshserve.model.text.families import Architecture, read_architecture
from meshserve.serving.config import EngineConfig
from meshserve.serving.console import progress_bar
from meshserve.serving.execution.memory import GIB, bytes_per_device, plan_capacity
from meshserve.serving.execution.runner import Runner
from meshserve.serving.execution.runtime import configure_jax
from meshserve.serving.execution.steps import Steps
from meshserve.serving.messages import EngineInfo
from meshserve.sharding.mesh import build_mesh

logger = logging.getLogger(__name__)


def start_runner(config: EngineConfig, folder: ModelFolder) -> tuple[Runner, EngineInfo]:
    architecture = read_architecture(folder)
    configure_jax(config.tensor_parallel_size, config.gpu_memory_utilization)
    mesh = build_mesh(config.tensor_parallel_size)
    device = mesh.local_devices[0]
    dtype = choose_dtype(config.dtype, folder.config.get("dtype") or folder.config.get("torch_dtype"), device)
    declared = Decoder(architecture.config, Placement(mesh, dtype))
    gpus = None if device.platform == "cpu" else [gpu.memory_stats() for gpu in mesh.local_devices]
    capacity = plan_capacity(declared, config, gpus)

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
    started = time.monotonic()
    model = _with_weights(declared, architecture, folder, config)
    steps = Steps(declared, attention, capacity, config.max_logprobs)
    runner = Runner(model, steps)
    logger.info(
        "Loaded %s in %.1f s, as %s on %d x %s. On each: %.2f GiB of weights, %.2f GiB of KV cache (%s tokens).",
        config.model, time.monotonic() - started, dtype, mesh.size, device.device_kind, bytes_per_device(model) / GIB,
        bytes_per_device(steps.state_shapes.model.caches) / GIB, f"{capacity.num_pages * capacity.page_size:,}",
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


def choose_dtype(requested: str, stored: str | None, device: jax.Device) -> np.dtype:
    if requested != "auto":
        return jnp.dtype(requested)
    if device.platform == "cpu":
        # XLA's 16-bit products are the slower ones there.
        return jnp.dtype("float32")
    has_bfloat16 = float(device.compute_capability) >= 8
    return jnp.dtype("bfloat16" if has_bfloat16 and stored != "float16" else "float16")


def _with_weights(declared: Decoder, architecture: Architecture, folder: ModelFolder, config: EngineConfig) -> Decoder:
    if config.load_format == "dummy":
        return random_weights(declared, config.seed or 0)
    files = SafetensorsFiles(folder)
    total = bytes_per_device(declared)
    with progress_bar("Loading weights", total, unit="B", unit_scale=True) as bar:
        return load_weights(
            declared, files, architecture.stored_name, lambda array: bar.update(bytes_per_device(array))
        )
