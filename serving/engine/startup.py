"""Starts an engine: from the user's arguments to a model on the mesh, and then the loop that serves it."""

import itertools
import json
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, NamedTuple

from jax.profiler import TraceAnnotation

from meshserve.kernels_pallas.attention.interface import PagedAttention
from meshserve.model.checkpoints.checkpoint import open_checkpoint
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.manifest import checksum
from meshserve.model.checkpoints.readers import Readers
from meshserve.model.loader.architecture import Architecture, read_architecture
from meshserve.model.loader.dummy import random_weights
from meshserve.model.loader.eagle3_tensors import with_eagle3_tensors
from meshserve.model.loader.loading import load_weights
from meshserve.model.loader.lora import adaptable_shapes
from meshserve.model.loader.sources import Source, find_sources, sample_digest, untie_if_different
from meshserve.model.text.decoder import Decoder
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.engine.core import Engine
from meshserve.serving.engine.kv_connector import HostConnector
from meshserve.serving.engine.memory.devices import GIB, Device
from meshserve.serving.engine.memory.drafts import drafting_capacity, read_drafter
from meshserve.serving.engine.memory.local_devices import describe
from meshserve.serving.engine.memory.needs import bytes_per_device, encoder_batch
from meshserve.serving.engine.memory.plan import MemoryPlan, choose_placements
from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.worker.buckets import Buckets
from meshserve.serving.engine.worker.executor import Executor
from meshserve.serving.engine.worker.interconnect import log_interconnect_cost, step_all_reduce_timer
from meshserve.serving.engine.worker.kernels import choose_kernels, open_self_check, runs_natively
from meshserve.serving.engine.worker.model_runner import ModelRunner
from meshserve.serving.engine.worker.pipeline_transfer import PipelineTransfer
from meshserve.serving.engine.worker.runtime import start_jax
from meshserve.serving.engine.worker.shapes import StageSpec
from meshserve.serving.engine.worker.updates import WeightUpdates
from meshserve.serving.engine.worker.worker import Worker
from meshserve.serving.protocol.engine_messages import AdaptableWeights, EngineInfo, StepReport
from meshserve.serving.transport.process_group import ProcessGroup
from meshserve.serving.transport.tls import cluster_context
from meshserve.serving.util.progress import CHECKING, COMPILING, LOADING
from meshserve.sharding.mesh import stage_meshes

logger = logging.getLogger(__name__)


class _IndexedModel(NamedTuple):
    """A model whose checkpoint has been indexed, and not yet read."""

    architecture: Architecture
    # Every stage, and the sources of those that are on this process's devices. None for random weights.
    declared: list[Decoder]
    sources: list[list[Source]] | None
    # Of a sample of the weights, where other ranks or replicas must have the same.
    digest: str = "at random"


def run_engine(
    config: EngineConfig,
    folder: ModelFolder,
    process_group: ProcessGroup,
    commands: SimpleQueue[Any],
    *,
    on_ready: Callable[[ModelRunner, EngineInfo], object],
    report: Callable[[StepReport], object],
    warm: bool = False,
) -> None:
    """Runs one rank, on a thread or in a process of its own. The first rank serves until it is shut down.

    The others run the steps that it broadcasts. With `warm`, every program is compiled before `on_ready` is called.
    """
    runner, info = start_runner(config, folder, process_group, warm=warm)
    connector = None if process_group.index else _connector(config, runner, info, process_group, commands)
    process_group.progress.enter(None)
    try:
        on_ready(runner, info)
        if process_group.index:
            runner.executor.follow()
        Engine(runner, config, commands, TraceAnnotation, connector).run(report, process_group.progress)
    finally:
        if connector:
            connector.close()


def _connector(
    config: EngineConfig, runner: ModelRunner, info: EngineInfo, process_group: ProcessGroup, commands: SimpleQueue[Any]
) -> HostConnector | None:
    if not runner.page_format:
        return None
    connector = HostConnector(runner.executor, runner.page_format, runner.capacity, info.host_pages, commands.put)
    if (transfer := config.kv_transfer) and transfer.produces:
        port = transfer.port and transfer.port + config.layout.replica_of(process_group.rank)
        connector.serve(transfer.host or process_group.address or "127.0.0.1", port)
    return connector


