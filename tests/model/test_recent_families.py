"""The families since 2025 against transformers' stored outputs."""

import pytest

from meshserve.serving.cli.conversion import convert
from meshserve.serving.config.engine import EngineConfig
from tests.loading import assert_same_bits, load
from tests.references.compare import assert_matches, reference_cases, run_cases
from tests.tiny_recent import RECENT_FAMILIES

EXPERT_PARALLEL = {"enable_expert_parallel": True}
# Each kind of layer meets an uneven split here. `-m every_mesh` runs every family on every mesh.
USUAL_MESHES = {
    "gemma3_text": (1, {}),
    "gemma3": (2, {}),
    "gemma4_text": (1, {}),
    "gemma4": (1, {}),
    "qwen3_5_moe": (2, {}),
    "qwen3_vl_moe": (1, {}),
    "qwen2_5_vl": (1, {}),
    "gpt_oss": (4, {}),
    "deepseek_v3_fp8": (3, EXPERT_PARALLEL),
    "kimi_k25": (1, {}),
    "glm4_moe": (1, {}),
}


def meshes():
    for name, config in RECENT_FAMILIES.items():
        has_experts = "expert" in str(config)
        for mesh in [(1, {}), (2, {}), (3, {}), (4, {}), *[(3, EXPERT_PARALLEL), (4, EXPERT_PARALLEL)] * has_experts]:
            marks = () if mesh == USUAL_MESHES.get(name) else pytest.mark.every_mesh
            yield pytest.param(name, *mesh, marks=marks, id=f"{name}-{mesh[0]}{'-by-expert' * bool(mesh[1])}")


@pytest.mark.parametrize(("name", "devices", "arguments"), list(meshes()))
def test_a_family_matches_alone_in_a_batch_and_from_the_prefix_cache(open_llm, caplog, name, devices, arguments):
    cases = reference_cases(name)
    with open_llm(name, tensor_parallel_size=devices, max_num_seqs=3, **arguments) as llm:
        assert_matches(run_cases(llm, cases, prompt_logprobs=0), cases)
        for case in cases:
            (again,) = run_cases(llm, [case])
            assert_matches([again], [case])
            # A recurrent model resumes from a snapshot, which is a little before the prompt's end.
            assert again.num_cached_tokens >= (len(case["prompt"]) - (8 if "qwen3_5" in name else 1)) // 16 * 16
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


def test_a_language_model_alone_gives_the_same_text(open_llm, caplog):
    cases = [case for case in reference_cases("qwen2_5_vl") if "pictures" not in case]
    with open_llm("qwen2_5_vl", language_model_only=True, max_num_seqs=3) as llm:
        assert_matches(run_cases(llm, cases), cases)
    assert cases
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize("name", ["gemma4", "qwen3_vl_moe", "gpt_oss", "deepseek_v3_fp8"])
def test_convert_keeps_every_bit_of_tensors_that_are_stored_packed(tiny_model, tmp_path, name):
    convert(EngineConfig(model=tiny_model(name)), tmp_path / "converted", overwrite=False)
    assert_same_bits(load(tmp_path / "converted"), load(tiny_model(name)))
