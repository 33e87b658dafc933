"""Lowers and compiles programs, with the XLA options for their devices."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from meshserve.kernels_pallas.tuning_table import CardTuning, tuning_for
from meshserve.sharding.mesh import platform

# LLVM would leave half of an AVX-512 register unused.
CPU_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
# A compile option can only replace XLA's list of what goes in CUDA graphs, so this repeats the defaults.
_GRAPHS_WITH_COLLECTIVES = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,COLLECTIVES" + (
    ",COLLECTIVES_KERNEL" if jax.__version_info__ >= (0, 12) else ""
)


def lower(function: Callable[..., Any], state: Any, *arguments: Any, gives: Any) -> Lowered:
    """Lowers a function whose first argument is donated. The results are sharded as those in `gives` are."""
    placed = jax.tree.map(lambda leaf: leaf.sharding, gives)
    return jax.jit(function, donate_argnums=0, out_shardings=placed).lower(state, *arguments)


def compile_for(mesh: Mesh, lowered: Lowered) -> Compiled:
    options = CPU_OPTIONS if platform(mesh) == "cpu" else gpu_options(tuning_for(mesh.devices.flat[0].device_kind))
    return lowered.compile(unless_set(options))


def gpu_options(tuning: CardTuning) -> dict[str, Any]:
    # cuBLAS adds the residual itself. XLA's own matmuls leave split sums for further kernels, and must be autotuned.
    options: dict[str, Any] = {"xla_gpu_enable_triton_gemm": tuning.triton_matmuls}
    # To join two matmuls of one input, XLA would copy both weights at every step.
    options["xla_gpu_dot_merger_threshold_mb"] = 0
    # This would hand a kernel a slice of the packed batch in place, and Mosaic refuses a misaligned buffer.
    options["xla_gpu_enable_dynamic_slice_fusion"] = False
    if tuning.stable_temporaries:
        options["xla_gpu_command_buffer_update_mode"] = "SKIP_TEMP"
    # Opt-in, because captured collectives are reported to hang or slow down on some machines.
    if tuning.collectives_in_graphs:
        options["xla_gpu_enable_command_buffer"] = _GRAPHS_WITH_COLLECTIVES
    return options


def unless_set(options: dict[str, Any]) -> dict[str, Any]:
    """Drops the options that the user's XLA_FLAGS sets, which these would override."""
    flags = os.getenv("XLA_FLAGS", "").strip()
    if flags and not flags.startswith("--") and os.path.isfile(flags):
        flags = Path(flags).read_text()  # XLA also takes the name of a file of flags.
    given = set(re.findall(r"--(\w+)", flags))
    return {name: value for name, value in options.items() if name not in given}
