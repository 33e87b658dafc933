"""The real steps at Llama-3.1-8B's layer shapes, compiled for cards that are not here."""

import json
import math
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.weight import Placement
from meshserve.model.text import llama
from meshserve.model.text.decoder import Decoder
from meshserve.serving.execution.programs import compile_for
from meshserve.serving.execution.steps import Steps
from meshserve.serving.planning.needs import bytes_per_device
from meshserve.serving.scheduling.scheduler import Capacity
from meshserve.sharding.mesh import build_mesh
from tests.gpu_targets import TARGETS, needs_cuda_compiler, run_in_subprocess

pytestmark = [needs_cuda_compiler, pytest.mark.whole_steps]

LAYERS = 2
CAPACITY = Capacity(num_pages=9000, page_size=16, max_model_len=131072, max_sequences=256, max_step_tokens=2048)
# Card, count and decode rows. XLA partitions one row differently from many.
SETUPS = [("h100", 1, 200), ("h100", 8, 1), ("a100", 1, 1), ("l4", 1, 24)]
# Like the rows, chosen so that no activation has as many elements as a weight.
PREFILL_TOKENS = 1800
STEPS = "prefill", "decode"
# These give a new name or view to a buffer, and move nothing.
FREE = {"parameter", "bitcast", "tuple", "get-tuple-element"}


def compile_steps(target_name, devices, rows, dumps):
    from meshserve.kernels_pallas.mosaic import MosaicAttention

    target = TARGETS[target_name]
    mesh = build_mesh(devices, target.devices(devices))
    stored = json.loads((Path(__file__).parents[3] / "scripts" / "llama-3.1-8b" / "config.json").read_text())
    config = llama.read_config(StoredConfig(stored | {"num_hidden_layers": LAYERS}))
    model = Decoder(config, Placement(mesh, jnp.dtype("bfloat16")))
    steps = Steps(model, MosaicAttention(target.card), CAPACITY, max_logprobs=20)

    def elements(tree):
        return sorted(
            {math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(tree) if leaf.ndim > 1}
        )

    facts = {
        "weight_elements": elements(model),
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
        return run_in_subprocess(compile_steps, *request.param, dumps, env=env) | {"devices": request.param[1]}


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
