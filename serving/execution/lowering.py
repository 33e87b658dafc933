import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from meshserve.sharding.mesh import platform

# LLVM would leave half of an AVX-512 register unused.
CPU_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
GPU_OPTIONS: dict[str, Any] = {
    # cuBLAS adds the residual itself. XLA's own products leave split sums for further kernels, and must be tuned.
    "xla_gpu_enable_triton_gemm": False,
    # What XLA puts in CUDA graphs by default, and collectives, without which every all-reduce would end a graph.
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,COLLECTIVES"
    ),
}


def lower(function: Callable[..., Any], state: Any, *arguments: Any, gives: Any) -> Lowered:
    """The first argument is donated, and so updated in place. The results are placed as those in `gives` are."""
    placed = jax.tree.map(lambda leaf: leaf.sharding, gives)
    return jax.jit(function, donate_argnums=0, out_shardings=placed).lower(state, *arguments)


def compile_for(mesh: Mesh, lowered: Lowered) -> Compiled:
    return lowered.compile(unless_set(CPU_OPTIONS if platform(mesh) == "cpu" else GPU_OPTIONS))


def unless_set(options: dict[str, Any]) -> dict[str, Any]:
    """Less those that the user's XLA_FLAGS sets, which these would override."""
    flags = os.getenv("XLA_FLAGS", "").strip()
    if flags and not flags.startswith("--") and os.path.isfile(flags):
        flags = Path(flags).read_text()  # XLA also takes the name of a file of flags.
    given = set(re.findall(r"--(\w+)", flags))
    return {name: value for name, value in options.items() if name not in given}
