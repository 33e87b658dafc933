"""The report of `meshserve plan`: a model's memory, concurrency and highest speed on a mesh, from shapes alone."""

import os
from dataclasses import dataclass, replace

from meshserve.model.loader.architecture import read_architecture
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.engine.memory.devices import CARDS, GIB, Device
from meshserve.serving.engine.memory.drafts import read_drafter
from meshserve.serving.engine.memory.local_devices import describe
from meshserve.serving.engine.memory.needs import weights_read
from meshserve.serving.engine.memory.plan import MemoryPlan, choose_placements
from meshserve.serving.engine.worker.hardware import read_bandwidth
from meshserve.serving.engine.worker.runtime import configure_jax
from meshserve.sharding.mesh import abstract_mesh, build_mesh

# Tokens in a typical request, for the figures on concurrency.
_TYPICAL_LENGTH = 2048


@dataclass(frozen=True)
class PlanReport:
    """What fits on a mesh, and how fast it can go. Its fields are the keys of `--json`.

    Sizes in bytes are for one device of the tightest pipeline stage. The other figures are for the whole mesh.
    """

    model: str
    # "generate" or "pooling". A pooling model decodes nothing, so its tokens a second are zero.
    runner: str
    device: str
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    nnodes: int
    pipeline_layers: list[int]
    dtype: str
    quantization: str | None
    weight_formats: str | None
    fits: bool
    # Why it does not fit, or why the context is lowered.
    shortfall: str | None
    usable_bytes: int | None
    weight_bytes: int
    kv_cache_bytes: int
    # The states of the recurrent layers, for running sequences and for the prefix cache.
    recurrent_state_bytes: int
    working_bytes: int
    reserved_bytes: int
    kv_cache_tokens: int
    max_model_len: int
    longest_context: int
    concurrency_at_max_model_len: int
    typical_length: int
    concurrency_at_typical_length: int
    bandwidth_bytes_per_second: float
    tokens_per_second_one_stream: float
    tokens_per_second_at_typical_length: float
    smallest_mesh: int | None
    smallest_mesh_for_full_context: int | None

    def __str__(self) -> str:
        stored = (
            f"{self.dtype} with {self.weight_formats} weights ({self.quantization})"
            if self.quantization
            else self.dtype
        )
        sizes = {
            "Weights": self.weight_bytes,
            "KV cache": self.kv_cache_bytes,
            **({"Recurrent state": self.recurrent_state_bytes} if self.recurrent_state_bytes else {}),
            "Working memory": self.working_bytes,
            "Reserve": self.reserved_bytes,
            "Usable": self.usable_bytes or 0,
        }
        stages = self.pipeline_parallel_size
        replicas = self.data_parallel_size
        lines = [f"{self.model} on {self.tensor_parallel_size * stages * replicas} x {self.device}, in {stored}"]
        if stages * replicas * self.nnodes > 1:
            lines.append(
                f"{self.nnodes} host(s), {replicas} replica(s), {stages} stage(s) "
                f"of {self.tensor_parallel_size} device(s) with {' + '.join(map(str, self.pipeline_layers))} layers"
            )
        lines += ["", "On each device of the tightest stage:" if stages > 1 else "On each device:"]
        lines += [f"  {name:16}{size / GIB:7.2f} GiB" for name, size in sizes.items()]
        lines.append("")
        if self.fits and self.runner == "pooling":
            lines += [
                f"Longest input:    {self.longest_context:,} tokens",
                f"Concurrency:      {self.concurrency_at_max_model_len:,} of {self.max_model_len:,} tokens",
            ]
        elif self.fits:
            typical = f"of {self.typical_length:,} tokens"
            lines += [
                f"Longest context:  {self.longest_context:,} tokens",
                f"Concurrency:      {self.concurrency_at_max_model_len:,} of {self.max_model_len:,} tokens, "
                f"or {self.concurrency_at_typical_length:,} {typical}",
                f"Tokens a second:  at most {self.tokens_per_second_one_stream:,.0f} for one stream, and "
                f"{self.tokens_per_second_at_typical_length:,.0f} for {self.concurrency_at_typical_length:,} {typical} "
                f"(at {self.bandwidth_bytes_per_second / 1e9:,.0f} GB/s)",
            ]
        lines.append(
            f"Smallest mesh:    {self.smallest_mesh or 'none'} to load, "
            f"{self.smallest_mesh_for_full_context or 'none'} for the full context{' (in each stage)' * (stages > 1)}"
        )
        if self.shortfall:
            lines += ["", f"{'The context is lowered' if self.fits else 'It would be refused'}: {self.shortfall}."]
        return "\n".join(lines)


