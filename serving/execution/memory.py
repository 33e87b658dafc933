"""How many pages fit, and so how long a context."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from meshserve.model.text.decoder import Decoder
from meshserve.serving.config import EngineConfig
from meshserve.serving.execution.runtime import allocator_share
from meshserve.serving.scheduling.scheduler import Capacity

logger = logging.getLogger(__name__)

MemoryStats = Mapping[str, int] | None

GIB = 2**30
_CPU_CACHE_BYTES = 2 * GIB
# cuBLAS's workspaces, the kernels' scratch, and the allocator's fragmentation.
_RESERVE_BYTES = GIB // 2


def bytes_per_device(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def working_bytes(model: Decoder, capacity: Capacity) -> int:
    """An upper bound on what a device needs besides weights and pages."""
    config, layer = model.config, model.layers[0]
    local_widths = (
        dim.width for linear in (layer.self_attn.qkv_proj, layer.mlp.gate_up_proj) for dim in linear.outputs
    )
    # A layer's widest products and the residual stream, with a float32 copy of each.
    activations = (
        capacity.max_step_tokens * (sum(local_widths) + 4 * config.hidden_size) * (model.place.dtype.itemsize + 4)
    )
    # The history's two tables, and the sampler's arrays over the whole vocabulary.
    sampling = capacity.max_sequences * config.vocab_size * 4 * 10
    page_tables = capacity.max_sequences * capacity.max_model_len
    # XLA times candidate kernels on scratch copies of their operands.
    autotuning = max(map(bytes_per_device, jax.tree.leaves(model)))
    return activations + sampling + page_tables + autotuning + _RESERVE_BYTES


@dataclass(frozen=True)
class _Room:
    pages: int
    remedy: str


def plan_capacity(model: Decoder, config: EngineConfig, gpus: Sequence[MemoryStats] | None) -> Capacity:
    """Needs only the model's shapes, so what cannot fit is refused before any weight is read.

    `gpus` has each device's `memory_stats()`, and is None on a CPU.
    """
    on_cpu = gpus is None
    max_sequences = config.max_num_seqs or (64 if on_cpu else 256)
    max_step_tokens = config.max_num_batched_tokens or max(512 if on_cpu else 2048, max_sequences)
    max_sequences = min(max_sequences, max_step_tokens)

    longest = model.config.rope.max_positions
    max_model_len = config.max_model_len or longest
    if max_model_len > longest:
        raise ValueError(f"max_model_len is {max_model_len:,}, but the model's context is {longest:,} tokens")

    wished = Capacity(0, config.block_size, max_model_len, max_sequences, max_step_tokens)
    room = _room(model, config, wished, gpus)
    fitting = room.pages * config.block_size
    if fitting < max_model_len:
        shortfall = f"the KV cache holds {fitting:,} tokens, fewer than the context of {max_model_len:,}"
        if config.max_model_len or not fitting:
            raise ValueError(f"{shortfall}; lower max_model_len or {room.remedy}")
        logger.warning("Lowering max_model_len: %s. For the full context, %s.", shortfall, room.remedy)
        max_model_len = fitting
    return replace(wished, num_pages=room.pages, max_model_len=max_model_len)


def _room(model: Decoder, config: EngineConfig, wished: Capacity, gpus: Sequence[MemoryStats] | None) -> _Room:
    mesh, page_bytes = model.place.mesh, bytes_per_device(model.cache_shapes(1, config.block_size))
    if config.num_gpu_blocks_override:
        return _Room(config.num_gpu_blocks_override, "raise num_gpu_blocks_override")
    if config.kv_cache_memory_bytes:
        return _Room(config.kv_cache_memory_bytes // page_bytes, "raise kv_cache_memory_bytes")
    if gpus is None:
        all_at_full_length = wished.max_sequences * -(-wished.max_model_len // config.block_size)
        pages = min(_CPU_CACHE_BYTES // (mesh.size * page_bytes), all_at_full_length)
        return _Room(pages, "set kv_cache_memory_bytes above its default of 2 GiB")

    usable = min(_usable_bytes(stats, config.gpu_memory_utilization) for stats in gpus)
    weights, working = bytes_per_device(model), working_bytes(model, wished)
    remedy = "raise gpu_memory_utilization or tensor_parallel_size"
    if weights + working + page_bytes > usable:
        raise ValueError(
            f"the model does not fit: each device needs {weights / GIB:.1f} GiB for weights and "
            f"{working / GIB:.1f} GiB to work in, and may use {usable / GIB:.1f} GiB; {remedy}"
        )
    pages = (usable - weights - working) // page_bytes
    # The page count is part of every program, and small changes in free memory should not miss the compilation cache.
    return _Room(pages - pages % 64 if pages > 64 else pages, remedy)


def _usable_bytes(stats: MemoryStats, utilization: float) -> int:
    if not stats or not stats.get("bytes_limit"):
        raise ValueError("JAX's allocator does not report this GPU's memory; set kv_cache_memory_bytes")
    limit = stats["bytes_limit"]
    return int(min(limit * utilization / allocator_share(), limit - stats["bytes_in_use"]))
