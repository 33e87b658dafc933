import os
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from meshserve.sharding.mesh import platform

# What XLA puts in CUDA graphs by default, and collectives, without which every all-reduce would end a graph.
_IN_CUDA_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,COLLECTIVES"


def lower(function: Callable[..., Any], state: Any, *arguments: Any, gives: Any) -> Lowered:
    """The first argument is donated, and so updated in place. The results are placed as those in `gives` are."""
    placed = jax.tree.map(lambda leaf: leaf.sharding, gives)
    return jax.jit(function, donate_argnums=0, out_shardings=placed).lower(state, *arguments)


def compile_for(mesh: Mesh, lowered: Lowered) -> Compiled:
    options = {}
    if platform(mesh) != "cpu" and mesh.size > 1 and "xla_gpu_enable_command_buffer" not in os.getenv("XLA_FLAGS", ""):
        options["xla_gpu_enable_command_buffer"] = _IN_CUDA_GRAPHS
    return lowered.compile(options or None)
