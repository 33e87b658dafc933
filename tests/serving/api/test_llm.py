"""The Python API as scripts and notebooks use it."""

import asyncio
import gc
import logging
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from meshserve import LLM, EngineError, SamplingParams
from meshserve.serving.config.engine import EngineConfig
from tests.references.compare import assert_matches, reference_cases, run_cases
from tests.tiny_models import BOS, END_OF_TURN, EOS, VOCAB_SIZE
from tests.waiting import wait_for

CASES = reference_cases("llama3")
CHAT = [{"role": "user", "content": "hello"}]
ENDLESS = SamplingParams(n=200, max_tokens=None, ignore_eos=True)


def tokens(llm, prompt="hello", **options):
    return llm.generate(prompt, SamplingParams(**options))[0].outputs[0].token_ids


def wait_until_idle(llm):
    wait_for(lambda: llm._client.load[:3] == (0, 0, 0))


def test_results_have_vllms_shape(llm):
    params = SamplingParams(n=2, max_tokens=5, logprobs=2, prompt_logprobs=1, ignore_eos=True)
    first, second = llm.generate(["hello", {"prompt_token_ids": np.array([9, 8, 7])}], params)
    assert (first.prompt, first.prompt_token_ids) == ("hello", llm.get_tokenizer().encode("hello"))
    assert (second.prompt, second.prompt_token_ids, second.finished) == (None, [9, 8, 7], True)
    assert second.prompt_logprobs[0] is None
    assert [next(iter(entry)) for entry in second.prompt_logprobs[1:]] == [8, 7]
    assert [output.index for output in first.outputs] == [0, 1]
    for output in first.outputs:
        assert (len(output.token_ids), output.finish_reason, output.finished()) == (5, "length", True)
        chosen = [entry[token] for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
        assert output.cumulative_logprob == pytest.approx(sum(item.logprob for item in chosen))
        for entry, item in zip(output.logprobs, chosen, strict=True):
            assert {other.rank for other in entry.values()} == {1, 2, item.rank}
    assert llm.generate([]) == []


def test_a_stream_joins_to_the_unstreamed_result(llm):
    params = SamplingParams(n=3, seed=1, max_tokens=60, stop=[" ", "ee"], logprobs=0)
    (whole,) = llm.generate("hello", params)
    pieces = list(llm.stream("hello", params))
    assert [piece.finished for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert any(isinstance(output.stop_reason, str) for output in whole.outputs)
    for output in whole.outputs:
        own = [part for piece in pieces for part in piece.outputs if part.index == output.index]
        assert "".join(part.text for part in own) == output.text
        assert [token for part in own for token in part.token_ids] == output.token_ids
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [output.finish_reason]
    wait_until_idle(llm)


def test_a_chat_gets_one_bos(llm):
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    for result in (*llm.chat([CHAT, parts]), next(llm.stream(CHAT))):
        assert result.prompt == "<s>user: hello<eot>assistant:"
        assert (result.prompt_token_ids[0], result.prompt_token_ids.count(BOS)) == (BOS, 1)


@pytest.mark.parametrize("eos", [EOS, END_OF_TURN])
def test_every_eos_of_the_generation_config_stops(llm, eos):
    (output,) = llm.chat(CHAT, SamplingParams(logit_bias={eos: 100}))[0].outputs
    assert (output.token_ids, output.text, output.finish_reason, output.stop_reason) == ([eos], "", "stop", None)
    assert tokens(llm, logit_bias={eos: 100}, ignore_eos=True, max_tokens=3) == [eos] * 3
    held_back = tokens(llm, logit_bias={eos: 100}, min_tokens=4)
    assert (len(held_back), held_back[-1]) == (5, eos)


def test_a_stop_token_is_named_as_the_reason(llm):
    case = CASES[1]
    params = SamplingParams(temperature=0, stop_token_ids=[case["output"][2]])
    (output,) = llm.generate({"prompt_token_ids": case["prompt"]}, params)[0].outputs
    assert (output.token_ids, output.stop_reason) == (case["output"][:3], case["output"][2])


def test_penalties_count_the_tokens_that_the_host_has_not_seen_yet(llm):
    # Each choice costs 2, so the two take turns, and the next request in the slot starts afresh.
    options = {"temperature": 0, "logit_bias": {10: 1000, 11: 1000}, "frequency_penalty": 2, "max_tokens": 60}
    first = tokens(llm, **options)
    assert 24 <= first.count(10) == 60 - first.count(11) <= 36
    assert tokens(llm, **options) == first


def test_a_seed_gives_the_same_samples_alone_in_a_crowd_and_after_preemption(llm, open_llm):
    seeded = SamplingParams(n=3, seed=7, max_tokens=50, top_p=0.9, presence_penalty=1.5, ignore_eos=True)
    alone = [output.token_ids for output in llm.generate("hello", seeded)[0].outputs]
    assert len({tuple(sample) for sample in alone}) == 3
    with open_llm(num_gpu_blocks_override=6) as cramped:
        crowd = cramped.generate(["other", "hello", "another"], [SamplingParams(), seeded, SamplingParams(top_k=2)])
        assert cramped._client.load.preemptions > 0
    assert [output.token_ids for output in crowd[1].outputs] == alone


def test_the_engines_seed_makes_unseeded_requests_repeatable(open_llm):
    def two_samples(seed):
        with open_llm(seed=seed, max_num_seqs=1) as llm:
            return tokens(llm), tokens(llm)

    first, second = two_samples(1)
    assert first != second
    assert two_samples(1) == (first, second) != two_samples(2)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "the prompt is empty"),
        ({"prompt_token_ids": []}, {}, "the prompt is empty"),
        ({"prompt_token_ids": [5] * 256}, {}, "256 tokens, which leaves no room.* 256"),
        ("x" * 1_000_000, {}, "1,000,000 characters"),
        ({"prompt_token_ids": [VOCAB_SIZE]}, {}, "token id 301, outside the vocabulary of 301"),
        ({"prompt_token_ids": [-1]}, {}, "token id -1"),
        ({"prompt_token_ids": [1.5]}, {}, "must be an integer"),
        ({"prompt": "a", "prompt_embeds": {}}, {}, "a prompt must be a string or"),
        ("\ud800", {}, "not valid Unicode"),
        (None, {}, "a prompt must be a string or"),
        ("a", {"logit_bias": {"9999999": 1}}, "logit_bias has token id 9999999"),
        ("a", {"stop_token_ids": [2**40]}, "stop_token_ids has token id"),
        ("a", {"logprobs": 21}, "max_logprobs is 20"),
    ],
    ids=lambda value: str(value)[:30].encode("unicode_escape").decode(),
)
def test_a_bad_request_is_named_and_harms_no_other(llm, prompt, options, message):
    running = llm.stream({"prompt_token_ids": CASES[1]["prompt"]}, SamplingParams(temperature=0, max_tokens=24))
    pieces = [next(running)]
    with pytest.raises(ValueError, match=f"prompt 1: .*{message}"):
        llm.generate(["fine", prompt], [SamplingParams(), SamplingParams(**options)])
    assert [token for piece in [*pieces, *running] for token in piece.outputs[0].token_ids] == CASES[1]["output"]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "messages is empty"),
        ("hello", "messages must be a list"),
        ([{"content": "a"}], r"messages\[0\] must have a role"),
        ([{"role": "user"}], "must be text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "a part that is not text"),
        ([{"role": "robot", "content": "a"}], "the chat template rejected the messages: no robots"),
    ],
)
def test_a_bad_conversation_is_named(llm, messages, message):
    with pytest.raises(ValueError, match=message):
        llm.chat(messages)


