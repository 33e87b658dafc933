"""Counts the kernels of Llama-3.1-8B's programs, and the bytes that they move, compiled for H100s that are not here.

python -m tests.gpu_census
"""

import math
import os
import re
import tempfile
import textwrap
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax

from meshserve.serving.engine.memory.needs import bytes_per_device
from meshserve.serving.engine.worker.lowering import compile_for
from meshserve.serving.engine.worker.steps import lower_program
from tests.gpu_models import AWQ, planned
from tests.gpu_targets import TARGETS, run_in_subprocess

# These name a buffer or a view of one, or wait, and move nothing.
_FREE = re.compile(r"parameter|constant|bitcast|tuple|get-tuple-element|partition-id|.*-done")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][-a-z]*)\((.*?)\)(?:, |$)")
_COLLECTIVE = re.compile(r"all-|collective-|reduce-scatter")
# Of every row of a decode step in the table.
CONTEXT_TOKENS = 384


class Buffer(NamedTuple):
    dtype: str
    elements: int

    @property
    def bytes(self):
        return self.elements * (1 if self.dtype == "pred" else int(re.search(r"\d+", self.dtype)[0]) // 8)


class Launch(NamedTuple):
    operation: str
    operands: list[Buffer]
    results: list[Buffer]
    line: str
    # The operands that are arguments of its computation, or views of them.
    arguments: list[Buffer]

    @property
    def is_collective(self):
        return bool(_COLLECTIVE.match(self.operation))

    @property
    def kernel(self):
        """Its name, if it is a Mosaic kernel."""
        return re.search(r"(\w+)/mpmd_map", self.line)[1] if '"mosaic_gpu' in self.line else None


def lines_of(hlo, computation):
    return hlo[hlo.index(f"\n{computation} ") :].partition("\n}")[0].splitlines()[2:]


def launches(hlo, computation="ENTRY"):
    """What a compiled program runs, with every branch of a conditional, and one turn of a loop."""
    shapes = {}
    arguments = set()
    for line in lines_of(hlo, computation):
        if not (match := _INSTRUCTION.match(line)):
            continue
        name, shape, operation, operands = match.groups()
        arrays = re.findall(r"(\w+)\[([\d,]*)\]", shape)
        shapes[name] = [Buffer(dtype, math.prod(map(int, re.findall(r"\d+", dims)))) for dtype, dims in arrays]
        sources = re.findall(r"%[\w.-]+", operands)
        if operation == "parameter" or (operation == "bitcast" and sources[0] in arguments):
            arguments.add(name)
        if operation in ("conditional", "while"):
            for branch in re.findall(r"%[\w.-]+", re.split("control-predecessors|metadata=", line[match.end() :])[0]):
                yield from launches(hlo, branch)
        elif not _FREE.fullmatch(operation):
            read = [buffer for source in sources for buffer in shapes[source]]
            given = [buffer for source in sources if source in arguments for buffer in shapes[source]]
            # cuBLAS's last result is its workspace.
            yield Launch(operation, read, shapes[name][:-1] if "__cublas" in line else shapes[name], line, given)


def kernels_after_first_layer(found):
    """The first also plans the step for the others. A kernel that has no scope goes with the one before it."""
    counted = False
    for launch in found:
        if scope := re.search(r'op_name="([^"]*)"', launch.line):
            counted = bool(re.search(r"/layer_[1-9]", scope[1]))
        if counted and not launch.is_collective:
            yield launch


def passes_over(hlo, elements):
    """How often each of the sampler's branches reads or writes a whole array of this size. None is for no branch."""
    passes = Counter()
    for launch in launches(hlo):
        if launch.operation == "fusion" and not re.search("scatter|dynamic.update.slice", launch.line):
            read = _read_whole(hlo, launch)
        else:
            read = launch.operands if launch.operation in ("copy", "custom-call") else []
        if count := sum(buffer.elements == elements for buffer in (read and read + launch.results)):
            branch = re.search(r"/branch_\d_fun/(\w+)", launch.line)
            passes[branch and branch[1]] += count
    return passes


def _read_whole(hlo, fusion):
    """Its operands, but for those from which it only gathers."""
    instructions = map(_INSTRUCTION.match, lines_of(hlo, re.search(r"calls=(%[\w.-]+)", fusion.line)[1]))
    views = {}
    whole = set()
    for name, _, operation, operands in (match.groups() for match in instructions if match):
        sources = [views[operand] for operand in re.findall(r"%[\w.-]+", operands) if operand in views]
        if operation == "parameter":
            views[name] = int(operands)
        elif operation == "bitcast" and sources:
            views[name] = sources[0]
        elif operation not in ("gather", "dynamic-slice"):
            whole.update(sources)
    return [fusion.operands[number] for number in whole]


def outermost(thunks):
    """What the host starts. A CUDA graph is a kCommandBuffer."""
    return re.findall(r"^\d+: (k\w+)", thunks, re.MULTILINE)


def loop_bodies(thunks):
    """What the host starts in a turn of each loop."""
    bodies = re.findall(r"^  body:\n((?:    .*\n)+)", thunks, re.MULTILINE)
    return [outermost(textwrap.dedent(body)) for body in bodies]


def elements_per_device(tree):
    return [math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(tree)]


def bytes_moved(launch, indexed):
    """Every operand and result once, but for the `indexed` buffers, of which a kernel touches only some rows."""
    buffers = launch.operands + launch.results
    return sum(buffer.bytes for buffer in buffers if "__cublas" in launch.line or list(buffer) not in indexed)


def compile_program(target, spec, step, size):
    """Call it through `run_with_dumps`."""
    with target.compiling(spec.mesh) as kernels:
        program = compile_for(spec.mesh, lower_program(spec, step, size))
    dumps = Path(os.environ["XLA_FLAGS"].partition("--xla_dump_to=")[2])
    thunks = max(dumps.glob(f"*jit_{step}*thunk_sequence_after_thunk_passes.txt"), key=os.path.getmtime)
    return {
        "spills": [kernel.spilled_bytes for kernel in kernels],
        "hlo": program.as_text(),
        "thunks": thunks.read_text(),
        "aliased_bytes": program.memory_analysis().alias_size_in_bytes,
        "temporary_bytes": program.memory_analysis().temp_size_in_bytes,
    }


def run_with_dumps(function, *arguments, timeout=240):
    with tempfile.TemporaryDirectory() as dumps:
        flags = f"--xla_dump_hlo_module_re=jit_.* --xla_dump_to={dumps}"
        return run_in_subprocess(function, *arguments, timeout=timeout, env={"XLA_FLAGS": flags})


def indexed_buffers(spec):
    """The cache, the token table, and the state that steps keep by slot or by token."""
    state = spec.state
    names = {"bfloat16": "bf16", "float8_e4m3fn": "f8e4m3fn", "int32": "s32"}
    leaves = jax.tree.leaves([spec.model.embed_tokens, state.model])
    return [[names[leaf.dtype.name], *elements_per_device(leaf)] for leaf in leaves]


def table_rows(devices, programs, quantization=None):
    plan = planned("llama-3.1-8b", "h100", devices, None, quantization=quantization)
    # With these sizes no temporary is as large as an indexed buffer, and so taken for one.
    capacity = replace(plan.memory.capacity, num_pages=9000, max_sequences=257, max_step_tokens=2056)
    spec = plan.spec(capacity)
    model = plan.memory.model
    rows = []
    token_bytes = bytes_per_device(model.cache_shapes(1, 1))
    for step, size in programs:
        program = compile_program(TARGETS["h100"], spec, step, size)
        found = list(launches(program["hlo"]))
        cache = token_bytes * size * {"decode": CONTEXT_TOKENS + 1, "prefill": 2}.get(step, 0)
        least = cache + bytes_per_device(model.head if step == "compute_logits" else model.layers)
        moved = cache + sum(bytes_moved(launch, indexed_buffers(spec)) for launch in found)
        each = len(list(kernels_after_first_layer(found))) / (len(model.span) - 1)
        collectives = sum(launch.is_collective for launch in found)
        sizes = [f"{moved / 1e9:.2f}", f"{least / 1e9:.2f}", f"{moved / least:.3f}"]
        counts = [len(found) - collectives, f"{each:.3g}" if each else "", collectives]
        counts.append(len(outermost(program["thunks"])))
        # What the sampler reads depends on the branches that it takes.
        name = f"{step}, AWQ" if quantization else step
        rows.append([devices, name, size, *counts, *([""] * 3 if step == "sample" else sizes)])
    return rows


def main():
    programs = [
        ("decode", 1),
        ("decode", 256),
        ("prefill", 2048),
        ("compute_logits", 1),
        ("compute_logits", 256),
        ("sample", 256),
    ]
    print("| Cards | Program | Tokens | Kernels | A layer | Collectives | Host launches | GB moved | Least | Ratio |")
    print("|---" * 10 + "|")
    for arguments in (1, programs), (8, programs), (1, programs[:3], AWQ):
        for row in run_with_dumps(table_rows, *arguments, timeout=1800):
            print("| " + " | ".join(map(str, row)) + " |", flush=True)


if __name__ == "__main__":
    main()
