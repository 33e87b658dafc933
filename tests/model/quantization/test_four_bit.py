"""4-bit and int8 checkpoints, as each format's own library wrote them, against transformers on the same weights."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from meshserve import LLM, LoRARequest, SamplingParams
from meshserve.model.quantization.method import dequantized
from meshserve.serving.cli.conversion import convert
from meshserve.serving.cli.plan_report import plan_report
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.frontend.inputs.adapters import read_adapter
from tests.loading import assert_same_bits, load, logprob_errors
from tests.quantized_models import QUANTIZED_MODELS
from tests.references.compare import assert_matches, largest_logprob_error, reference_cases, run_cases, shortened
from tests.references.tuning import ADAPTERS
from tests.servers import ROOT


def meshes():
    for number, name in enumerate(QUANTIZED_MODELS):
        for devices in (1, 2, 3, 4):
            yield pytest.param(name, devices, marks=() if devices == 2 + number % 3 else pytest.mark.every_mesh)


@pytest.mark.parametrize(("name", "devices"), list(meshes()))
def test_logprobs_equal_transformers_on_the_dequantized_weights(tiny_model, caplog, name, devices):
    errors = logprob_errors(load(tiny_model(name), devices), reference_cases(name)[-1])
    assert errors.max() < 1e-3
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("awq", {"tensor_parallel_size": 2}),
        ("gptq_mixed", {}),
        ("gpt_oss_mxfp4", {"tensor_parallel_size": 3, "enable_expert_parallel": True}),
    ],
)
def test_an_engine_gives_transformers_tokens_on_the_native_kernels(open_llm, name, arguments):
    cases = reference_cases(name)
    with open_llm(name, four_bit_backend="native", max_num_seqs=2, **arguments) as llm:
        assert_matches(run_cases(llm, cases), cases)


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize(
    ("settings", "bits"),
    [({"quant_method": "awq"}, 4 + 20 / 128), ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4 + 8 / 16)],
)
def test_llama_8b_takes_about_as_much_room_as_its_files(settings, bits, devices):
    overrides = {"quantization_config": settings | {"ignore": ["lm_head"]}}
    config = EngineConfig(model=ROOT / "scripts/llama-3.1-8b", hf_overrides=overrides, tensor_parallel_size=devices)
    stored = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) * bits / 8 + 2 * 128256 * 4096 * 2
    assert 1 <= devices * plan_report(config, "h100-80gb").weight_bytes / stored < 1.02


@pytest.mark.parametrize("name", ["awq", "w4a16_asymmetric", "compressed_nvfp4", "gpt_oss_mxfp4"])
def test_convert_keeps_every_bit(tiny_model, tmp_path, name):
    convert(EngineConfig(model=tiny_model(name)), tmp_path / "converted", overwrite=False)
    assert_same_bits(load(tmp_path / "converted"), load(tiny_model(name)))


@pytest.mark.parametrize("name", ["awq", "gptq_mixed", "modelopt_nvfp4", "gpt_oss_mxfp4"])
def test_plan_knows_the_weights_from_the_config_alone(tiny_model, name):
    report = plan_report(EngineConfig(model=tiny_model(name), dtype="float32"), "h100-80gb")
    assert report.weight_bytes == sum(leaf.nbytes for leaf in jax.tree.leaves(load(tiny_model(name))))


@pytest.mark.parametrize("name", ["llama3", "mixtral", "phi3", "awq"])
def test_convert_makes_a_4_bit_model_that_stays_close(tiny_model, tmp_path, name):
    convert(EngineConfig(model=tiny_model(name)), tmp_path / "int4", overwrite=False, quantize="int4")
    model = load(tmp_path / "int4", 2)
    assert (model.layers[0].self_attn.o_proj.weight.dtype, model.embed_tokens.weight.dtype) == (np.uint8, np.int8)
    assert 1e-3 < np.median(logprob_errors(model, reference_cases(name)[-1])) < 0.6


def test_rounding_to_4_bits_loses_under_a_tenth(tiny_model):
    scheme = load(tiny_model("w4a16")).layers[0].mlp.down_proj.scheme
    weight = np.random.default_rng(0).standard_normal((64, 250), np.float32)
    assert np.std(dequantized(scheme, *scheme.quantize(weight).values()) - weight) < 0.085


def test_an_adapter_is_tuned_and_served_on_4_bit_weights(open_llm, tmp_path):
    example = "the quick brown fox"
    with open_llm("awq", enable_lora=True, max_num_seqs=1) as llm:
        losses = llm.tune(
            [{"text": example}], output_dir=tmp_path / "lora", steps=8, learning_rate=0.02, use_tqdm=False
        )
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        results = llm.generate([example] * 2, params, lora_request=[None, LoRARequest("fox", 1, tmp_path / "lora")])
    before, after = (-np.mean([next(iter(entry.values())).logprob for entry in r.prompt_logprobs[1:]]) for r in results)
    assert before == pytest.approx(losses[0], rel=0.1)
    assert after < losses[0] / 2


def test_an_fp8_cache_uses_the_checkpoints_scales(open_llm, folder):
    """Keys and values that are far past FP8's range, with scales that bring them back."""
    tensors = {key: tensor.astype(np.float32) for key, tensor in load_file(folder / "model.safetensors").items()}
    for layer in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
        for projection, power in {"q": -1, "k": 1, "v": 1, "o": -1}.items():
            tensors[f"{layer}.{projection}_proj.weight"] *= 4096.0**power
        tensors |= {f"{layer}.{kind}_proj.{kind}_scale": np.full((), 4096, np.float32) for kind in "kv"}
    save_file(tensors, folder / "model.safetensors")
    case = shortened(reference_cases("llama3")[0], 4)
    errors = []
    for model in (folder, "llama3"):
        with open_llm(model, kv_cache_dtype="fp8", max_num_seqs=1) as llm:
            errors.append(largest_logprob_error(run_cases(llm, [case], prompt_logprobs=0)[0], case))
    assert errors[0] == pytest.approx(errors[1], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq", {"desc_act": True}, "act-order"),
        ("gptq", {"bits": 3}, "weights in 3 bits"),
        ("w8a8", {"format": "int-quantized", "config_groups": {"a": {"weights": {"num_bits": 4}}}}, "as in W4A8"),
        ("awq", {"version": "gemv"}, "gemv packing"),
        ("awq", {"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
    ],
)
def test_what_is_not_supported_is_refused_before_the_weights_are_looked_for(
    tiny_model, tmp_path, name, changes, message
):
    folder = shutil.copytree(tiny_model(name), tmp_path / "model", ignore=lambda *_: ["model.safetensors"])
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        LLM(folder)


@pytest.mark.parametrize("model", ["someone/Model-GGUF", "someone/Model-GGUF:Q4_K_M", "model-q4_0.gguf"])
def test_gguf_is_refused_by_its_name(model):
    with pytest.raises(ValueError, match="is in GGUF, which is not supported"):
        LLM(model)


def test_act_order_is_refused_even_if_the_config_denies_it(tiny_model, tmp_path):
    file = shutil.copytree(tiny_model("gptq"), tmp_path / "model") / "model.safetensors"
    save_file({name: x[::-1].copy() if "g_idx" in name else x for name, x in load_file(file).items()}, file)
    with pytest.raises(ValueError, match="act-order"):
        load(file.parent, 1)


def test_an_adapters_copy_of_the_table_fits_the_int4_conversion_of_its_base(tiny_model, tmp_path):
    convert(EngineConfig(model=tiny_model("llama3")), tmp_path / "int4", overwrite=False, quantize="int4")
    table = load_file(tiny_model("llama3") / "model.safetensors")["model.embed_tokens.weight"].astype(np.float32)
    file = shutil.copytree(ADAPTERS / "plain", tmp_path / "adapter") / "adapter_model.safetensors"

    def read(copy):
        save_file(load_file(file) | {"base_model.model.model.embed_tokens.weight": copy}, file)
        return read_adapter("mine", str(file.parent), EngineConfig(model=tmp_path / "int4"))

    assert read(table).layers
    with pytest.raises(ValueError, match="not the base model's"):
        read(table * 1.1)
