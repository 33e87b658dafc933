"""The real steps at published models' layer shapes, compiled for cards that are not here."""

import math
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import pytest

from meshserve.serving.execution.lowering import compile_for
from meshserve.serving.planning.needs import bytes_per_device
from tests.gpu_models import planned
from tests.gpu_targets import TARGETS, needs_cuda_compiler, run_in_subprocess

pytestmark = [needs_cuda_compiler, pytest.mark.whole_steps]

LAYERS = 2
# Model, card, count and decode rows. XLA partitions one row differently from many.
SETUPS = [
    *(("llama-3.1-8b", *setup) for setup in [("h100", 1, 200), ("h100", 8, 1), ("l4", 1, 24)]),
    ("gemma-2-27b", "a100", 4, 24),
    ("llava-v1.6-34b", "a6000", 2, 24),
    ("phi-3-vision", "a100", 4, 24),
    ("qwen3-30b-a3b", "h100", 2, 24),
]
# Like the rows, chosen so that no activation has as many elements as a weight.
PREFILL_TOKENS = 1800
STEPS = "prefill", "decode"
# These give a new name or view to a buffer, and move nothing.
FREE = {"parameter", "bitcast", "tuple", "get-tuple-element"}


def compile_steps(model_name, target_name, devices, rows, dumps):
    target, plan = TARGETS[target_name], planned(model_name, target_name, devices, LAYERS)
    steps = plan.steps(replace(plan.memory.capacity, num_pages=9000, max_step_tokens=PREFILL_TOKENS + 100))
    model, mesh = plan.memory.model, steps.mesh

    def elements(tree):
        return sorted(
            {math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(tree) if leaf.ndim > 1}
        )

    facts = {
        "weight_elements": elements([model.embed_tokens, model.layers]),
        "pool_elements": elements(steps.state_shapes.model.caches),
        "cache_bytes": bytes_per_device(steps.state_shapes.model.caches),
    }
    for step, size in zip(STEPS, (PREFILL_TOKENS, rows), strict=True):
        with target.compiling(mesh) as kernels:
            program = compile_for(mesh, getattr(steps, step)(size))
        (thunks,) = Path(dumps).glob(f"*jit_{step}*thunk_sequence_after_thunk_passes.txt")
        facts[step] = {
            "spills": [kernel.spilled_bytes for kernel in kernels],
            "hlo": program.as_text(),
            "thunks": thunks.read_text(),
            "aliased_bytes": program.memory_analysis().alias_size_in_bytes,
        }
    return facts


@pytest.fixture(scope="module", params=SETUPS, ids=str)
def compiled(request):
    with tempfile.TemporaryDirectory() as dumps:
        env = {"XLA_FLAGS": f"--xla_dump_to={dumps}"}
        return run_in_subprocess(compile_steps, *request.param, dumps, env=env) | {"devices": request.param[2]}


def launched(hlo):
    """For each instruction that the program runs, the element counts of its floating-point results, and its text."""
    for line in hlo[hlo.index("\nENTRY") :].splitlines():
        if (match := re.search(r" = (.*?) ([a-z][-a-z]*)\(", line)) and match[2] not in FREE:
            shapes = re.findall(r"f\d+\[([\d,]+)\]", match[1])
            yield {math.prod(map(int, shape.split(","))) for shape in shapes}, line


@pytest.mark.parametrize("step", STEPS)
def test_the_kernels_spill_no_registers(compiled, step):
    assert compiled[step]["spills"]
    assert not any(compiled[step]["spills"])


@pytest.mark.parametrize("step", STEPS)
def test_the_cache_is_updated_in_place(compiled, step):
    pool_sized = [line for sizes, line in launched(compiled[step]["hlo"]) if sizes & {*compiled["pool_elements"]}]
    assert 0 < len(pool_sized) <= 2 * LAYERS
    assert all("scatter" in line for line in pool_sized)
    assert compiled[step]["aliased_bytes"] >= compiled["cache_bytes"]


@pytest.mark.parametrize("step", STEPS)
def test_no_weight_is_copied(compiled, step):
    copies = [line for sizes, line in launched(compiled[step]["hlo"]) if sizes & {*compiled["weight_elements"]}]
    assert copies == []


@pytest.mark.parametrize("step", STEPS)
def test_a_layer_has_two_all_reduces(compiled, step):
    collectives = re.findall(r" ((?:all|collective|reduce-scatter)[-a-z]*?)(?:-start)?\(", compiled[step]["hlo"])
    # One more gathers the embeddings from their shards.
    expected = 2 * LAYERS + 1 if compiled["devices"] > 1 else 0
    assert [name for name in collectives if not name.endswith("-done")] == ["all-reduce"] * expected


def test_decode_is_one_cuda_graph(compiled):
    top_level = re.findall(r"^\d+: (k\w+)", compiled["decode"]["thunks"], re.MULTILINE)
    assert top_level == ["kCommandBuffer"]
