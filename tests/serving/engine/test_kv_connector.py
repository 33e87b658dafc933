"""KV pages that go to the host and come back, or go from one engine to another."""

import numpy as np
import pytest

from meshserve import SamplingParams
from tests.hosts import ONE_ROW, Job
from tests.tiny_heads import write_model_with_head

PROMPTS = [{"prompt_token_ids": np.random.RandomState(seed).randint(5, 250, 70).tolist()} for seed in range(6)]
PARAMS = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 0}
PREFILL = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": {"do_remote_decode": True}})
SMALL = {"max_num_seqs": 2, "max_model_len": 96}


def outcome(result):
    return result.outputs[0].token_ids, pytest.approx(result.outputs[0].cumulative_logprob, abs=1e-3)


def decode(llm, prompt, transfer=None):
    (result,) = llm.generate(prompt, SamplingParams(**PARAMS, extra_args={"kv_transfer_params": transfer}))
    return result


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("llama3", {"num_gpu_blocks_override": 8}),
        pytest.param(
            "llama3",
            {"num_gpu_blocks_override": 8, "tensor_parallel_size": 3, "kv_cache_dtype": "fp8"},
            marks=pytest.mark.slow,
        ),
        pytest.param("gemma4", {"num_gpu_blocks_override": 30}, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", {"num_gpu_blocks_override": 8}, marks=pytest.mark.slow),
    ],
)
def test_an_evicted_prefix_comes_back_from_the_host(open_llm, name, arguments):
    with open_llm(name, kv_offloading_size=0.01, **SMALL, **arguments) as llm:
        first = [decode(llm, prompt) for prompt in PROMPTS]
        again = llm.generate(PROMPTS, SamplingParams(**PARAMS))
        assert [result.num_cached_tokens for result in again] == [64] * len(PROMPTS)
        assert list(map(outcome, again)) == list(map(outcome, first))
        assert (llm._client.load.loaded_tokens > 0, llm._client.load.pages_in_use) == (True, 0)
        llm.reset_prefix_cache()
        assert decode(llm, PROMPTS[0]).num_cached_tokens == 0


@pytest.mark.slow
def test_a_speculation_heads_pages_go_along_and_the_hosts_limit_holds(open_llm, tmp_path):
    folder, config = write_model_with_head("eagle3", tmp_path)
    with open_llm(
        folder, speculative_config=config, kv_offloading_size=0.01, num_gpu_blocks_override=16, **SMALL
    ) as llm:
        first = [decode(llm, prompt) for prompt in PROMPTS]
        again = decode(llm, PROMPTS[0])
        assert (again.num_cached_tokens, outcome(again)) == (64, outcome(first[0]))
        size = 8 * llm._client.engine.runner.page_format.page_bytes / 2**30
    with open_llm(
        folder, speculative_config=config, kv_offloading_size=size, num_gpu_blocks_override=16, **SMALL
    ) as llm:
        assert [decode(llm, prompt).num_cached_tokens for prompt in PROMPTS * 2][len(PROMPTS)] == 0


@pytest.mark.slow
def test_a_replica_on_two_hosts_offloads_too(tiny_model):
    flags = "-tp", 2, "--kv-offloading-size", 0.01, "--num-gpu-blocks-override", 8, "--max-model-len", 96, *ONE_ROW
    with Job(tiny_model("llama3"), *flags) as job:
        job.start(0), job.start(1)
        client = job.client()
        results = [client.generate(prompt, SamplingParams(**PARAMS)) for prompt in [*PROMPTS, PROMPTS[0]]]
        assert (results[-1].num_cached_tokens, outcome(results[-1])) == (64, outcome(results[0]))


def test_a_prompt_is_computed_on_one_mesh_and_decoded_on_another(open_llm, llm, monkeypatch, caplog):
    monkeypatch.setenv("MESHSERVE_CLUSTER_SECRET", "known to both")
    expected = [outcome(decode(llm, prompt)) for prompt in PROMPTS]
    both = {"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}, **SMALL}
    with open_llm(**both) as one, open_llm(**both, tensor_parallel_size=3) as three:
        for number, (producer, consumer) in enumerate([(one, three), (three, one)]):
            transfer = producer.generate(PROMPTS[number], PREFILL)[0].kv_transfer_params
            result = decode(consumer, PROMPTS[number], transfer)
            assert (result.num_cached_tokens, outcome(result)) == (64, expected[number])
        with pytest.raises(ValueError, match="must be as a replica with this one's MESHSERVE_CLUSTER_SECRET"):
            decode(one, PROMPTS[2], transfer | {"remote_port": transfer["remote_port"] + 1})

        # It has not computed this one, and then it has gone.
        assert outcome(decode(one, PROMPTS[2], transfer)) == expected[2]
        three.close()
        result = decode(one, PROMPTS[3], transfer)
        assert (result.num_cached_tokens, outcome(result)) == (0, expected[3])
        assert "KV pages could not be loaded, so they are computed again" in caplog.text
        assert one._client.load.pages_in_use == 0


@pytest.mark.parametrize("change", ["rope", "weights"])
def test_another_models_pages_are_not_taken(open_llm, tiny_model, monkeypatch, caplog, change):
    monkeypatch.setenv("MESHSERVE_CLUSTER_SECRET", "known to both")
    both = {"kv_transfer_config": {"kv_role": "kv_both"}, **SMALL}
    overrides = {"rope_theta": 77.0} if change == "rope" else None
    with open_llm(**both) as producer, open_llm(**both, hf_overrides=overrides) as consumer:
        if change == "weights":
            producer.update_weights(tiny_model("llama3"))
        transfer = producer.generate(PROMPTS[0], PREFILL)[0].kv_transfer_params
        assert decode(consumer, PROMPTS[0], transfer).num_cached_tokens == 0
    assert "its pages are for" in caplog.text


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("qwen3_5", {"kv_offloading_size": 1}, "do not work with recurrent layers"),
        ("llama3", {"kv_offloading_size": 1, "pipeline_parallel_size": 2}, "one pipeline stage"),
        ("llama3", {"kv_transfer_config": {"kv_role": "kv_producer"}}, "needs MESHSERVE_CLUSTER_SECRET"),
        (
            "llama3",
            {"kv_transfer_config": {"kv_role": "kv_both", "kv_connector": "LMCacheConnectorV1"}},
            "kv_connector",
        ),
    ],
)
def test_what_cannot_work_is_refused(open_llm, name, arguments, message):
    with pytest.raises(ValueError, match=message):
        open_llm(name, **arguments)
