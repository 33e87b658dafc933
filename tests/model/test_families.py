"""Each family against transformers' stored outputs."""

import pytest

from meshserve import LLM, SamplingParams
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.cli.conversion import convert
from meshserve.serving.config.engine import EngineConfig
from tests.loading import assert_same_bits, load, logprob_errors
from tests.pictures import as_file, data_url, image_chat, picture
from tests.references.compare import (
    SMOLVLM,
    assert_matches,
    reference_cases,
    run_cases,
    shortened,
)
from tests.tiny_models import FAMILIES
from tests.tiny_vision import VISION_FAMILIES

# Each runs on one mesh. What a mesh changes is in the shared layers, and each kind of layer meets an uneven split.
DEVICES = dict.fromkeys([*FAMILIES, *VISION_FAMILIES], 1) | {
    "gemma2": 2,
    "phi3": 2,
    "qwen2": 4,
    "qwen3_moe": 2,
    "llava": 4,
    "llava_interleave": 2,
}
ON_OLDER_JAX = {"qwen3_moe": pytest.mark.older_jax, "llava_next": pytest.mark.older_jax}


@pytest.mark.parametrize(
    ("name", "devices"), [pytest.param(*item, marks=ON_OLDER_JAX.get(item[0], ())) for item in DEVICES.items()]
)
def test_a_family_matches_before_and_after_convert(open_llm, tiny_model, tmp_path, caplog, name, devices):
    original = tiny_model(name)
    converted = tmp_path / "converted"
    convert(EngineConfig(model=original), converted, overwrite=False)
    # With the same weights on the mesh and the same metadata files, the engine cannot tell the two apart.
    assert_same_bits(load(converted, devices), load(original, devices))
    assert ModelFolder(str(converted)).metadata_files == ModelFolder(str(original)).metadata_files

    cases = reference_cases(name)
    with open_llm(converted if devices == 2 else original, tensor_parallel_size=devices, max_num_seqs=1) as llm:
        assert_matches(run_cases(llm, cases, prompt_logprobs=0), cases)
        again = run_cases(llm, cases)
        assert_matches(again, cases)
        assert [result.num_cached_tokens for result in again] == [(len(c["prompt"]) - 1) // 16 * 16 for c in cases]
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"sliding_window": 25}),
        ("qwen3", {"rope_scaling": {"attention_factor": 1.0}}),
    ],
    ids=str,
)
def test_the_references_notice_a_subtle_mistake(tiny_model, name, change):
    assert logprob_errors(load(tiny_model(name), overrides=change), reference_cases(name)[-1]).max() > 0.05


def test_longrope_takes_the_factors_that_suit_each_sequence_as_it_grows(open_llm):
    """The last two start alike, on either side of the original context, and so must not share pages."""
    cases = [*reference_cases("phi3_short"), *reference_cases("phi3_crossing"), reference_cases("phi3")[0]]
    with open_llm("phi3", tensor_parallel_size=2, max_num_seqs=2) as llm:
        assert_matches(run_cases(llm, cases), cases)
        plain = SamplingParams(temperature=0, max_tokens=14, ignore_eos=True)
        (result,) = llm.generate({"prompt_token_ids": cases[2]["prompt"]}, plain)
        assert result.outputs[0].token_ids == cases[2]["output"]


def test_sliding_layers_run_long_prompts_in_pages_that_could_not_hold_them_whole(open_llm):
    cases = reference_cases("gemma2")[1:] * 2
    # The longer takes 8 pages in each of the two groups.
    with open_llm("gemma2", num_gpu_blocks_override=13, max_num_seqs=2) as llm:
        assert llm._builder.info.max_model_len == 128
        assert_matches(run_cases(llm, cases), cases)


def test_the_image_token_is_the_tokenizers_where_the_config_disagrees(open_llm):
    cases = [shortened(case, 1) for case in reference_cases("llava")]
    with open_llm("llava", hf_overrides={"image_token_index": 1}, max_num_seqs=2) as llm:
        assert_matches(run_cases(llm, cases), cases)


def test_smolvlm2_is_idefics3_by_another_name(tiny_model):
    assert_same_bits(load(tiny_model("idefics3"), overrides={"model_type": "smolvlm"}), load(tiny_model("idefics3")))


@pytest.mark.slow
def test_smolvlm():
    (case,) = reference_cases("smolvlm")
    messages = image_chat(data_url(as_file(picture(*case["pictures"][0]))), text="Describe the picture.")
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "max_model_len": 512}
    with LLM(SMOLVLM, mm_processor_kwargs={"size": {"longest_edge": 1024}}, **limits) as llm:
        params = SamplingParams(temperature=0, max_tokens=len(case["output"]), logprobs=3, prompt_logprobs=0)
        assert_matches(llm.chat(messages, params), [case])