def start_runner(
    config: EngineConfig, folder: ModelFolder, process_group: ProcessGroup, *, warm: bool = False
) -> tuple[ModelRunner, EngineInfo]:
    """Loads the model onto the mesh. Every rank of a replica calls it. Bad settings fail before the first long wait."""
    architecture = read_architecture(folder, config.quantization)
    if config.kv_transfer:
        # So that bad certificates fail now, and not at the first transfer.
        cluster_context(accepted=True)
    progress = process_group.progress
    draft_folder = config.open_draft_folder()
    architecture, draft_architecture = read_drafter(config, draft_folder, architecture)
    start_jax(config, process_group)
    meshes = stage_meshes(config.layout)
    own_devices = [device for mesh in meshes for device in mesh.local_devices]
    device = describe(own_devices)
    placements = choose_placements(meshes, config, architecture, folder.config, device)
    dtype = placements[0].dtype
    narrow_dtype = placements[0].narrow_dtype
    process_group.require_same("dtype", dtype.name if narrow_dtype is None else f"{dtype} from {narrow_dtype} weights")
    declared = architecture.declare_stages(placements, config.pipeline_layers)
    MemoryPlan(architecture, _own(declared), config, device, draft_architecture).require_fit()
    adaptable = {name: shape for model in declared for name, shape in adaptable_shapes(model).items()}
    if config.enable_lora and not process_group.rank:
        process_group.to_coordinator(AdaptableWeights(adaptable, dtype.name))

    progress.enter(LOADING)
    with Readers(config.load_timeout, progress.meter) as readers:
        expected = _IndexedModel(architecture, declared, None)
        head_folder = None if draft_architecture else draft_folder
        served = _find(expected, folder, "weights", config, readers, process_group, head_folder)
        draft = None
        if draft_folder and draft_architecture:
            expected = _IndexedModel(draft_architecture, draft_architecture.declare_stages(placements), None)
            draft = _find(expected, draft_folder, "draft's weights", config, readers, process_group)
        plan = MemoryPlan(served.architecture, _own(served.declared), config, device, draft and draft.architecture)
        capacity = _agreed_capacity(plan, process_group)
        # JAX takes its share of a card at its first allocation. Up to here there is none, so the check has room.
        with progress.during(CHECKING), open_self_check(own_devices[0], process_group) as self_check:
            attention = choose_kernels(served.declared, capacity, config, self_check)
            draft_attention = draft and choose_kernels(draft.declared, capacity, config, self_check)
        capacity = replace(capacity, native_kernels=runs_natively(served.declared))
        _time_interconnect(_own(declared)[0], device, process_group)
        started = time.monotonic()
        runner = _load(served, attention, capacity, config, readers, process_group)
        if draft and draft_attention:
            own_capacity = drafting_capacity(draft.declared[0], capacity)
            runner.draft = _load(draft, draft_attention, own_capacity, config, readers, process_group)
            runner.executor.draft = runner.draft.executor
            runner.draft.executor.is_draft = True

    stage = max(runner.executor.workers, key=lambda stage: bytes_per_device(stage.weights))
    weight_bytes, cache_bytes = map(bytes_per_device, (stage.weights, stage.state.model.caches))
    logger.info(
        "Loaded %s in %.1f s, as %s on %d x %s. On each: %.2f GiB of weights, %.2f GiB of KV cache (%s tokens).",
        config.model, time.monotonic() - started, dtype, len(own_devices), device.name,
        weight_bytes / GIB, cache_bytes / GIB, f"{capacity.cache_tokens:,}",
    )  # fmt: skip
    runner.executor.prepare(warm=warm)
    host_pages = 0
    if config.copies_pages:
        runner.page_format = stage.page_format(_model_digest(served, config, folder, dtype.name))
        host_pages = int((config.kv_offloading_size or 0) * GIB) // runner.page_format.page_bytes
    return runner, EngineInfo(
        vocab_size=architecture.config.vocab_size,
        max_model_len=capacity.max_model_len,
        dtype=dtype.name,
        device_kind=device.name,
        tensor_parallel_size=config.tensor_parallel_size,
        attention=attention.name,
        num_pages=capacity.num_pages,
        page_size=capacity.page_size,
        weight_bytes=weight_bytes,
        cache_bytes=cache_bytes,
        host_pages=host_pages,
        adaptable=adaptable,
    )


