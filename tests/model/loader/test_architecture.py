"""Configs that cannot be served."""

import json

import pytest

from meshserve import LLM
from tests.tiny_models import CONFIGS
from tests.tiny_recent import RECENT_FAMILIES

INT3 = {
    "quant_method": "compressed-tensors",
    "config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 3, "strategy": "group"}}},
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "config.json: model_type 'gpt2' is not supported"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "rope type 'dynamic' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "'low_freq_factor' is missing"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization 'hqq' is not supported; use a 16-bit"),
        ({"quantization_config": INT3}, "compressed-tensors with weights in int3 by group is not supported"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 1]}}, "two positive integers"),
        ({"hidden_size": None}, "'hidden_size' is missing"),
        ({"vocab_size": "301"}, "vocab_size must be a positive integer"),
        ({"num_key_value_heads": 2}, "9 attention heads cannot be shared among 2"),
        ({"num_hidden_layers": 3}, r"has no tensor model\.layers\.2\."),
        ({"tie_word_embeddings": False}, "has no tensor lm_head.weight"),
        ({"intermediate_size": 100}, r"has shape \(72, 101\), but config.json calls for \(72, 100\)"),
    ],
)
def test_a_config_that_cannot_be_served_is_named(folder, changes, message):
    (folder / "config.json").write_text(json.dumps(CONFIGS["llama3"] | changes))
    with pytest.raises(ValueError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("gemma2", {"dtype": "float16"}, "overflow float16"),
        ("gemma2", {"hf_overrides": {"layer_types": ["linear_attention"] * 4}}, "config.json: layer_types must"),
        ("mixtral", {"hf_overrides": {"num_experts_per_tok": 5}}, "cannot have 5 of 4 experts"),
        ("phi3", {"rope_scaling": {"long_factor": [1]}}, "must each have 6 numbers"),
        ("llama3", {"rope_scaling": {"type": "yarn", "factor": 2}, "max_model_len": 999}, "context is 512"),
        ("llava", {"rope_scaling": {"type": "yarn", "factor": 2}, "max_model_len": 9999}, "context is 1,024"),
        ("phi3_vision", {"mm_processor_kwargs": {"num_crop": 4}}, "a key of mm_processor_kwargs must be one of"),
        ("llava", {"hf_overrides": {"rope_scaling": {"type": "dynamic"}}}, "rope type 'dynamic' is not supported"),
        ("gemma2", {"hf_overrides": {"use_bidirectional_attention": True}}, "use_bidirectional_attention of true"),
        ("qwen3", {"hf_overrides": {"dual_chunk_attention_config": {"chunk_size": 8}}}, "dual_chunk_attention"),
        ("qwen3", {"task": "classify"}, "has no classifier"),
        ("qwen3", {"max_model_len": 257}, "the model's context is 256"),
        ("llava", {"hf_overrides": {"vision_config": {"model_type": "pixtral"}}}, "'pixtral' is not supported"),
        ("llava", {"hf_overrides": {"text_config": {"model_type": "gpt2"}}}, "'gpt2' is not supported"),
        ("llava", {"hf_overrides": {"vision_feature_layer": [-2, -3]}}, "one of the tower's layers"),
    ],
)
def test_what_is_not_supported_is_named(open_llm, name, arguments, message):
    with pytest.raises(ValueError, match=message):
        open_llm(name, **arguments)


def refusal(folder, config, files=()):
    """The folder has no weights, so a refusal that names the cause has come before any was looked for."""
    for name, contents in {"config.json": config, **dict(files)}.items():
        (folder / name).write_text(json.dumps(contents))
    with pytest.raises(ValueError, match="is not supported") as error:
        LLM(folder, skip_tokenizer_init=True)
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention of true"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping of 50"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, 'use_bidirectional_attention of "all"'),
        ("gemma4_text", {"per_layer_config": {"00": {"sliding_window": 4}}}, "sliding_window in per_layer_config"),
        ("gemma4_text", {"model_type": "gemma4_unified"}, "'gemma4_unified'"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func of "softmax"'),
        ("deepseek_v3", {"index_topk": 2048}, "index_topk"),
        ("glm4_moe", {"is_causal": False}, "is_causal of false"),
        ("glm4_moe", {"compression_config": INT3}, "int3 by group"),
        ("glm4_moe", {"quantization": {"bits": 4}}, "MLX"),
        ("gpt_oss", {"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'"),
        ("glm4_moe", {"model_type": "llava", "mm_vision_tower": "clip"}, "LLaVA's original releases"),
    ],
)
def test_a_setting_that_changes_the_mathematics_is_refused_before_any_weight(tmp_path, name, changes, named):
    assert named in refusal(tmp_path, RECENT_FAMILIES[name] | changes)


def test_settings_in_other_files_than_the_config_are_refused_too(tmp_path):
    assert "do_pan_and_scan" in refusal(
        tmp_path, RECENT_FAMILIES["gemma3"], {"preprocessor_config.json": {"do_pan_and_scan": True}}
    )
    assert "W4A8_AWQ" in refusal(
        tmp_path, CONFIGS["llama3"], {"hf_quant_config.json": {"quantization": {"quant_algo": "W4A8_AWQ"}}}
    )
