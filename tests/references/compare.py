"""Runs the stored reference cases through an engine."""

import json
from pathlib import Path

import numpy as np

from meshserve import SamplingParams
from tests.pictures import picture

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def reference_cases(name):
    return json.loads((Path(__file__).parent / f"{name}.json").read_text())["cases"]


def shortened(case, tokens):
    return case | {key: case[key][:tokens] for key in ("output", "logprobs", "top_ids", "top_logprobs")}


def prompt_of(case):
    if "pictures" not in case:
        return {"prompt_token_ids": case["prompt"]}
    return {"prompt": case["prompt_text"], "multi_modal_data": {"image": [picture(*size) for size in case["pictures"]]}}


def run_cases(llm, cases, lora_request=None, **params):
    prompts = list(map(prompt_of, cases))
    greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 3}
    each = [SamplingParams(max_tokens=len(case["output"]), **greedy, **case["sampling"], **params) for case in cases]
    return llm.generate(prompts, each, use_tqdm=False, lora_request=lora_request)


def assert_matches(results, cases):
    """Float32: the same greedy tokens, and logprobs within 1e-3."""
    for result, case in zip(results, cases, strict=True):
        (output,) = result.outputs
        assert result.prompt_token_ids == case["prompt"]
        assert output.token_ids == case["output"]
        assert largest_logprob_error(result, case) < 1e-3
        for entry, ids, logprobs in zip(output.logprobs, case["top_ids"], case["top_logprobs"], strict=True):
            np.testing.assert_allclose([entry[token].logprob for token in ids], logprobs, atol=1e-3)


def largest_logprob_error(result, case):
    """Over the prompt, if it was scored, and over the output up to where a rounding tips a choice the other way."""
    (output,) = result.outputs
    errors = []
    if result.prompt_logprobs:
        scored = zip(result.prompt_logprobs[1:], case["prompt"][1:], case["prompt_logprobs"], strict=True)
        errors += [entry[token].logprob - expected for entry, token, expected in scored]
    for entry, chosen, token, expected in zip(
        output.logprobs, output.token_ids, case["output"], case["logprobs"], strict=True
    ):
        errors.append(entry[token].logprob - expected if token in entry else np.inf)
        if chosen != token:
            break
    return float(np.nan_to_num(np.abs(errors), nan=np.inf).max())