def plan_report(config: EngineConfig, card: str | None) -> PlanReport:
    """Plans for a card named in `CARDS`, or with None for this machine's devices."""
    folder = config.open_folder(config_only=True)
    draft_folder = config.open_draft_folder(config_only=True)
    architecture, draft = read_drafter(config, draft_folder, read_architecture(folder, config.quantization))
    device = CARDS[card] if card else _this_machine(config)
    size = config.tensor_parallel_size
    meshes = [abstract_mesh(size)] * config.pipeline_parallel_size
    placements = choose_placements(meshes, config, architecture, folder.config, device)
    stages = architecture.declare_stages(placements, config.pipeline_layers)
    replicas = config.data_parallel_size
    plan = MemoryPlan(architecture, stages, config, device, draft)
    capacity = plan.capacity

    def concurrency(length: int) -> int:
        if not plan.fits:
            return 0
        if capacity.whole_prompts:
            return min(capacity.max_step_tokens // length, capacity.max_sequences)
        return min(capacity.num_pages // capacity.pages_for(length, decoding=True), capacity.max_sequences)

    typical_length = min(_TYPICAL_LENGTH, capacity.max_model_len)
    streams = concurrency(typical_length)
    # One stream passes the stages in turn. Many are shared among them, and the slowest sets the pace.
    batch = streams / len(stages)
    pages_read = batch * capacity.pages_for(typical_length, decoding=True)
    slowest = max(
        # A recurrent state is read and written.
        weights_read(stage, batch) + pages_read * needs.page + 2 * batch * needs.state
        for stage, needs in zip(stages, plan.needs, strict=True)
    )
    assert device.bytes_per_second
    decoding_bandwidth = device.bytes_per_second if plan.fits and not capacity.pools else 0
    return PlanReport(
        model=config.model,
        runner="pooling" if capacity.pools else "generate",
        device=device.name,
        tensor_parallel_size=size,
        pipeline_parallel_size=len(stages),
        data_parallel_size=replicas,
        nnodes=config.nnodes,
        pipeline_layers=[len(stage.span) for stage in stages],
        dtype=placements[0].dtype.name,
        quantization="fp8" if architecture.quantizes else getattr(architecture.quantization, "method", None),
        weight_formats=architecture.quantization.formats if architecture.quantization else None,
        fits=plan.fits,
        shortfall=None if plan.holds_context else plan.shortfall,
        usable_bytes=plan.usable_bytes,
        weight_bytes=plan.weight_bytes,
        kv_cache_bytes=capacity.num_pages * plan.page_bytes,
        recurrent_state_bytes=capacity.state_slots * plan.state_bytes,
        working_bytes=plan.working_bytes,
        reserved_bytes=plan.reserved_bytes,
        kv_cache_tokens=replicas * capacity.cache_tokens,
        max_model_len=capacity.max_model_len,
        longest_context=capacity.longest_sequence(architecture.config.max_positions),
        concurrency_at_max_model_len=replicas * concurrency(capacity.max_model_len),
        typical_length=typical_length,
        concurrency_at_typical_length=replicas * streams,
        bandwidth_bytes_per_second=device.bytes_per_second,
        tokens_per_second_one_stream=decoding_bandwidth / sum(weights_read(stage, 1) for stage in stages),
        tokens_per_second_at_typical_length=replicas * batch * decoding_bandwidth / slowest,
        smallest_mesh=plan.smallest_mesh(whole_context=False),
        smallest_mesh_for_full_context=plan.smallest_mesh(whole_context=True),
    )


def _this_machine(config: EngineConfig) -> Device:
    # A server may be using the GPUs.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    count = config.layout.host_devices
    configure_jax(count, config.gpu_memory_utilization)
    device = describe(build_mesh(count).local_devices)
    # The devices of a CPU mesh share one processor.
    sharers = count if device.is_cpu else 1
    return replace(device, bytes_per_second=device.bytes_per_second or read_bandwidth() / sharers)