def test_settings_changed_after_construction_are_checked_too(llm):
    params = SamplingParams()
    params.temperature = float("nan")
    with pytest.raises(ValueError, match="temperature must be"):
        llm.generate("a", params)


def test_a_request_that_overflows_leaves_no_trace_in_the_pages(tiny_model, open_llm, tmp_path):
    folder = shutil.copytree(tiny_model("wide_heads"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = np.inf
    save_file(tensors, folder / "model.safetensors")
    with open_llm(folder, enable_prefix_caching=False) as llm:
        llm.generate({"prompt_token_ids": [0] * 100})
        cases = reference_cases("wide_heads")[:2]
        assert_matches(run_cases(llm, cases), cases)


def test_using_the_tokenizer_does_not_change_later_prompts(llm):
    tokenizer = llm.get_tokenizer()
    text = "a prompt of many tokens"
    expected = tokenizer.encode(text)
    tokenizer(text, truncation=True, max_length=4)
    assert llm.generate(text)[0].prompt_token_ids == expected


def test_a_fault_in_one_requests_output_ends_only_that_request(llm, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("meshserve.serving.frontend.outputs.completion.logprob_entry", None)
        with pytest.raises(EngineError, match="making this request's output failed"):
            llm.generate("hello", SamplingParams(logprobs=0))
    assert_matches(run_cases(llm, CASES), CASES)


def test_it_works_inside_a_running_event_loop_and_from_many_threads(llm):
    async def cell():
        with ThreadPoolExecutor(4) as threads:
            return run_cases(llm, CASES[:1]) + list(threads.map(lambda case: run_cases(llm, [case])[0], CASES[1:]))

    assert_matches(asyncio.run(cell()), CASES)


def test_an_interrupt_frees_the_pages_and_leaves_it_usable(llm):
    def interrupt():
        wait_for(lambda: llm._client.load.running)
        os.kill(os.getpid(), signal.SIGINT)

    wait_until_idle(llm)
    steps_before = llm._client.load.steps
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate("hello", ENDLESS)
    wait_until_idle(llm)
    assert llm._client.load.steps - steps_before < 200 * 250 // 4
    assert_matches(run_cases(llm, CASES), CASES)


def test_leaving_a_stream_aborts_it(llm):
    steps_before = llm._client.load.steps
    for _ in llm.stream("hello", ENDLESS):
        break
    wait_until_idle(llm)
    assert llm._client.load.steps - steps_before < 200 * 250 // 4


@pytest.mark.parametrize("how", ["close", "drop"])
def test_the_devices_are_freed_and_no_thread_is_left(open_llm, how):
    gc.collect()
    before = len(jax.live_arrays())
    threads = set(threading.enumerate())
    llm = open_llm()
    llm.generate("hello", SamplingParams(logprobs=1))
    assert len(jax.live_arrays()) > before
    if how == "close":
        llm.close()
    else:
        del llm
    assert not {"meshserve-engine", "meshserve-watchdog"} & {t.name for t in set(threading.enumerate()) - threads}
    assert len(jax.live_arrays()) <= before


def test_closing_ends_open_calls_and_refuses_new_ones(open_llm):
    with open_llm() as llm:
        stream = llm.stream("hello", ENDLESS)
        next(stream)
    with pytest.raises(EngineError, match="has been closed"):
        list(stream)
    with pytest.raises(EngineError, match="has been closed"):
        llm.generate("hello")


def test_a_failing_step_raises_instead_of_hanging(open_llm):
    with open_llm() as llm:
        llm._client.engine.runner.executor.workers[0].weights[0].delete()
        for _ in range(2):
            with pytest.raises(EngineError, match=r"rank 0 \(.*\): the engine failed in prefill step 1: .*deleted"):
                llm.generate("hello")


def test_a_one_off_call_compiles_only_what_it_needs(open_llm):
    with open_llm() as llm:
        tokens(llm, temperature=0)
        assert set(llm._client.engine.runner.executor.workers[0].programs) == {
            ("prefill", 32),
            ("decode", 1),
            ("compute_logits", 1),
        }


def test_meaningless_vllm_arguments_get_one_notice(open_llm, caplog):
    ignored = {"enforce_eager": True, "disable_custom_all_reduce": True, "trust_remote_code": True}
    with caplog.at_level(logging.WARNING):
        open_llm(tokenizer_mode="auto", swap_space=4, **ignored).close()
    (notice,) = caplog.messages
    assert all(name in notice for name in (*ignored, "tokenizer_mode", "swap_space"))


def test_a_missing_feature_is_an_error_only_if_it_is_asked_for():
    neutral = {"quantization": None, "kv_cache_dtype": "auto", "cpu_offload_gb": 0, "logits_processors": []}
    assert EngineConfig.from_arguments({"model": "any", **neutral}) == EngineConfig(model="any")
    with pytest.raises(ValueError, match="cpu_offload_gb=4 is not supported"):
        LLM("any", cpu_offload_gb=4)


def test_a_misspelt_argument_is_an_error():
    with pytest.raises(TypeError, match="unknown argument 'max_model_length'; did you mean 'max_model_len'"):
        LLM("any", max_model_length=5)


class TorchDtype:
    """torch is not installed here, and its dtypes are known only by how they print."""

    def __repr__(self):
        return "torch.float16"


@pytest.mark.parametrize("dtype", ["float16", "half", jnp.float16, np.float16, np.dtype("float16"), TorchDtype()])
def test_every_way_to_name_a_dtype(dtype):
    assert EngineConfig(model="any", dtype=dtype).dtype == "float16"


@pytest.mark.parametrize(
    "arguments",
    [
        {"dtype": "int8"},
        {"tensor_parallel_size": 0},
        {"gpu_memory_utilization": 90},
        {"max_num_seqs": 1.5},
        {"block_size": 7},
        {"block_size": 16.0},
        {"enable_prefix_caching": "no"},
    ],
    ids=str,
)
def test_a_bad_engine_argument_is_named(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
        LLM("any", **arguments)


def test_a_profile_names_the_hosts_work_and_the_models_parts(llm, tmp_path, caplog):
    llm.generate("Hello", SamplingParams(max_tokens=2))
    with llm.profile(tmp_path):
        llm.generate("Hello", SamplingParams(max_tokens=2))
    (trace,) = tmp_path.rglob("*.xplane.pb")
    for name in (b"schedule", b"execute", b"wait for tokens", b"layer_1", b"attention", b"mlp", b"head"):
        assert name in trace.read_bytes()

    assert "Nothing was recorded" not in caplog.text
    llm.profile(tmp_path)
    assert "Nothing was recorded" in caplog.text
    with pytest.raises(ValueError, match="the profile cannot be recorded"), llm.profile(trace / "below a file"):
        pass
    assert llm.generate("Hello")[0].finished
