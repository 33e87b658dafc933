"""Embedders, rerankers and classifiers against the stored outputs of sentence-transformers and transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from meshserve import LLM, PoolingParams
from meshserve.serving.cli.conversion import convert
from meshserve.serving.cli.plan_report import plan_report
from meshserve.serving.config.engine import EngineConfig
from tests.tiny_pooling import MAX_LENGTH, POOLING_MODELS, QUERY, TEXTS

REFERENCES = json.loads((Path(__file__).parents[1] / "references" / "pooling.json").read_text())
USUAL_MESHES = {"bert_reranker": 2, "xlmr_classifier": 3, "qwen3_every_mode": 4}
CUT = {"truncate_prompt_tokens": -1, "use_tqdm": False}


def outputs(llm, method, texts):
    if method == "score":
        return [[result.outputs.score] for result in llm.score(QUERY, texts, **CUT)]
    if method == "classify":
        return [result.outputs.probs for result in llm.classify(texts, **CUT)]
    params = PoolingParams(prompt_name="query" if method == "embed_query" else None)
    return [result.outputs.embedding for result in llm.embed(texts, pooling_params=params, **CUT)]


def assert_matches(llm, name):
    for method, expected in REFERENCES[name].items():
        together = outputs(llm, method, TEXTS)
        alone = [outputs(llm, method, [text])[0] for text in TEXTS]
        for given in (together, alone):
            np.testing.assert_allclose(np.array(given)[:, : len(expected[0])], expected, atol=1e-4, rtol=1e-4)


def meshes():
    for name in POOLING_MODELS:
        for devices in (1, 2, 3, 4):
            marks = () if devices == USUAL_MESHES.get(name, 1) else pytest.mark.every_mesh
            yield pytest.param(name, devices, marks=marks)


@pytest.mark.parametrize(("name", "devices"), list(meshes()))
def test_a_model_matches_in_a_batch_and_alone(open_llm, caplog, name, devices):
    with open_llm(name, tensor_parallel_size=devices, max_model_len=MAX_LENGTH) as llm:
        assert_matches(llm, name)
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in REFERENCES if "/" in name])
def test_a_real_model_matches(name):
    with LLM(name) as llm:
        assert_matches(llm, name)


@pytest.mark.parametrize("name", ["bert_embedder", "qwen3_reranker"])
def test_a_converted_model_matches_in_a_pipeline(open_llm, tiny_model, tmp_path, name):
    convert(EngineConfig(model=tiny_model(name)), tmp_path / "converted", overwrite=False)
    with open_llm(tmp_path / "converted", pipeline_parallel_size=2) as llm:
        assert_matches(llm, name)


def test_a_language_model_embeds_when_it_is_told_to_and_uses_the_prefix_cache(open_llm, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3_embedder"), tmp_path / "model")
    (folder / "modules.json").unlink()
    with open_llm(folder, task="embed") as llm:
        first, again = (llm.embed(TEXTS[2], use_tqdm=False)[0] for _ in range(2))
    assert (first.num_cached_tokens, again.num_cached_tokens) == (0, 32)
    np.testing.assert_allclose(again.outputs.embedding, REFERENCES["qwen3_embedder"]["embed"][2], atol=1e-4)


def test_a_reranker_can_be_made_of_two_tokens_as_in_vllm(open_llm, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3_reranker"), tmp_path / "model")
    for file in ("modules.json", "sentence_bert_config.json"):
        (folder / file).unlink()
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["n", "y"]}
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    with open_llm(folder, hf_overrides=overrides, max_model_len=MAX_LENGTH) as llm:
        scores = [[result.outputs.score] for result in llm.score(QUERY, TEXTS, chat_template=template, **CUT)]
        with pytest.raises(ValueError, match="which ask for the score"):
            llm.score(QUERY, TEXTS, tokenization_kwargs={"truncation": True})
    np.testing.assert_allclose(scores, REFERENCES["qwen3_reranker"]["score"], atol=1e-4)


def test_plan_counts_an_encoder_and_its_pooler(tiny_model):
    report = plan_report(EngineConfig(model=tiny_model("bert_embedder"), dtype="float32"), "h100-80gb")
    stored = sum(file.stat().st_size for file in tiny_model("bert_embedder").rglob("*.safetensors"))
    assert (report.runner, report.fits, report.max_model_len) == ("pooling", True, MAX_LENGTH)
    assert report.weight_bytes == pytest.approx(stored, rel=0.1)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification is not supp"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "1_Pooling/config.json: pooling_mode"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "torch.nn.Mish"),
        ("2_Dense/config.json", {"in_features": 60}, "in_features of 60, but gets 180"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tiny_model, tmp_path, file, changes, message):
    folder = shutil.copytree(tiny_model("bert_embedder"), tmp_path / "model", ignore=lambda *_: ["model.safetensors"])
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        LLM(folder)
