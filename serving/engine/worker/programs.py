"""Compiles a stage's programs: one when it is first needed, or all before a server opens."""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from meshserve.serving.engine.memory.needs import bytes_per_device
from meshserve.serving.engine.worker.buckets import Buckets
from meshserve.serving.engine.worker.lowering import compile_for
from meshserve.serving.engine.worker.segments import SegmentedForward, is_segmented
from meshserve.serving.engine.worker.shapes import StageSpec
from meshserve.serving.engine.worker.steps import lower_program
from meshserve.serving.util.console import progress_bar
from meshserve.sharding.mesh import platform

# Each compile takes hundreds of megabytes of the host's memory.
_MOST_THREADS_FOR_A_CPU = 4
_MOST_THREADS_FOR_A_GPU = 12
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)

Program = Callable[..., Any]
# A program's name and size, as `lower_program` takes them.
ProgramKey = tuple[str, int | None]


def compile_one(spec: StageSpec, name: str, size: int | None) -> Program:
    is_quick = name not in ("prefill", "decode", "encode")
    with progress_bar(f"Compiling {name} for {size}", 1, unit="program", leave=False, disable=is_quick) as bar:
        program = _compile(spec, (name, size))
        bar.update()
    _give_memory_back()
    return program


def compile_all(spec: StageSpec, buckets: Buckets) -> dict[ProgramKey, Program]:
    """Compiles every program that a request could need."""
    sizes: dict[str, list[Any]] = {"prefill": buckets.tokens, "decode": buckets.decode_rows, "set_pages": [None]}
    if spec.model.is_first:
        sizes["encode"] = buckets.tiles
    if spec.model.pooler:
        sizes["pool"] = buckets.tokens
    elif spec.model.is_last:
        sizes |= dict.fromkeys(("compute_logits", "sample", "logprobs"), buckets.rows) | {"set_history": [None]}
    if spec.model.draft_head:
        sizes |= {"head_prefill": buckets.tokens, "head_decode": buckets.decode_rows, "next_tokens": buckets.rows}
        sizes["draft"] = list(spec.capacity.draft_sizes)
    if spec.capacity.copied_pages:
        sizes |= {"read_pages": [None], "write_pages": [None]}
    keys = [(name, size) for name in sizes for size in sizes[name]]
    programs = {}
    # XLA compiles without the interpreter lock.
    with ThreadPoolExecutor(_threads(spec)) as pool, progress_bar("Compiling", len(keys), unit="program") as bar:
        for key, program in zip(keys, pool.map(functools.partial(_compile, spec), keys), strict=True):
            programs[key] = program
            bar.update()
    _give_memory_back()
    return programs


def _compile(spec: StageSpec, key: ProgramKey) -> Program:
    name, size = key
    if name in ("prefill", "decode") and size and is_segmented(spec.model):
        return SegmentedForward(functools.partial(compile_for, spec.mesh), spec, name, size)
    return compile_for(spec.mesh, lower_program(spec, name, size))


def _threads(spec: StageSpec) -> int:
    cores = os.cpu_count() or 1
    if platform(spec.mesh) == "cpu":
        return min(cores, _MOST_THREADS_FOR_A_CPU)
    # Each may autotune on a copy of the largest weight. The plan reserves one; the rest borrow the KV cache's room.
    largest_weight = max(map(bytes_per_device, jax.tree.leaves(spec.model)))
    copies = 1 + bytes_per_device(spec.state.model.caches) // largest_weight
    return min(cores, copies, _MOST_THREADS_FOR_A_GPU)


def _give_memory_back() -> None:
    """Asks glibc to return the hundreds of megabytes that a compile frees, which it would otherwise keep."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)
