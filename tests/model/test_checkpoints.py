import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from meshserve import LLM, SamplingParams
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.loading import load_weights
from meshserve.model.checkpoints.safetensors_files import SafetensorsFiles
from meshserve.model.layers.weight import Placement
from meshserve.model.text.decoder import Decoder
from meshserve.model.text.families import read_architecture
from meshserve.sharding.mesh import build_mesh
from tests.references.compare import assert_matches, reference_cases, run_cases
from tests.tiny_models import CONFIGS, VOCAB_SIZE, random_tensors


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama3"), tmp_path / "model")


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIGS["llama3"] | changes))


def test_each_device_reads_only_its_slice(tiny_model):
    reads = []

    class RecordedFiles(SafetensorsFiles):
        def read(self, name, index):
            reads.append((name, (piece := super().read(name, index)).size))
            return piece

    folder = ModelFolder(str(tiny_model("llama2")))
    config, stored_name = read_architecture(folder)
    declared = Decoder(config, Placement(build_mesh(4), np.dtype("float32")))
    load_weights(declared, RecordedFiles(folder), stored_name, lambda array: None)
    for name, tensor in random_tensors(CONFIGS["llama2"]).items():
        sizes = [size for read, size in reads if read == name]
        assert sum(sizes) == tensor.size
        assert len(sizes) == (1 if "norm" in name else 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "config.json: model_type 'gpt2' is not supported"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope type 'yarn' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "'original_max_position_embeddings' is missing"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized checkpoints are not supported"),
        ({"hidden_size": None}, "'hidden_size' is missing"),
        ({"vocab_size": "301"}, "vocab_size must be a positive integer"),
        ({"num_key_value_heads": 2}, "9 attention heads cannot be shared among 2"),
        ({"num_hidden_layers": 3}, r"has no tensor model\.layers\.2\."),
        ({"tie_word_embeddings": False}, "has no tensor lm_head.weight"),
        ({"intermediate_size": 100}, r"has shape \(72, 101\), but config.json calls for \(72, 100\)"),
    ],
)
def test_a_config_that_cannot_be_served_is_named(folder, changes, message):
    change_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    ("file", "keep_bytes", "message"),
    [
        ("config.json", None, "config.json is missing"),
        ("config.json", 20, "config.json is not valid JSON"),
        ("model.safetensors", None, "model.safetensors is missing"),
        ("model.safetensors", 50_000, "model.safetensors is damaged or cut short"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", 20, "the tokenizer in .* cannot be read"),
    ],
)
def test_a_missing_or_cut_file_is_named(folder, file, keep_bytes, message):
    if keep_bytes:
        (folder / file).write_bytes((folder / file).read_bytes()[:keep_bytes])
    else:
        (folder / file).unlink()
    with pytest.raises(ValueError, match=message):
        LLM(folder)


def test_a_path_that_is_no_folder_is_named(folder):
    with pytest.raises(ValueError, match="is not a folder"):
        LLM(folder / "missing")
    with pytest.raises(ValueError, match="is a file; give the folder"):
        LLM(folder / "config.json")


def test_a_folder_as_users_keep_it_gives_the_same_answers(folder, open_llm):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, folder / "model.safetensors")
    (folder / "consolidated.safetensors").write_bytes(b"not for us")
    saved_by_notepad = json.dumps(CONFIGS["llama3"], indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    (folder / "config.json").write_bytes(saved_by_notepad)
    with open_llm(folder) as llm:
        cases = reference_cases("llama3")[:1]
        assert_matches(run_cases(llm, cases), cases)


def test_dummy_weights_need_only_a_config(tmp_path, open_llm):
    change_config(tmp_path)
    with open_llm(tmp_path, load_format="dummy", tensor_parallel_size=2) as llm:
        params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=0)
        (output,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, params)[0].outputs
        assert len(output.token_ids) == 8
        assert max(output.token_ids) < VOCAB_SIZE
        assert np.isfinite(output.cumulative_logprob)
        assert all(len(weight.devices()) == 2 for weight in jax.tree.leaves(llm._engine.runner._weights))
        with pytest.raises(ValueError, match="a text prompt needs a tokenizer"):
            llm.generate("text")