def _model_digest(served: _IndexedModel, config: EngineConfig, folder: ModelFolder, dtype: str) -> str:
    """A hash of all that the numbers in a KV page depend on, besides its tokens."""
    stored = {
        key: value for key, value in folder.config.items() if key not in ("_name_or_path", "transformers_version")
    }
    return checksum(json.dumps([served.digest, stored, served.architecture.quantizes, dtype], sort_keys=True).encode())


def _own(stages: list[Decoder]) -> list[Decoder]:
    return [stage for stage in stages if stage.placement.mesh.local_devices]


def _time_interconnect(model: Decoder, device: Device, process_group: ProcessGroup) -> None:
    """Times an all-reduce. That also opens the mesh's connections, before loading sets the ranks apart."""
    mesh = model.placement.mesh
    progress = process_group.progress
    # The devices of one CPU process have no interconnect between them.
    if mesh.is_multi_process or (mesh.size > 1 and not device.is_cpu):
        with progress.during(COMPILING):
            timer = step_all_reduce_timer(model)
        process_group.all_gather(None)
        with progress.during("timing the link"):
            log_interconnect_cost(model, device, timer())


def _agreed_capacity(plan: MemoryPlan, process_group: ProcessGroup) -> Capacity:
    """The smallest capacity of any rank, since every device of a replica holds a part of each page."""
    own = plan.settle()
    sizes = own.num_pages, own.state_slots, own.max_model_len, own.max_sequences
    # A stage with no recurrent layer asks for no states.
    pages, slots, length, sequences = (
        min(filter(None, by_rank), default=0) for by_rank in zip(*process_group.all_gather([*sizes]), strict=True)
    )
    return replace(own, num_pages=pages, state_slots=slots, max_model_len=length, max_sequences=sequences)


def _find(
    expected: _IndexedModel,
    folder: ModelFolder,
    name: str,
    config: EngineConfig,
    readers: Readers,
    process_group: ProcessGroup,
    head_folder: ModelFolder | None = None,
) -> _IndexedModel:
    if config.load_format == "dummy":
        return expected
    checkpoint = expected.architecture.open_checkpoint(folder, config.load_format, readers)
    declared = expected.declared
    has_peers = len(config.layout.ranks) > 1
    digest = sample_digest(checkpoint, readers) if has_peers or config.kv_transfer else ""
    if has_peers:
        process_group.require_same(f"a sample of the {name}", digest)
    architecture = untie_if_different(expected.architecture, checkpoint, readers)
    placement = declared[0].placement
    if head_folder:
        head = open_checkpoint(head_folder, "auto", readers)
        architecture, checkpoint = with_eagle3_tensors(architecture, checkpoint, head, readers)
    types_depend_on_it = architecture.quantization or placement.fp8_cache or placement.narrow_dtype is not None
    if architecture is not expected.architecture or types_depend_on_it:
        declared = [architecture.declare(stage.placement, checkpoint, stage.span) for stage in declared]
    return _IndexedModel(
        architecture, declared, [find_sources(model, architecture, checkpoint) for model in _own(declared)], digest
    )


def _load(
    indexed: _IndexedModel,
    attention: PagedAttention,
    capacity: Capacity,
    config: EngineConfig,
    readers: Readers,
    process_group: ProcessGroup,
) -> ModelRunner:
    architecture, declared, sources, _ = indexed
    models = [
        random_weights(model, config.seed or 0) if sources is None else load_weights(model, sources[number], readers)
        for number, model in enumerate(_own(declared))
    ]
    buckets = Buckets(capacity, encoder_batch(declared[0], capacity))
    loaded = iter(models)
    workers = [
        Worker(next(loaded), StageSpec.of(shapes, attention, capacity, config.max_logprobs), process_group.progress)
        if shapes.placement.mesh.local_devices
        else None
        for shapes in declared
    ]
    meshes = [stage.placement.mesh for stage in declared]
    width = architecture.config.hidden_size
    transfers = [PipelineTransfer(*ends, width, declared[0].placement.dtype) for ends in itertools.pairwise(meshes)]
    reporter = meshes[-1].devices.flat[0].process_index if process_group.size > 1 else 0
    updates = WeightUpdates(config, architecture, _own(declared))
    return ModelRunner(
        architecture, capacity, buckets, Executor(workers, transfers, buckets, process_group, reporter, updates)
    )
