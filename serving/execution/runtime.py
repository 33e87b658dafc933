"""Process-wide JAX settings. Whatever the user has set stays as it is."""

import os
from pathlib import Path

import jax
from jax._src import xla_bridge
from jax.experimental.compilation_cache import compilation_cache

_MEMORY_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_JAX_DEFAULT_SHARE, _JAX_DEFAULT_SECONDS = 0.75, 1.0


def configure_jax(tensor_parallel_size: int, gpu_memory_utilization: float) -> None:
    if not xla_bridge.backends_are_initialized():
        _configure_devices(tensor_parallel_size, gpu_memory_utilization)
    _configure_compilation_cache()


def _configure_devices(tensor_parallel_size: int, gpu_memory_utilization: float) -> None:
    if not any(name in os.environ for name in _MEMORY_FRACTION_VARIABLES):
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(gpu_memory_utilization)

    counts_cpus = jax.config.jax_num_cpu_devices > 0 or "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if tensor_parallel_size > 1 and not counts_cpus:
        jax.config.update("jax_num_cpu_devices", tensor_parallel_size)


def _configure_compilation_cache() -> None:
    if jax.config.jax_compilation_cache_dir is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "meshserve" / "xla"))
        # JAX decides at its first compile whether there is a cache.
        compilation_cache.reset_cache()
    if jax.config.jax_persistent_cache_min_compile_time_secs == _JAX_DEFAULT_SECONDS:
        # Most of the programs are small, and together they would be most of a warm start.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def allocator_share() -> float:
    """The share of a GPU's memory that JAX may allocate."""
    return next(
        (float(os.environ[name]) for name in _MEMORY_FRACTION_VARIABLES if name in os.environ), _JAX_DEFAULT_SHARE
    )
