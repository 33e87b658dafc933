"""FP8 checkpoints in every layout, and 16-bit ones that are quantized as they load."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

from meshserve import LLM
from meshserve.kernels_pallas.cpu.fp8 import CpuFp8Matmul
from meshserve.kernels_pallas.fp8.interface import FP8, Activations
from meshserve.model.quantization.config import read_quantization
from meshserve.model.quantization.eight_bit import EightBitLinear
from meshserve.serving.cli.conversion import convert
from meshserve.serving.config.engine import EngineConfig
from tests.fp8_models import LAYOUTS, RUN_WHOLE, fp8_tensors
from tests.loading import assert_same_bits, load, logprob_errors
from tests.references.compare import assert_matches, reference_cases, run_cases, shortened
from tests.tiny_models import CONFIGS, random_tensors


def restored_weights(model):
    """Each FP8 layer's real weights, put back together from the devices, by their stored names."""
    weights = {}
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, EightBitLinear):
            scale = np.kron(
                np.asarray(layer.weight_scale[...]), np.ones(layer.block_on_device(*layer.scheme.tables), np.float32)
            )
            by_shard = np.split(np.asarray(layer.weight[...]).astype(np.float32) * scale, len(layer.outputs[0].runs))
            first_row = 0
            for (rows, columns), module in layer.weight.slices:
                weight = np.full((rows.stored_size, columns.stored_size), np.nan, np.float32)
                for row_run, band in zip(rows.runs, by_shard, strict=True):
                    for column_run, block in zip(columns.runs, np.split(band, len(columns.runs), 1), strict=True):
                        weight[np.ix_(row_run, column_run)] = block[first_row:][: len(row_run), : len(column_run)]
                weights[".".join(map(str, ("model", *path[:-1], module or path[-1], "weight")))] = weight
                first_row += rows.width
    return weights


@pytest.mark.parametrize(
    ("name", "devices"), [*((name, 4) for name in LAYOUTS), ("fbgemm", 1), ("fp8_by_block", 1), ("fp8_by_block", 2)]
)
def test_every_layout_stays_in_8_bits_and_restores_exactly(tiny_model, name, devices):
    stored, expected = fp8_tensors(name)
    weights = restored_weights(load(tiny_model(name), devices))
    assert weights.keys() == {key for key in stored if stored[key].dtype == FP8}
    for key, weight in weights.items():
        np.testing.assert_array_equal(weight, expected[key])


@pytest.mark.parametrize(("name", "devices"), list(zip(RUN_WHOLE, (2, 1, 4), strict=True)))
def test_logprobs_equal_transformers_on_the_dequantized_weights(tiny_model, name, devices):
    assert logprob_errors(load(tiny_model(name), devices), reference_cases(name)[-1]).max() < 1e-3


def test_an_engine_gives_transformers_tokens_from_an_fp8_checkpoint(open_llm):
    cases = reference_cases("fbgemm")
    with open_llm("fbgemm", tensor_parallel_size=2, max_num_seqs=1) as llm:
        assert_matches(run_cases(llm, cases), cases)


def test_quantizing_at_load_is_the_same_on_any_mesh_and_within_rounding(tiny_model):
    alone, split = (restored_weights(load(tiny_model("llama3"), devices, quantization="fp8")) for devices in (1, 4))
    matrices = {key: value for key, value in random_tensors(CONFIGS["llama3"]).items() if "_proj" in key}
    assert alone.keys() == matrices.keys()
    for key, original in matrices.items():
        np.testing.assert_array_equal(alone[key], split[key])
        np.testing.assert_allclose(alone[key], original.astype(np.float32), rtol=1 / 16, atol=1e-5)


