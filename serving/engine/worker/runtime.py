"""Process-wide JAX settings. Whatever the user has set stays as it is."""

import logging
import os
from pathlib import Path

import jax

from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.engine.memory.local_devices import MEMORY_FRACTION_VARIABLES
from meshserve.serving.engine.worker import compilation_cache
from meshserve.serving.transport.channel import unused_port
from meshserve.serving.transport.process_group import ProcessGroup
from meshserve.serving.util.progress import Progress
from meshserve.sharding import hosts

logger = logging.getLogger(__name__)

UNUSED_GPU_REMEDY = "install meshserve[cuda13], or [cuda12] for a driver before 580, and check nvidia-smi"
NVIDIA_CARDS = Path("/proc/driver/nvidia/gpus")


def _count_compile(event: str, seconds: float, **_: object) -> None:
    Progress.programs_compiled += event.endswith("backend_compile_duration")


jax.monitoring.register_event_duration_secs_listener(_count_compile)  # type: ignore[arg-type]


def start_jax(config: EngineConfig, process_group: ProcessGroup, *, every_device: bool = False) -> None:
    layout = config.layout
    configure_jax(layout.rank_devices, config.gpu_memory_utilization)
    if len(layout.ranks) > 1 and not every_device:
        hosts.use_only(layout.devices_of(process_group.rank))
    if process_group.size > 1:
        leader = process_group.leader_address, process_group.all_gather(unused_port(process_group.address))[0]
        with process_group.progress.during("connecting JAX between the hosts"):
            hosts.join(leader, process_group.address, process_group.index, process_group.size)
    if count := unused_gpus():
        logger.warning(
            "THIS HOST HAS %d NVIDIA GPU(S), BUT JAX RUNS ON THE CPU. To use them, %s.", count, UNUSED_GPU_REMEDY
        )


def unused_gpus() -> int:
    """How many NVIDIA GPUs this host has while JAX runs on the CPU. Zero if the CPU was asked for."""
    asked = jax.config.jax_platforms == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return 0 if asked or jax.default_backend() != "cpu" else len(list(NVIDIA_CARDS.glob("*")))


def configure_jax(devices: int, gpu_memory_utilization: float) -> None:
    if not hosts.has_started():
        _configure_devices(devices, gpu_memory_utilization)
    compilation_cache.configure()


def _configure_devices(devices: int, gpu_memory_utilization: float) -> None:
    if not any(name in os.environ for name in MEMORY_FRACTION_VARIABLES):
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(gpu_memory_utilization)

    counts_cpus = jax.config.jax_num_cpu_devices > 0 or "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if devices > 1 and not counts_cpus:
        jax.config.update("jax_num_cpu_devices", devices)


def trace(folder: str | None) -> None:
    """Starts a profile, or with no folder ends it."""
    if folder is None:
        jax.profiler.stop_trace()
        return
    # JAX would find out only at the end that it cannot write there.
    os.makedirs(folder, exist_ok=True)
    options = jax.profiler.ProfileOptions()
    # Tracing every Python call would slow the host tenfold.
    options.python_tracer_level = 0
    jax.profiler.start_trace(folder, profiler_options=options)
