"""What scripts written for vLLM use beyond `LLM.generate`."""

import asyncio
import dataclasses
import importlib
import itertools
import json

import pytest

from meshserve import LLM, AsyncLLMEngine, LLMEngine, TokensPrompt, vllm_paths
from meshserve.engine.arg_utils import AsyncEngineArgs, EngineArgs
from meshserve.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams
from meshserve.utils.argparse_utils import FlexibleArgumentParser
from tests.tiny_models import EOS

PROMPT = TokensPrompt(prompt_token_ids=list(range(10, 45)))
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32}


def greedy(**settings):
    return SamplingParams(**{"temperature": 0, "max_tokens": 6, "ignore_eos": True} | settings)


def generate(llm, params, prompt=PROMPT):
    return llm.generate(prompt, params, use_tqdm=False)[0]


def test_every_path_has_its_names():
    for path, entries in vllm_paths.PATHS.items():
        module = importlib.import_module(f"meshserve.{path}")
        assert all(getattr(module, entry.split(":")[-1].split()[-1]) for entry in entries)


def test_a_scripts_own_command_line(tiny_model, llm):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--own_flag")
    parser.set_defaults(model=str(tiny_model("llama3")))
    line = "--max_num_seqs 4 --max-num-batched-tokens=32 --enforce-eager --max-model-len 64 -cc.level=0 --own_flag a"
    parsed = parser.parse_args(line.split())
    assert dataclasses.asdict(EngineArgs.from_cli_args(parsed))["max_model_len"] == 64
    assert vars(parsed).pop("own_flag") == "a"
    with LLM(**vars(parsed)) as own:
        assert own.llm_engine.model_config.max_model_len == 64
        assert generate(own, greedy()).outputs == generate(llm, greedy()).outputs


def test_each_output_kind_adds_up_to_the_same(llm):
    engine = llm.llm_engine
    assert isinstance(engine, LLMEngine)
    for kind in RequestOutputKind:
        engine.add_request(kind.name, PROMPT, greedy(output_kind=kind))
    engine.add_request("aborted", PROMPT, greedy(max_tokens=200))
    with pytest.raises(ValueError, match="still running"):
        engine.add_request("aborted", PROMPT, greedy())
    engine.abort_request(["aborted"])
    results = {kind.name: [] for kind in RequestOutputKind}
    while engine.has_unfinished_requests():
        for result in engine.step():
            results[result.request_id].append(result.outputs[0].token_ids)
    expected = generate(llm, greedy()).outputs[0].token_ids
    assert results["FINAL_ONLY"] == [expected]
    assert [*itertools.chain(*results["DELTA"])] == results["CUMULATIVE"][-1] == expected
    assert engine.step() == []


def test_async_requests_finish_abort_and_are_cancelled(tiny_model, llm):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tiny_model("llama3"), disable_log_requests=True, **SMALL))

    async def last(request_id, params, on_first=None):
        async for result in engine.generate(PROMPT, params, request_id):
            (output,) = result.outputs
            if on_first:
                await on_first()
        return output

    async def cancel():
        asyncio.current_task().cancel()

    async def run():
        long = greedy(max_tokens=200)
        requests = last("a", greedy()), last("b", long, lambda: engine.abort("b")), last("c", long, cancel)
        return await asyncio.gather(*requests, return_exceptions=True)

    finished, aborted, cancelled = asyncio.run(run())
    assert finished == generate(llm, greedy()).outputs[0]
    assert (aborted.finish_reason, type(cancelled)) == ("abort", asyncio.CancelledError)
    assert engine.get_num_unfinished_requests() == 0
    engine.shutdown()


def test_beam_search_finds_the_likeliest_of_the_likely_tokens(llm):
    def likeliest(tokens):
        entry = generate(llm, greedy(max_tokens=1, logprobs=3), {"prompt_token_ids": tokens}).outputs[0].logprobs[0]
        return [([*tokens, token], item.logprob) for token, item in entry.items()]

    pairs = [(second, a + b) for first, a in likeliest(PROMPT["prompt_token_ids"]) for second, b in likeliest(first)]
    best = sorted(pairs, key=lambda pair: -pair[1])[:3]
    (output,) = llm.beam_search([PROMPT], BeamSearchParams(beam_width=3, max_tokens=2, ignore_eos=True))
    assert [beam.tokens for beam in output.sequences] == [tokens for tokens, _ in best]
    assert [beam.cum_logprob for beam in output.sequences] == pytest.approx([total for _, total in best], abs=1e-4)


def test_best_of_keeps_the_likeliest_samples(llm):
    settings = {"seed": 1, "max_tokens": 3, "ignore_eos": True}
    every = generate(llm, SamplingParams(n=4, logprobs=0, **settings)).outputs
    best = generate(llm, SamplingParams(n=2, best_of=4, **settings)).outputs
    ranked = sorted(every, key=lambda output: -output.cumulative_logprob)
    assert [(each.index, each.token_ids, each.logprobs) for each in best] == [
        (n, ranked[n].token_ids, None) for n in (0, 1)
    ]


def test_the_further_settings(llm):
    params = greedy(detokenize=False, truncate_prompt_tokens=5, extra_args={"a": object()}).clone()
    result = generate(llm, params)
    assert (result.outputs[0].text, result.prompt_token_ids) == ("", PROMPT["prompt_token_ids"][-5:])


def test_metrics_and_resetting_the_prefix_cache(llm):
    def generated():
        return next(metric.value for metric in llm.get_metrics() if metric.name == "vllm:generation_tokens")

    generate(llm, greedy())
    before = generated()
    result = generate(llm, greedy())
    stats = result.metrics
    assert (result.num_cached_tokens, generated() - before, stats.num_generation_tokens) == (32, 6, 6)
    assert 0 < stats.queued_ts <= stats.scheduled_ts <= stats.first_token_ts < stats.last_token_ts
    assert llm.reset_prefix_cache()
    assert generate(llm, greedy()).num_cached_tokens == 0


def test_the_generation_config_and_its_overrides_apply(open_llm, folder, llm):
    tokens = generate(llm, greedy()).outputs[0].token_ids
    (folder / "generation_config.json").write_text(json.dumps({"presence_penalty": 1.5, "max_new_tokens": 9}))
    overrides = {"eos_token_id": [EOS, tokens[1]], "max_new_tokens": 4, "frequency_penalty": 0.5}
    with open_llm(folder, override_generation_config=overrides) as own:
        defaults = own.get_default_sampling_params()
        assert (defaults.presence_penalty, defaults.frequency_penalty, defaults.max_tokens) == (1.5, 0.5, 4)
        assert generate(own, greedy()).outputs[0].token_ids == tokens[:4]
        assert generate(own, greedy(ignore_eos=False)).outputs[0].token_ids == tokens[: tokens.index(tokens[1]) + 1]
