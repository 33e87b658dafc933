"""Speculation changes how many steps an output takes, and nothing else."""

import collections
import itertools
import json

import numpy as np
import pytest
from scipy import stats

from meshserve import SamplingParams, StructuredOutputsParams
from tests.references.compare import assert_matches, reference_cases, run_cases

# A random model copies nothing, but a single token of it often recurs.
NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
FEW_TOKENS = {"logit_bias": {70: 30, 71: 30, 72: 30}}
SETTINGS = [
    {"temperature": 0, "logprobs": 2},
    {"temperature": 0, **FEW_TOKENS},
    {"top_k": 3, "temperature": 0.5},
    {"frequency_penalty": 0.3, "repetition_penalty": 1.02, **FEW_TOKENS},
    {"stop_token_ids": [72], "min_tokens": 14, **FEW_TOKENS},
    {"allowed_token_ids": [70, 71], "stop": ["ccdd", "ddcc"], "include_stop_str_in_output": True},
    {"allowed_token_ids": [70, 71], "bad_words": ["ccc"]},
    {"structured_outputs": StructuredOutputsParams(regex="(abc[01]){6}!")},
]


@pytest.fixture(scope="module", params=["n-grams", "itself as the draft"])
def speculating(request, open_llm, tiny_model):
    own = {"model": tiny_model("llama3"), "num_speculative_tokens": 3, "backoff": False}
    with open_llm(speculative_config=NGRAMS if request.param == "n-grams" else own) as llm:
        yield llm


def outcomes(llm, prompts, params):
    results = llm.generate(prompts, params, use_tqdm=False)
    outputs = [output for result in results for output in result.outputs]
    return [(o.token_ids, o.text, o.finish_reason, o.stop_reason, [*map(sorted, o.logprobs or [])]) for o in outputs]


def test_greedy_output_is_that_of_transformers(speculating):
    cases = reference_cases("llama3")
    assert_matches(run_cases(speculating, cases, prompt_logprobs=0), cases)
    for case in cases:
        assert_matches(run_cases(speculating, [case]), [case])
    assert speculating._client.load.drafts


def test_every_setting_gives_what_it_gives_without_drafts(speculating, llm):
    params = [SamplingParams(max_tokens=40, seed=seed, **settings) for seed, settings in enumerate(SETTINGS)]
    expected = outcomes(llm, ["Hello"] * len(params), params)
    before = speculating._client.load
    assert [outcomes(speculating, "Hello", each)[0] for each in params] == expected
    alone = speculating._client.load
    assert alone.accepted_tokens - before.accepted_tokens > 20
    assert alone.steps - before.steps < sum(len(token_ids) for token_ids, *_ in expected)
    assert outcomes(speculating, ["Hello"] * len(params), params) == expected


def test_sampled_output_keeps_its_distribution(speculating, llm):
    """Against the model's own probabilities, for every way that four tokens of two kinds can fall."""
    prompt = [70, 71, 71, 70, 70, 71]
    kinds = (70, 71)
    temperature = 3
    endings = list(itertools.product(kinds, repeat=4))
    scored = llm.generate(
        [{"prompt_token_ids": [*prompt, *ending]} for ending in endings],
        SamplingParams(max_tokens=0, prompt_logprobs=0),
    )
    logprobs = {
        ending[:length]: result.prompt_logprobs[len(prompt) + length - 1][ending[length - 1]].logprob
        for ending, result in zip(endings, scored, strict=True)
        for length in range(1, 5)
    }

    def chance(start):
        weights = [np.exp(logprobs[*start[:-1], kind] / temperature) for kind in kinds]
        return weights[kinds.index(start[-1])] / sum(weights) * (chance(start[:-1]) if start[1:] else 1)

    params = SamplingParams(n=2, max_tokens=4, temperature=temperature, logit_bias=dict.fromkeys(kinds, 100))
    before = speculating._client.load
    drawn = [ids for _ in range(100) for ids, *_ in outcomes(speculating, {"prompt_token_ids": prompt}, params)]
    after = speculating._client.load
    assert after.accepted_tokens - before.accepted_tokens > 30
    counts = collections.Counter(map(tuple, drawn))
    assert stats.chisquare([counts[e] for e in endings], [len(drawn) * chance(e) for e in endings]).pvalue > 0.001


def test_tokens_that_the_draft_model_lacks(open_llm, tiny_model, folder):
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"vocab_size": 429}))
    params = SamplingParams(temperature=0, max_tokens=9, logit_bias={400: 100, 70: 1}, stop_token_ids=[410])
    smaller = {"model": tiny_model("llama3"), "num_speculative_tokens": 3, "backoff": False}
    with open_llm(folder, load_format="dummy", speculative_config=smaller) as llm:
        assert outcomes(llm, {"prompt_token_ids": [70, 420]}, params)[0][0] == [400] * 9
        assert llm._client.load.drafts


@pytest.mark.slow
def test_on_a_mesh_with_sliding_windows_and_too_few_pages(open_llm, tiny_model):
    cases = reference_cases("mistral")
    own = {"model": tiny_model("mistral"), "num_speculative_tokens": 9, "backoff": False}
    with open_llm("mistral", speculative_config=own, num_gpu_blocks_override=5, tensor_parallel_size=2) as llm:
        assert_matches(run_cases(llm, cases), cases)
        assert llm._client.load.accepted_tokens


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle", "num_speculative_tokens": 2}, "the method in speculative_config must be one of"),
        ({"method": "ngram"}, "needs num_speculative_tokens"),
        ({"num_speculative_tokens": 2}, 'needs either "method": "ngram" or "mtp", or a draft'),
        (NGRAMS | {"num_speculative_tokens": 0}, "num_speculative_tokens in speculative_config must be"),
        (NGRAMS | {"prompt_lookup_min": 4, "prompt_lookup_max": 2}, "prompt_lookup_max in speculative_config"),
        ({"model": "", "num_speculative_tokens": 2}, "the model in speculative_config is empty"),
        ({"model": "/nowhere", "num_speculative_tokens": 2}, "the draft model cannot be used: .*nowhere"),
        (NGRAMS | {"lookup": 2}, "a key of speculative_config must be one of"),
    ],
)
def test_a_bad_config_is_named(open_llm, config, message):
    with pytest.raises(ValueError, match=message):
        open_llm(speculative_config=config)


def test_a_draft_model_with_another_vocabulary_is_refused(open_llm, folder):
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"vocab_size": 5000}))
    with pytest.raises(ValueError, match="the draft model has 5,000 tokens and the served one 301"):
        open_llm(speculative_config={"model": folder, "num_speculative_tokens": 2})
