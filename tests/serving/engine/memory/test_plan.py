import json
import logging
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from meshserve import LLM, SamplingParams
from meshserve.model.layers.weight import Placement
from meshserve.model.loader.architecture import read_architecture
from meshserve.serving.cli.plan_report import plan_report
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.engine.memory.devices import GIB
from meshserve.serving.engine.memory.local_devices import allocator_share, describe
from meshserve.serving.engine.memory.needs import bytes_per_device
from meshserve.serving.engine.memory.plan import MemoryPlan
from meshserve.serving.engine.worker.runtime import configure_jax
from meshserve.sharding.mesh import abstract_mesh, build_mesh
from tests.servers import ROOT, run_meshserve
from tests.tiny_models import CONFIGS

LLAMA_8B_WEIGHT_BYTES = 2 * 8_030_261_248
LLAMA_8B_TOKEN_BYTES = 128 * 1024


def config_of(model, **arguments):
    return EngineConfig(model=ROOT / "scripts" / model, **arguments)


@pytest.fixture
def plan_llama_8b(monkeypatch):
    """On cards whose allocator may take 90% of their memory."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    architecture = read_architecture(config_of("llama-3.1-8b").open_folder())

    def plan(card_gib, *, devices=1, gib_in_use=0, **arguments):
        model = architecture.declare(Placement(abstract_mesh(devices), jnp.dtype("bfloat16")))
        stats = {"bytes_limit": int(0.9 * card_gib * GIB), "bytes_in_use": gib_in_use * GIB}
        gpu = SimpleNamespace(
            platform="gpu", device_kind="a card", compute_capability="9.0", memory_stats=lambda: stats
        )
        return MemoryPlan(architecture, [model], EngineConfig(model="any", **arguments), describe([gpu])).settle()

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


@pytest.mark.parametrize(
    ("card_gib", "options", "sequences"),
    [
        (80, {}, 512),
        (48, {}, 256),
        (24, {}, 256),
        (16, {"devices": 2}, 128),
        (80, {"max_num_seqs": 300}, 300),
        # The cache could not fill the larger batch.
        (80, {"gpu_memory_utilization": 0.5}, 256),
    ],
    ids=str,
)
def test_the_default_batch_follows_the_cards_memory(plan_llama_8b, card_gib, options, sequences):
    assert plan_llama_8b(card_gib, **options).max_sequences == sequences


def test_the_larger_batch_is_not_chosen_at_the_contexts_cost():
    def longest(**arguments):
        config = config_of("llama-3.1-8b", hf_overrides={"max_position_embeddings": 2**20}, **arguments)
        return plan_report(config, "h100-80gb").max_model_len

    assert longest() == longest(max_num_seqs=256) > longest(max_num_seqs=512)


def test_a_model_too_large_for_the_gpu_is_refused_with_the_numbers(plan_llama_8b):
    with pytest.raises(ValueError, match=r"needs 15\.0 GiB for weights .* may use 14\.4 GiB") as refusal:
        plan_llama_8b(16)
    assert str(refusal.value).endswith("; set tensor_parallel_size to 2, or set quantization to fp8")


def test_a_cache_larger_than_the_card_is_refused(plan_llama_8b):
    with pytest.raises(ValueError, match=r"70\.0 GiB for its cache .* ask for a smaller cache"):
        plan_llama_8b(80, kv_cache_memory_bytes=70 * GIB)


def test_the_engine_refuses_before_it_looks_for_weights(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama3"] | {"intermediate_size": 10**11}))
    with pytest.raises(ValueError, match=r"the model does not fit: each device needs [\d.]+ GiB for weights"):
        LLM(tmp_path, skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("model", "parameters", "token_kib"),
    [
        ("gemma-3-27b", 27_432_406_640, 10 * 8),
        ("gemma-4-31b", 31_273_086_512, 10 * 8),
        ("gemma-4-26b-a4b", 25_805_933_872, 6 * 4),
        ("gemma-4-e4b", 7_632_344_064, 4 * 4),
        ("qwen3.5-27b", 27_356_728_560, 16 * 4),
        ("qwen3.5-35b-a3b", 35_107_181_936, 10 * 2),
        ("qwen3-vl-8b", 8_767_123_696, 36 * 4),
        ("qwen2.5-vl-7b", 8_292_166_656, 28 * 2),
        ("gpt-oss-20b-bf16", 20_914_757_184, 12 * 2),
        ("glm-4.5-air", 106_852_245_504, 46 * 4),
        ("deepseek-v3", 671_026_404_352, 61 * 1.125),
        pytest.param("kimi-k2", 1_026_408_209_408, 61 * 1.125, marks=pytest.mark.slow),
    ],
)
def test_a_real_model_has_transformers_parameters_and_caches_only_what_it_must(model, parameters, token_kib):
    """`token_kib` is what a token takes in the full layers, of which the 26B pads five to six."""
    declared = read_architecture(config_of(model).open_folder()).declare(
        Placement(abstract_mesh(1), jnp.dtype("bfloat16"))
    )
    leaves = jax.tree.leaves_with_path(declared)
    counted = sum(leaf.size for path, leaf in leaves if "weight_scale" not in jax.tree_util.keystr(path))
    # transformers leaves a few small buffers out.
    assert 0 <= counted - parameters < 30_000
    assert bytes_per_device(declared.cache_shapes(1, 1)) * declared.cache_layout.windows.count(None) == token_kib * 1024


def test_recurrent_states_leave_room_for_a_context_that_is_asked_for():
    def plan(**arguments):
        return plan_report(config_of("qwen3.5-27b", **arguments), "h100-80gb")

    assert plan().max_model_len < 200_000 == plan(max_model_len=200_000).max_model_len
    assert plan(language_model_only=True).weight_bytes < plan().weight_bytes - GIB / 2


def test_the_plan_gives_recurrent_states_half_the_cache_and_fits_the_batch_to_them():
    plan = plan_report(config_of("qwen3.5-27b"), "h100-80gb")
    states, rest = divmod(plan.recurrent_state_bytes, 48 * (48 * 128 * 128 * 4 + 3 * 10240 * 2))
    assert (rest, plan.concurrency_at_typical_length) == (0, states * 3 // 4)
    assert 0.95 < plan.recurrent_state_bytes / plan.kv_cache_bytes <= 1.01
    shares = plan.weight_bytes + plan.kv_cache_bytes + plan.recurrent_state_bytes + plan.working_bytes
    assert 0.99 * plan.usable_bytes < shares + plan.reserved_bytes <= plan.usable_bytes


def test_the_plan_for_405b_in_fp8_on_eight_h100s():
    flags = "--device", "h100-80gb", "--tensor-parallel-size", 8, "--json"
    plan = json.loads(run_meshserve("plan", ROOT / "scripts" / "llama-3.1-405b-fp8", *flags).stdout)
    fp8 = 124 * 3 * 53248 * 16384
    everything = 405_853_388_800
    assert 8 * plan["weight_bytes"] == pytest.approx(fp8 + 2 * (everything - fp8), rel=0.001)
    assert plan["kv_cache_bytes"] == plan["kv_cache_tokens"] * 504 * 1024 // 8
    shares = sum(plan[f"{part}_bytes"] for part in ("weight", "kv_cache", "working", "reserved"))
    assert 0.99 * plan["usable_bytes"] < shares <= plan["usable_bytes"]
    assert (plan["fits"], plan["longest_context"], plan["smallest_mesh"]) == (True, 131072, 8)
    assert plan["concurrency_at_typical_length"] == plan["kv_cache_tokens"] // 2048
    assert plan["tokens_per_second_one_stream"] == pytest.approx(3350 / 60.4, rel=0.01)


def test_a_plan_says_what_would_be_refused_or_lowered():
    report = plan_report(config_of("llama-3.1-8b"), "l4")
    assert report.fits
    assert report.max_model_len == report.longest_context < 131072
    assert (report.smallest_mesh, report.smallest_mesh_for_full_context) == (1, 2)
    assert "The context is lowered: the KV cache holds" in str(report)
    report = plan_report(config_of("llama-3.1-8b", max_model_len=100_000), "l4")
    assert not report.fits
    assert "It would be refused" in str(report)
    assert "lower max_model_len, or set tensor_parallel_size to 2" in report.shortfall


def test_the_plan_for_this_machine_is_what_the_engine_does(tiny_model, llm):
    report = plan_report(EngineConfig(model=tiny_model("llama3"), max_num_seqs=4, max_num_batched_tokens=32), None)
    info = llm._builder.info
    runner = llm._client.engine.runner
    assert (report.kv_cache_tokens, report.max_model_len) == (info.num_pages * info.page_size, info.max_model_len)
    assert report.weight_bytes == sum(weight.nbytes for weight in runner.executor.workers[0].weights)


def test_a_default_context_shrinks_to_the_cache_with_a_warning(open_llm, caplog):
    with caplog.at_level(logging.WARNING), open_llm(num_gpu_blocks_override=6) as llm:
        (result,) = llm.generate({"prompt_token_ids": [5] * 90}, SamplingParams(max_tokens=None, ignore_eos=True))
    assert "holds 96 tokens, fewer than the context of 256" in caplog.text
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (6, "length")


def test_the_cache_is_sized_in_bytes(open_llm):
    page_bytes = 2 * 2 * 3 * 16 * 8 * 4
    with open_llm(kv_cache_memory_bytes=20 * page_bytes + 1) as llm:
        assert llm._builder.info.num_pages == 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"max_model_len": 200, "num_gpu_blocks_override": 6},
            "holds 96 tokens.*lower max_model_len, or raise num_gpu",
        ),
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
    configure_jax(devices=1, gpu_memory_utilization=0.3)
    assert allocator_share() == 0.75


@pytest.mark.slow
def test_405b_in_bfloat16_takes_two_hosts_of_eight_h100s():
    assert not plan_report(config_of("llama-3.1-405b", tensor_parallel_size=8), "h100-80gb").fits
    sizes = {"tensor_parallel_size": 8, "pipeline_parallel_size": 2, "nnodes": 2}
    report = plan_report(config_of("llama-3.1-405b", **sizes), "h100-80gb")
    assert (report.fits, report.max_model_len, report.pipeline_layers) == (True, 131072, [63, 63])
    assert report.weight_bytes == pytest.approx(405.85e9 * 2 / 16, rel=0.001)


def test_the_tightest_stage_decides_and_replicas_add_up():
    def report(**sizes):
        return plan_report(config_of("llama-3.1-8b", pipeline_parallel_size=2, **sizes), "l4")

    even = report()
    uneven = report(pipeline_layers=[24, 8])
    doubled = report(data_parallel_size=2)
    assert uneven.kv_cache_tokens < even.kv_cache_tokens * 16 / 24
    assert doubled.kv_cache_tokens == 2 * even.kv_cache_tokens
    assert doubled.tokens_per_second_at_typical_length == 2 * even.tokens_per_second_at_typical_length
    assert doubled.tokens_per_second_one_stream == even.tokens_per_second_one_stream


def test_sliding_layers_let_gemma_hold_more_sequences_at_its_full_context():
    def report(**arguments):
        return plan_report(config_of("gemma-2-27b", tensor_parallel_size=4, **arguments), "a100-80gb")

    sliding = report()
    full = report(hf_overrides={"sliding_window": None})
    assert sliding.max_model_len == 8192
    assert sliding.concurrency_at_max_model_len / full.concurrency_at_max_model_len == pytest.approx(4 / 3, rel=0.02)


@pytest.mark.parametrize(("model", "card", "devices"), [("llava-v1.6-34b", "rtx-a6000", 2), ("phi-3-vision", "l4", 4)])
def test_vision_models_fit_with_their_encoders(model, card, devices):
    assert plan_report(config_of(model, tensor_parallel_size=devices), card).shortfall is None
