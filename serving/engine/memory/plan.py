"""Divides a device's memory among weights, working memory and the KV cache, and refuses what cannot fit."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from meshserve.helpers import cdiv
from meshserve.kernels_pallas.cpu.matmul import WIDENS_IN_PLACE
from meshserve.kernels_pallas.cpu.native import library
from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.attention import AttentionConfig
from meshserve.model.layers.weight import Placement
from meshserve.model.loader.architecture import Architecture
from meshserve.model.text.decoder import Decoder
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.engine.memory.devices import GIB, Device
from meshserve.serving.engine.memory.drafts import drafting_capacity
from meshserve.serving.engine.memory.needs import Needs, whole_page_bytes
from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.sharding.mesh import abstract_mesh

logger = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 2 * GIB
_SMALL_CARD_BYTES = 20 * GIB
_LARGE_CARD_BYTES = 64 * GIB
_SHORT_SEQUENCE_TOKENS = 512
# An encoder is small and has no decodes to hold up, so its steps are larger.
_ENCODER_CPU_STEP_TOKENS = 1024
_ENCODER_GPU_STEP_TOKENS = 8192
# However small the batch, many conversations may take turns, and each wants its snapshots.
_FEWEST_STATES_WANTED = 64
# CUDA and NCCL need the rest of a card.
_FULLEST = 0.95
# Beyond this, devices are so many that they are no remedy.
_MESH_SIZES = (*range(1, 17), 24, 32, 48, 64)
# One copy of KV pages to or from the host is about this large.
_COPY_BYTES = 32 << 20
_MOST_COPIED_PAGES = 16


def choose_dtype(requested: str, architecture: Architecture, stored: StoredConfig, device: Device) -> np.dtype:
    overflows = architecture.config.overflows_float16
    if requested == "float16" and overflows:
        raise ValueError("this model's activations overflow float16; set dtype to bfloat16 or float32")
    if requested != "auto":
        return jnp.dtype(requested)
    if device.capability is None:
        # A CPU has no faster arithmetic.
        return jnp.dtype("float32")
    if architecture.config.is_encoder and _saved_as(stored) != "bfloat16":
        # Its norms keep the activations small, and an embedding gains from the three further bits.
        return jnp.dtype("float16")
    if overflows:
        return jnp.dtype("bfloat16" if device.capability >= (8, 0) else "float32")
    return jnp.dtype("bfloat16" if device.capability >= (8, 0) and _saved_as(stored) != "float16" else "float16")


def choose_placements(
    meshes: Iterable[Mesh], config: EngineConfig, architecture: Architecture, stored: StoredConfig, device: Device
) -> list[Placement]:
    dtype = choose_dtype(config.dtype, architecture, stored, device)
    saved = _saved_as(stored)
    is_native = library.is_built() and config.matmul_backend != "xla"
    widens = saved in ("bfloat16", "float16") if is_native else saved == "bfloat16" and WIDENS_IN_PLACE
    narrow_dtype = jnp.dtype(saved) if config.dtype == "auto" and device.is_cpu and widens else None
    return [Placement(mesh, dtype, config.fp8_cache, narrow_dtype, config.enable_expert_parallel) for mesh in meshes]


def _saved_as(stored: StoredConfig) -> str | None:
    text = stored.section("text_config")
    return stored.get("dtype") or stored.get("torch_dtype") or text.get("dtype") or text.get("torch_dtype")


class MemoryPlan:
    """How a model would use its devices' memory, and the remedies if it does not fit.

    All sizes are for one device, in whichever of these stages has the least room.
    """

    def __init__(
        self,
        architecture: Architecture,
        stages: list[Decoder],
        config: EngineConfig,
        device: Device,
        draft: Architecture | None = None,
    ) -> None:
        self._architecture = architecture
        self.stages = stages
        self._config = config
        self.device = device
        self.model = stages[0]
        self._draft = draft
        self._requested = _requested_capacity(architecture, self.model, config, device, self._max_sequences())
        self.needs = [Needs.of(stage, self._requested, device) for stage in stages]
        if drafter := draft and draft.declare(self.model.placement):
            self.needs[0] = self.needs[0].beside(Needs.of(drafter, drafting_capacity(drafter, self._requested), device))
        tightest = min(self.needs, key=lambda needs: needs.pages_within(self.usable_bytes or 0))
        self.weight_bytes, self.working_bytes, self.reserved_bytes, self.page_bytes, _ = tightest
        self.state_bytes = max(needs.state for needs in self.needs)
        self._variants: dict[object, MemoryPlan] = {}

    @cached_property
    def usable_bytes(self) -> int | None:
        if (memory := self.device.memory_bytes) is None:
            return None
        if self.device.is_cpu:
            return memory // self._sharers
        config = self._config
        # As in vLLM, a cache whose size is given is not held to gpu_memory_utilization.
        share = 1 if config.num_gpu_blocks_override or config.kv_cache_memory_bytes else config.gpu_memory_utilization
        return min(int(memory * share), memory if self.device.free_bytes is None else self.device.free_bytes)

    @cached_property
    def state_slots(self) -> int:
        """The recurrent states: one for each sequence and draft token, and snapshots, in up to half of the cache."""
        if not self.state_bytes:
            return 0
        requested = self._requested
        drafts = requested.verified_tokens if requested.max_draft_tokens else 0
        with_snapshots = max(2 * requested.max_sequences, _FEWEST_STATES_WANTED)
        wanted = (with_snapshots if self._config.enable_prefix_caching else requested.max_sequences) + drafts
        # A context that the user asked for comes before them.
        context_bytes = (
            requested.pages_for(requested.max_model_len) * self.page_bytes if self._config.max_model_len else 0
        )
        limits = [self._spare_bytes, self._config.kv_cache_memory_bytes or self._default_cache_bytes]
        room = [min(limit // 2, limit - context_bytes) for limit in limits if limit is not None]
        # A sequence that starts from a snapshot needs two.
        return max(min([wanted, *(size // self.state_bytes for size in room)]), 2)

    @cached_property
    def num_pages(self) -> int:
        if self._given_pages is not None:
            return self._given_pages
        if (requested := self._requested).whole_prompts:
            # An encoder holds pages only for one step. The scheduler keeps one spare for each sequence.
            one_step = cdiv(requested.max_step_tokens, requested.page_size) + 2 * requested.max_sequences
            return one_step if self._spare_pages is None else min(one_step, self._spare_pages)
        if self._spare_pages is None:
            raise ValueError("JAX's allocator does not report this GPU's memory; set kv_cache_memory_bytes")
        if self._default_cache_bytes:
            requested = self._requested
            all_at_full_length = (
                requested.max_sequences * len(requested.windows) * cdiv(requested.max_model_len, requested.page_size)
            )
            default = self._pages_in(self._default_cache_bytes)
            return min(self._spare_pages, default, all_at_full_length)
        # The page count is part of every program: a small change in free memory should not cause a recompile.
        rounded = self._spare_pages - self._spare_pages % 64
        return rounded if rounded >= requested.pages_for(requested.max_model_len) else self._spare_pages

    @cached_property
    def capacity(self) -> Capacity:
        """The engine's capacity, with the context lowered to what the KV cache holds."""
        capacity = replace(self._requested, num_pages=self.num_pages, state_slots=self.state_slots)
        if self.state_slots:
            # The rest are for snapshots, which running sequences would otherwise crowd out.
            running = self.state_slots * 3 // 4 if self._config.enable_prefix_caching else self.state_slots
            capacity = replace(capacity, max_sequences=min(capacity.max_sequences, running))
        return replace(capacity, max_model_len=capacity.longest_sequence(capacity.max_model_len))

    @property
    def loads(self) -> bool:
        """Whether the weights, the working memory and the cache all have room."""
        return self._spare_pages is None or self._spare_pages >= max(self.num_pages, 1)

    @property
    def holds_context(self) -> bool:
        return self.loads and self.capacity.max_model_len == self._requested.max_model_len

    @property
    def fits(self) -> bool:
        """Whether the engine would start. It may lower a context that the user did not ask for."""
        return self.holds_context or (self.loads and self.capacity.max_model_len > 0 and not self._config.max_model_len)

    def require_fit(self) -> None:
        if not self.fits:
            raise ValueError(self.shortfall)

    def settle(self) -> Capacity:
        """Returns the capacity, with a warning if the context was lowered. Raises if the model does not fit."""
        self.require_fit()
        if not self.holds_context:
            logger.warning("Lowering max_model_len: %s.", self.shortfall)
        return self.capacity

    @cached_property
    def shortfall(self) -> str:
        """What is lacking, in numbers, and the remedies."""
        if self.loads:
            tokens = self.capacity.max_model_len
            context = self._requested.max_model_len
            problem = f"the KV cache holds {tokens:,} tokens, fewer than the context of {context:,}"
            remedies = self._cache_remedies()
            if tokens and self._config.max_model_len:
                remedies.insert(0, "lower max_model_len")
        else:
            needs = f"{_gib(self.weight_bytes)} for weights"
            remedies = self._memory_remedies(whole_context=bool(self._config.max_model_len))
            if self._given_pages:
                needs += f", {_gib(self._given_pages * self.page_bytes)} for its cache"
            if self._given_pages and self._spare_pages:
                remedies.insert(0, "ask for a smaller cache")
            needs += f" and {_gib(self.working_bytes + self.reserved_bytes)} to work in"
            problem = f"the model does not fit: each device needs {needs}, and may use {_gib(self.usable_bytes or 0)}"
        return f"{problem}; {', or '.join(remedies) or 'use devices with more memory'}"

    def smallest_mesh(self, *, whole_context: bool) -> int | None:
        """The fewest such devices on which the model loads, or has room for its whole context."""
        # A larger mesh divides the weights at best evenly. The devices of a CPU mesh share one memory.
        least = self._with(size=1).weight_bytes / max(self.usable_bytes or math.inf, 1)
        sizes = [1] if self.device.is_cpu else [size for size in _MESH_SIZES if size >= least]
        return next((size for size in sizes if self._with(size=size)._works(whole_context)), None)

    def _max_sequences(self) -> int:
        """`max_num_seqs` or its default. A large card takes more only if its cache can spare the working memory."""
        if self._config.max_num_seqs:
            return self._config.max_num_seqs
        if self.device.is_cpu:
            return 64
        memory = self.device.memory_bytes
        if memory and memory < _SMALL_CARD_BYTES:
            return 128
        if memory and memory > _LARGE_CARD_BYTES:
            config = replace(self._config, max_num_seqs=512)
            larger = MemoryPlan(self._architecture, self.stages, config, self.device, self._draft)
            if larger.holds_context and larger.capacity.cache_tokens >= 512 * _SHORT_SEQUENCE_TOKENS:
                return 512
        return 256

    def _works(self, whole_context: bool) -> bool:
        return self.holds_context if whole_context else self.loads and self.capacity.max_model_len > 0

    def _with(self, size: int | None = None, dtype: str | None = None, *, fp8: bool = False) -> "MemoryPlan":
        key = size or self.model.placement.mesh.size, jnp.dtype(dtype or self.model.placement.dtype), fp8
        if key not in self._variants:
            architecture = self._architecture.quantized() if fp8 else self._architecture
            placements = [
                replace(self.model.placement, mesh=abstract_mesh(key[0]), dtype=key[1])
            ] * self._config.pipeline_parallel_size
            stages = architecture.declare_stages(placements, self._config.pipeline_layers)
            self._variants[key] = MemoryPlan(architecture, stages, self._config, self.device, self._draft)
        return self._variants[key]

    @property
    def _sharers(self) -> int:
        """How many of the mesh's devices share one memory, as a CPU's do."""
        layout = self._config.layout
        return max(layout.host_devices * self.model.placement.mesh.size // layout.tensor, 1)

    @property
    def _given_pages(self) -> int | None:
        given_bytes = self._config.kv_cache_memory_bytes
        return self._config.num_gpu_blocks_override or (
            given_bytes and self._pages_in(given_bytes, max(needs.page for needs in self.needs))
        )

    @property
    def _default_cache_bytes(self) -> int | None:
        return _CPU_CACHE_BYTES // self._sharers if self.device.is_cpu else None

    @property
    def _spare_bytes(self) -> int | None:
        if self.usable_bytes is None:
            return None
        return self.usable_bytes - self.weight_bytes - self.working_bytes - self.reserved_bytes

    @property
    def _spare_pages(self) -> int | None:
        return None if self._spare_bytes is None else self._pages_in(self._spare_bytes)

    def _pages_in(self, cache_bytes: int, page_bytes: int | None = None) -> int:
        """The pages that a cache of this size holds beside the recurrent states."""
        return max(cache_bytes - self.state_slots * self.state_bytes, 0) // (page_bytes or self.page_bytes)

    def _cache_remedies(self) -> list[str]:
        if self._config.num_gpu_blocks_override:
            return ["raise num_gpu_blocks_override"]
        if self._config.kv_cache_memory_bytes:
            return ["raise kv_cache_memory_bytes"]
        if self.device.is_cpu and self.num_pages != self._spare_pages:
            return ["set kv_cache_memory_bytes above its default of 2 GiB"]
        return self._memory_remedies(whole_context=True)

    def _memory_remedies(self, *, whole_context: bool) -> list[str]:
        """The changes of settings that would each be enough."""
        fuller = replace(self._config, gpu_memory_utilization=_FULLEST)
        # This process's allocator has already taken its share.
        idle = MemoryPlan(self._architecture, self.stages, fuller, replace(self.device, free_bytes=None), self._draft)
        remedy = f"raise gpu_memory_utilization to {_FULLEST}"
        plans = {remedy if self.device.free_bytes is None else f"{remedy} in a fresh process": idle}
        usual = replace(self._config, max_num_seqs=None, max_num_batched_tokens=None)
        plans["lower max_num_seqs and max_num_batched_tokens"] = MemoryPlan(
            self._architecture, self.stages, usual, self.device, self._draft
        )
        if not self._architecture.quantization:
            plans["set quantization to fp8"] = self._with(fp8=True)
        if self.model.placement.dtype.itemsize > 2:
            plans["set dtype to bfloat16"] = self._with(dtype="bfloat16")
        if size := self.smallest_mesh(whole_context=whole_context):
            plans[f"set tensor_parallel_size to {size}"] = self._with(size=size)
        return [remedy for remedy, plan in reversed(plans.items()) if plan._works(whole_context)]


def _gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB"


def _requested_capacity(
    architecture: Architecture, model: Decoder, config: EngineConfig, device: Device, max_sequences: int
) -> Capacity:
    max_step_tokens = config.max_num_batched_tokens or max(512 if device.is_cpu else 2048, max_sequences)
    longest = model.config.max_positions
    pooler = model.config.pooler
    if pooler and (config.enable_lora or config.speculation):
        raise ValueError("enable_lora and speculative_config do not work with a model that embeds or classifies")
    max_model_len = config.max_model_len or min(longest, (pooler and pooler.usual_length) or longest)
    if max_model_len > longest:
        raise ValueError(f"max_model_len is {max_model_len:,}, but the model's context is {longest:,} tokens")
    if model.config.is_encoder:
        usual = _ENCODER_CPU_STEP_TOKENS if device.is_cpu else _ENCODER_GPU_STEP_TOKENS
        max_step_tokens = max(config.max_num_batched_tokens or usual, max_model_len)
    max_sequences = min(max_sequences, max_step_tokens)
    ropes = model.config.ropes
    short_context = max(rope.short.max_positions if rope.short else 0 for rope in ropes)
    capacity = Capacity(0, config.block_size, max_model_len, max_sequences, max_step_tokens, model.cache_layout.windows)
    capacity = replace(
        capacity,
        stages=config.pipeline_parallel_size,
        copied_pages=_copied_pages(model, config),
        cheap_tokens=8 if device.is_cpu else 128,
        max_draft_tokens=config.speculation.num_speculative_tokens if config.speculation else 0,
        adapter_slots=config.max_loras * config.enable_lora,
        adapter_rank=config.max_lora_rank * config.enable_lora,
        on_gpu=not device.is_cpu,
        has_experts=model.config.has_experts,
        has_mrope=bool(architecture.loaded_vision) and any(rope.axes for rope in ropes),
        short_context=short_context if short_context < max_model_len else 0,
        pools=bool(pooler),
        computes_every_token=model.config.is_encoder or bool(pooler and pooler.reads_every_token),
        whole_prompts=model.config.is_encoder,
        has_draft_head=model.draft_head is not None,
    )
    if capacity.has_draft_head and None not in capacity.windows:
        raise ValueError("a speculation head needs a model that has a layer of full attention")
    if architecture.loaded_vision is None:
        return capacity
    tiling = architecture.loaded_vision.tiling
    image_tiles = tiling.max_tiles
    if tiling.encodes_whole:
        image_tiles = min(image_tiles, cdiv(max_model_len, tiling.tile_features))
        capacity = replace(capacity, whole_image_tiles=image_tiles)
    mixers = (layer.mixer for layer in model.config.layers)
    if any(isinstance(mixer, AttentionConfig) and mixer.params.bidirectional_images for mixer in mixers):
        image_tokens = image_tiles * tiling.tile_features
        max_step_tokens = max(max_step_tokens, image_tokens + max_sequences)
        capacity = replace(capacity, whole_image_tokens=image_tokens, max_step_tokens=max_step_tokens)
    # A row of an image crosses several tiles, which a step must be able to hold together.
    tiles = image_tiles + max_step_tokens // tiling.tile_features
    return replace(capacity, tile_features=tiling.tile_features, max_step_tiles=tiles)


def _copied_pages(model: Decoder, config: EngineConfig) -> int:
    if not config.copies_pages:
        return 0
    if model.config.pooler or not model.cache_layout.can_roll_back:
        raise ValueError(
            "kv_offloading_size and kv_transfer_config do not work with recurrent layers, nor with a model that "
            "embeds or classifies"
        )
    return min(max(_COPY_BYTES // whole_page_bytes(model, config.block_size), 1), _MOST_COPIED_PAGES)
