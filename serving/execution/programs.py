"""Compiles the steps: each when it is first needed, or all before a server opens."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from meshserve.serving.console import progress_bar
from meshserve.serving.execution.buckets import Buckets
from meshserve.serving.execution.steps import Steps
from meshserve.serving.progress import COMPILING, Progress
from meshserve.sharding.mesh import platform

# What XLA puts in CUDA graphs by default, and collectives, without which every all-reduce would end a graph.
_IN_CUDA_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,COLLECTIVES"
# glibc keeps the hundreds of megabytes that a compile frees, unless it is asked to give them back.
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


class Program(NamedTuple):
    # The method of `Steps` that lowers it.
    step: str
    size: int | None = None


def compile_for(mesh: Mesh, lowered: Lowered) -> Compiled:
    options = {}
    if platform(mesh) != "cpu" and mesh.size > 1 and "xla_gpu_enable_command_buffer" not in os.getenv("XLA_FLAGS", ""):
        options["xla_gpu_enable_command_buffer"] = _IN_CUDA_GRAPHS
    compiled = lowered.compile(options or None)
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)
    return compiled


class Programs:
    def __init__(self, steps: Steps, buckets: Buckets, progress: Progress) -> None:
        self._steps, self._buckets, self._progress = steps, buckets, progress
        self._compiled: dict[Program, Compiled] = {}

    def get(self, step: str, size: int | None = None) -> Compiled:
        program = Program(step, size)
        if program not in self._compiled:
            quick = step not in ("prefill", "decode", "encode")
            shown = progress_bar(f"Compiling {step} for {size}", 1, unit="program", leave=False, disable=quick)
            with self._progress.during(COMPILING), shown as bar:
                self._compiled[program] = compile_for(self._steps.mesh, self._lower(program))
                bar.update()
        return self._compiled[program]

    def compile_all(self) -> None:
        sizes: dict[str, list[Any]] = {
            "prefill": self._buckets.tokens,
            "decode": self._buckets.rows,
            "set_pages": [None],
        }
        if self._steps.is_first:
            sizes["encode"] = self._buckets.tiles
        if self._steps.is_last:
            sizes |= dict.fromkeys(("pick", "sample", "score"), self._buckets.rows) | {"set_history": [None]}
        programs = [Program(step, size) for step in sizes for size in sizes[step]]
        # XLA compiles without the interpreter lock.
        workers = min(4, os.cpu_count() or 1)
        with ThreadPoolExecutor(workers) as pool, progress_bar("Compiling", len(programs), unit="program") as bar:
            compiled = pool.map(lambda program: compile_for(self._steps.mesh, self._lower(program)), programs)
            for program, result in zip(programs, compiled, strict=True):
                self._compiled[program] = result
                bar.update()

    def _lower(self, program: Program) -> Lowered:
        lower = getattr(self._steps, program.step)
        return lower() if program.size is None else lower(program.size)
