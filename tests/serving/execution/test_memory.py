import logging

import jax.numpy as jnp
import pytest

from meshserve import SamplingParams
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.layers.weight import Placement
from meshserve.model.text.decoder import Decoder
from meshserve.model.text.families import read_architecture
from meshserve.serving.config import EngineConfig
from meshserve.serving.execution.memory import GIB, plan_capacity
from meshserve.serving.execution.runtime import allocator_share, configure_jax
from meshserve.sharding.mesh import build_mesh
from tests.servers import ROOT

LLAMA_8B_WEIGHT_BYTES, LLAMA_8B_TOKEN_BYTES = 2 * 8_030_261_248, 128 * 1024


@pytest.fixture
def plan_llama_8b(monkeypatch):
    """On cards whose allocator may take 90% of their memory."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    config = read_architecture(ModelFolder(str(ROOT / "scripts" / "llama-3.1-8b"))).config

    def plan(card_gib, *, devices=1, gib_in_use=0, **arguments):
        model = Decoder(config, Placement(build_mesh(devices), jnp.dtype("bfloat16")))
        stats = {"bytes_limit": int(0.9 * card_gib * GIB), "bytes_in_use": gib_in_use * GIB}
        return plan_capacity(model, EngineConfig(model="any", **arguments), [stats] * devices)

    return plan


@pytest.mark.parametrize(
    ("options", "usable_gib"),
    [({}, 72), ({"gpu_memory_utilization": 0.5}, 40), ({"gib_in_use": 20}, 52), ({"devices": 4}, 72)],
    ids=str,
)
def test_a_gpus_cache_takes_what_weights_and_working_memory_leave(plan_llama_8b, options, usable_gib):
    capacity = plan_llama_8b(80, **options)
    taken = LLAMA_8B_WEIGHT_BYTES + capacity.num_pages * capacity.page_size * LLAMA_8B_TOKEN_BYTES
    assert 1 < usable_gib - taken / options.get("devices", 1) / GIB < 4
    assert capacity.max_model_len == 131072


def test_a_model_too_large_for_the_gpu_is_refused_with_the_numbers(plan_llama_8b):
    with pytest.raises(ValueError, match=r"needs 15\.0 GiB for weights .* may use 14\.4 GiB; raise gpu_memory_util"):
        plan_llama_8b(16)


def test_a_default_context_shrinks_to_the_cache_with_a_warning(open_llm, caplog):
    with caplog.at_level(logging.WARNING), open_llm(num_gpu_blocks_override=6) as llm:
        (result,) = llm.generate({"prompt_token_ids": [5] * 90}, SamplingParams(max_tokens=None, ignore_eos=True))
    assert "holds 96 tokens, fewer than the context of 256" in caplog.text
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (6, "length")


def test_the_cache_is_sized_in_bytes(open_llm):
    page_bytes = 2 * 2 * 3 * 16 * 8 * 4
    with open_llm(kv_cache_memory_bytes=20 * page_bytes + 1) as llm:
        assert llm._engine.info.num_pages == 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_model_len": 200, "num_gpu_blocks_override": 6}, "holds 96 tokens.*lower max_model_len or raise num_gpu"),
        ({"max_model_len": 257}, "the model's context is 256 tokens"),
        ({"kv_cache_memory_bytes": 1}, "holds 0 tokens"),
    ],
)
def test_a_context_that_cannot_fit_is_refused(open_llm, arguments, message):
    with pytest.raises(ValueError, match=message):
        open_llm(**arguments)


def test_a_share_that_comes_too_late_for_the_allocator_is_not_believed(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    build_mesh(1)
    configure_jax(tensor_parallel_size=1, gpu_memory_utilization=0.3)
    assert allocator_share() == 0.75
