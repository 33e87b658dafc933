"""The plan beside XLA's own memory analysis, with the steps compiled for eight cards that are not here.

At the models' full depth, which takes minutes: python -m tests.serving.planning.test_against_xla
"""

import re
from dataclasses import replace

import jax.numpy as jnp
import pytest
from flax import nnx

from meshserve.model.layers.fp8_linear import Fp8Linear
from meshserve.model.layers.weight import Placement
from meshserve.model.text.families import read_architecture
from meshserve.serving.config import EngineConfig
from meshserve.serving.execution.programs import compile_for
from meshserve.serving.execution.steps import Steps
from meshserve.serving.planning.devices import CARDS, GIB
from meshserve.serving.planning.plan import MemoryPlan
from meshserve.sharding.mesh import build_mesh
from tests.gpu_targets import TARGETS, needs_cuda_compiler, run_in_subprocess
from tests.servers import ROOT

pytestmark = [needs_cuda_compiler, pytest.mark.whole_steps]

SETUPS = [("llama-3-70b", "a100"), ("llama-3.1-405b-fp8", "h100"), ("llama-3.1-405b-fp8", "a100")]


def compile_planned(model_name, card, layers):
    from meshserve.kernels_pallas.fp8.choice import fp8_product_for
    from meshserve.kernels_pallas.mosaic import MosaicAttention

    target, config = TARGETS[card], EngineConfig(model=ROOT / "scripts" / model_name)
    mesh, architecture = build_mesh(8, target.devices(8)), read_architecture(config.open_folder())
    kept = replace(architecture.config, score_rules=architecture.config.score_rules[:layers])
    architecture = replace(architecture, config=kept)
    model = architecture.declare(Placement(mesh, jnp.dtype("bfloat16")))
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, Fp8Linear):
            layer.product = fp8_product_for(target.card)
    plan = MemoryPlan(architecture, model, config, CARDS[f"{card}-80gb"])
    capacity = plan.capacity
    steps = Steps(model, MosaicAttention(target.card), capacity, config.max_logprobs)

    with target.compiling(mesh):
        prefill = compile_for(mesh, steps.prefill(capacity.max_step_tokens))
        after = steps.pick, steps.sample, steps.score
        pick, sample, score = (compile_for(mesh, step(capacity.max_sequences)) for step in after)
    memories = [program.memory_analysis() for program in (prefill, pick, sample)]
    # The hidden states are an argument of the first two. The logits are one of the third, and last no longer.
    hidden, logits = steps.state_shapes.model.hidden.size * 2, memories[1].output_size_in_bytes
    kept_bytes = sum(memory.argument_size_in_bytes for memory in memories) - hidden - logits
    sampling = logits + max(program.memory_analysis().temp_size_in_bytes for program in (sample, score))
    return {
        "xla": kept_bytes + max(memories[0].temp_size_in_bytes, sampling),
        "weights": plan.weight_bytes,
        "cache": capacity.num_pages * plan.page_bytes,
        "working": plan.working_bytes,
        "hlo": prefill.as_text(),
    }


@pytest.fixture(scope="module", params=SETUPS, ids=str)
def compiled(request):
    # The second layer is the first in FP8.
    return run_in_subprocess(compile_planned, *request.param, 2) | {"setup": request.param}


def test_the_plan_is_within_5_percent_even_of_the_working_memory_alone(compiled):
    assert compiled["working"] == pytest.approx(compiled["xla"] - compiled["weights"] - compiled["cache"], rel=0.05)


def test_fp8_weights_are_multiplied_as_they_are_or_widened_inside_the_product(compiled):
    hlo, entry = compiled["hlo"], compiled["hlo"].partition("\nENTRY")[2]
    fp8_names = set(re.findall(r"(%\S+) = f8e4m3fn\[", hlo))
    operands = re.findall(r" (?:dot|custom-call)\((%[^,]+), (%[^,)]+)", hlo)
    fp8_products = [pair for pair in operands if fp8_names.issuperset(pair)]
    assert len(fp8_products) == (2 if compiled["setup"] == ("llama-3.1-405b-fp8", "h100") else 0)
    assert not re.findall(r"= b?f(?:16|32)\[(?:13312,16384|16384,6656)\]\S* (?:fusion|convert|copy)\(", entry)
    # Rounding the activations needs no collective of its own.
    assert len(re.findall(r" all-reduce(?:-start)?\(", hlo)) == 2 * 2 + 1


if __name__ == "__main__":
    for setup in SETUPS:
        sizes = run_in_subprocess(compile_planned, *setup, None, timeout=1800)
        print(*setup, *(f"{name} {sizes[name] / GIB:.2f}" for name in ("weights", "cache", "working", "xla")))
