"""The steps of each recent architecture at a published model's widths, compiled for cards that are not here."""

import functools
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import jax
import pytest

from meshserve.serving.engine.memory.needs import bytes_per_device
from tests import gpu_census as census
from tests.gpu_models import planned
from tests.gpu_targets import TARGETS, needs_cuda_compiler

pytestmark = needs_cuda_compiler

# These and the pools' sizes are chosen so that no activation has as many elements as a pool.
SIZES = {"decode": 24, "prefill": 1800}
# Anything smaller, such as a convolution's taps, may be converted at each step.
SMALLEST_WEIGHT = 2**16


class Setup(NamedTuple):
    """Some layers of a model, and the Mosaic kernels that they should launch."""

    model: str
    card: str
    devices: int
    layers: list[int]
    # Its layers that attend, by whether a kernel also writes their cache.
    storing: int = 0
    reading: int = 0
    # The launches of kernels other than attention's, which are the same in both steps.
    others: dict[str, int] = {}  # noqa: RUF012  (never changed)
    expert_parallel: bool = False
    fp8_cache: bool = False

    def kernels(self, step):
        if step == "decode":
            attention = {"store_and_decode": self.storing, "paged_decode": self.reading}
        else:
            attention = dict.fromkeys(("paged_decode", "paged_prefill", "merge_prefill"), self.storing + self.reading)
            attention["rope_and_store"] = self.storing
        return Counter(attention) + Counter(self.others)


DEEPSEEK = Setup("deepseek-v3", "h100", 8, [3], 0, 1, {"fp8_blockwise": 6, "fp8_widening": 2}, expert_parallel=True)
GEMMA_4 = Setup("gemma-4-26b-a4b", "h100", 1, [4, 5], storing=2, others={"grouped": 4})
QWEN_3_5 = Setup("qwen3.5-35b-a3b", "h100", 2, [2, 3], storing=1, others={"delta_decode": 1, "grouped": 4})
GPT_OSS = Setup("gpt-oss-20b-bf16", "h100", 1, [0], storing=1, others={"grouped": 2})
IN_CI = {"deepseek": DEEPSEEK, "gemma-4": GEMMA_4, "qwen3.5": QWEN_3_5}
FURTHER = {
    "gpt-oss": GPT_OSS,
    "glm": Setup("glm-4.5-air", "h100", 4, [0, 1], storing=2, others={"grouped": 2}),
    "gemma-3": Setup("gemma-3-27b", "h100", 2, [4, 5], storing=2),
    "gemma-4, shared KV": Setup("gemma-4-e4b", "h100", 1, list(range(30)), storing=24, reading=6),
    "gemma-4, FP8 cache": Setup("gemma-4-31b", "h100", 2, [4, 5], storing=2, fp8_cache=True),
    "kimi, FP8 cache": DEEPSEEK._replace(model="kimi-k2", devices=16, expert_parallel=False, fp8_cache=True),
    "deepseek, a100": DEEPSEEK._replace(card="a100", others={"fp8_widening": 8}),
    "gemma-4, a100": GEMMA_4._replace(card="a100"),
    "qwen3.5, a100": QWEN_3_5._replace(card="a100", devices=1),
    "gpt-oss, a100": GPT_OSS._replace(card="a100", devices=2, layers=[1], expert_parallel=True),
}
SETUPS = IN_CI | FURTHER


def marks_of(name):
    return pytest.mark.xdist_group(name), pytest.mark.whole_steps if name in IN_CI else pytest.mark.every_mesh


def every_step(test):
    """Each setup is compiled once, on one worker."""
    names = [pytest.param(name, marks=marks_of(name)) for name in SETUPS]
    return pytest.mark.parametrize("name", names)(pytest.mark.parametrize("step", SIZES)(test))


def compile_steps(name):
    setup = SETUPS[name]
    plan = planned(*setup[:4], setup.fp8_cache, expert_parallel=setup.expert_parallel)
    capacity = plan.memory.capacity
    state_slots = capacity.state_slots and 601
    spec = plan.spec(replace(capacity, num_pages=9001, state_slots=state_slots, max_step_tokens=SIZES["prefill"] + 100))
    caches = spec.state.model.caches
    weights = [leaf for leaf in jax.tree.leaves([spec.model.embedders, spec.model.layers]) if leaf.ndim > 1]
    return {
        "weight_elements": [count for count in census.elements_per_device(weights) if count >= SMALLEST_WEIGHT],
        "pool_elements": census.elements_per_device(caches),
        "cache_bytes": bytes_per_device(caches),
    } | {step: census.compile_program(TARGETS[setup.card], spec, step, size) for step, size in SIZES.items()}


@functools.cache
def compiled(name):
    return census.run_with_dumps(compile_steps, name)


def launches(name, step):
    return list(census.launches(compiled(name)[step]["hlo"]))


@every_step
def test_every_layer_has_its_kernels_and_they_spill_no_registers(name, step):
    assert Counter(launch.kernel for launch in launches(name, step) if launch.kernel) == SETUPS[name].kernels(step)
    assert set(compiled(name)[step]["spills"]) == {0}


@every_step
def test_only_matmuls_and_lookups_read_the_weights(name, step):
    def reads_weight(launch):
        return any(
            "f" in each.dtype and each.elements in compiled(name)["weight_elements"] for each in launch.arguments
        )

    def is_lookup(launch):
        """A row of an embedding or of the experts' biases for each token."""
        return all(result.elements % SIZES[step] == 0 for result in launch.results) and not any(
            result.elements in compiled(name)["weight_elements"] for result in launch.results
        )

    readers = list(filter(reads_weight, launches(name, step)))
    assert len(readers) > len(SETUPS[name].layers)
    assert [each.line for each in readers if not (each.kernel or "__cublas" in each.line or is_lookup(each))] == []


@every_step
def test_the_pools_are_updated_in_place(name, step):
    pools = compiled(name)["pool_elements"]
    writers = [launch for launch in launches(name, step) if any(result.elements in pools for result in launch.results)]
    assert writers
    assert [each.line for each in writers if not (each.kernel or each.line.count('/scatter"'))] == []
    assert compiled(name)[step]["aliased_bytes"] >= compiled(name)["cache_bytes"]


@every_step
def test_only_the_delta_rules_prefill_has_a_loop(name, step):
    """A loop's length is read on the host, which ends a CUDA graph."""
    setup = SETUPS[name]
    launched = census.outermost(compiled(name)[step]["thunks"])
    loops = setup.others.get("delta_decode", 0) if step == "prefill" else 0
    assert launched.count("kWhile") == loops
    if setup.devices == 1 and not loops:
        assert launched == ["kCommandBuffer"]