@pytest.mark.parametrize("name", ["llama3", "mixtral", "phi3", "llava"])
def test_convert_stores_what_quantizing_at_load_gives(tiny_model, tmp_path, name):
    convert(EngineConfig(model=tiny_model(name), quantization="fp8"), tmp_path / "fp8", overwrite=False)
    model = load(tmp_path / "fp8")
    assert_same_bits(model, load(tiny_model(name), quantization="fp8"))
    assert model.layers[0].mlp.down_proj.weight.dtype == FP8
    assert not any(weight.dtype == FP8 for weight in jax.tree.leaves(model.vision))


def test_quantized_fused_projections_stay_close(tiny_model):
    errors = logprob_errors(load(tiny_model("phi3"), quantization="fp8"), reference_cases("phi3")[0])
    assert 1e-3 < np.median(errors) < 0.3


def test_quantized_experts_stay_close(open_llm):
    case = shortened(reference_cases("mixtral")[1], 1)
    with open_llm("mixtral", quantization="fp8", tensor_parallel_size=2, max_num_seqs=1) as llm:
        (result,) = run_cases(llm, [case], prompt_logprobs=0)
    got = [entry[token].logprob for entry, token in zip(result.prompt_logprobs[1:], case["prompt"][1:], strict=True)]
    # The median, since a rounding can send a token to another expert.
    assert 1e-3 < np.median(np.abs(np.subtract(got, case["prompt_logprobs"]))) < 0.3


def test_a_cpu_widens_every_finite_code_exactly():
    codes = np.arange(256, dtype=np.uint8).view(FP8)
    weight = codes[np.isfinite(codes.astype(np.float32))][:, None]
    one = np.ones((1, 1), np.float32)
    got = CpuFp8Matmul()(one, weight, one, Activations(), np.float32)
    np.testing.assert_array_equal(got[0], weight[:, 0].astype(np.float32))


def test_a_cpu_holds_one_widened_weight_at_a_time():
    def step(x, weights):
        for weight in weights:
            x = CpuFp8Matmul()(x, weight, np.ones((512, 1), np.float32), Activations(), np.float32)
        return x

    shapes = jax.ShapeDtypeStruct((1, 512), np.float32), [jax.ShapeDtypeStruct((512, 512), FP8)] * 8
    assert jax.jit(step).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 2 * 512 * 512 * 4


def test_what_a_checkpoint_says_of_activations_is_kept():
    assert read_quantization(LAYOUTS["fbgemm"].config).scheme_for("any").activations == Activations(cap=1200)
    weights_only = json.loads(json.dumps(LAYOUTS["compressed_by_channel"].config))
    weights_only["config_groups"]["group_0"]["input_activations"] = None
    assert read_quantization(weights_only).scheme_for("any").activations == Activations(rounded=False)


def test_a_skipped_layer_does_not_skip_those_that_start_alike():
    quantization = read_quantization({"quant_method": "fp8", "ignored_layers": ["model.layers.1"]})
    assert [bool(quantization.expected_for(f"model.layers.{n}.mlp.up_proj")) for n in (1, 12)] == [False, True]


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP + "_scale": None}, f"has no tensor {UP}_scale"),
        ({UP + "_scale": np.ones((7, 1), np.float32)}, r"has shape \(7, 1\), but config.json calls for \(101, 1\)"),
        ({UP: np.ones((101, 72), np.float32)}, "run as one matmul, but are not quantized alike"),
        ({"model.embed_tokens.weight": np.ones((301, 72), FP8)}, "has no tensor model.embed_tokens.weight_scale"),
    ],
)
def test_a_faulty_tensor_is_named(tiny_model, tmp_path, changes, message):
    folder = shutil.copytree(tiny_model("fbgemm"), tmp_path / "model")
    tensors = fp8_tensors("fbgemm")[0] | changes
    save_file({key: value for key, value in tensors.items() if value is not None}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        LLM(folder)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_fp8_tensors_without_their_config_are_refused(folder, quantization):
    save_file(fp8_tensors("fbgemm")[0], folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"is stored as float8_e4m3fn, but config\.json calls for float32"):
        LLM(folder, quantization=quantization)
