"""A model with recurrent state gives the same answers whatever the engine does with its sequences."""

import json

import pytest

from meshserve import SamplingParams
from tests.references.compare import assert_matches, prompt_of, reference_cases, run_cases
from tests.tiny_recent import RECENT_FAMILIES

CASES = reference_cases("qwen3_5")
TEXT_CASES = CASES[:3]


def test_after_preemption_with_several_samples_and_in_the_next_turn(open_llm):
    with open_llm("qwen3_5", num_gpu_blocks_override=12, max_num_seqs=3) as llm:
        # These need no logprobs, and so are fast-path decodes. Together they outgrow the pages.
        greedy = SamplingParams(n=3, temperature=1e-7, max_tokens=14, ignore_eos=True)
        long = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
        prompts = [{"prompt_token_ids": case["prompt"]} for case in (CASES[0], CASES[1], CASES[0])]
        together = llm.generate(prompts, long)
        assert llm._client.load.preemptions
        assert [result.outputs[0].token_ids for result in together] == [
            llm.generate(prompt | {"cache_salt": "alone"}, long)[0].outputs[0].token_ids for prompt in prompts
        ]
        for case in CASES[:4]:
            (result,) = llm.generate(prompt_of(case), greedy)
            assert [output.token_ids[: len(case["output"])] for output in result.outputs] == [case["output"]] * 3

        case = CASES[1]
        llm.generate(prompt_of(case), greedy)
        next_turn = case | {"prompt": case["prompt"] + case["output"][:12]}
        next_turn |= {key: case[key][12:] for key in ("output", "logprobs", "top_ids", "top_logprobs")}
        (result,) = run_cases(llm, [next_turn])
        assert_matches([result], [next_turn])
        assert result.num_cached_tokens == 80


def test_rejected_drafts_leave_the_state_as_it_was(open_llm):
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    with open_llm("qwen3_5", speculative_config=speculation, max_num_seqs=3) as llm:
        assert_matches(run_cases(llm, TEXT_CASES), TEXT_CASES)
        assert 0 < llm._client.load.draft_tokens > llm._client.load.accepted_tokens


def test_a_recurrent_model_cannot_be_the_draft(open_llm, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(RECENT_FAMILIES["qwen3_5"]["text_config"] | {"model_type": "qwen3_5_text"})
    )
    with pytest.raises(ValueError, match="take back rejected tokens"):
        open_llm("qwen3_5", speculative_config={"model": str(tmp_path), "num_speculative_tokens": 2})


@pytest.mark.slow
def test_in_a_pipeline_whose_first_stage_has_no_attention(open_llm):
    with open_llm("qwen3_5", pipeline_parallel_size=2, max_num_seqs=3) as llm:
        assert_matches(run_cases(llm, CASES), CASES)
