"""EAGLE-3 and MTP heads. A miswired one still gives the right text, so their own drafts and logits are compared."""

import functools
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from meshserve import SamplingParams, StructuredOutputsParams
from meshserve.model.layers.batch import PackedBatch
from meshserve.model.text.draft_head import DraftNetwork
from meshserve.serving.cli.conversion import convert
from meshserve.serving.cli.plan_report import plan_report
from meshserve.serving.config.engine import EngineConfig
from tests.servers import ROOT
from tests.serving.engine.spec_decode.test_speculation import SETTINGS, outcomes
from tests.tiny_heads import FEW_TOKENS, FORCED_TOKENS, write_model_with_head
from tests.tiny_models import byte_level_tokenizer

REFERENCES = json.loads((ROOT / "tests/references/heads.json").read_text())
USUAL_MESHES = {"eagle3": 2, "eagle3_speculators": 1, "deepseek_v3": 1, "qwen3_5_moe": 1}


@pytest.fixture(scope="session")
def with_head(tmp_path_factory):
    return functools.cache(lambda name: write_model_with_head(name, tmp_path_factory.mktemp(name)))


def record_drafts(llm):
    """Returns a list that gains each draft, with the length of the prompt and of the sequence that it is for."""
    runner = llm._client.engine.runner
    draft_with_head = runner.draft_with_head
    recorded = []

    def recording(sequences):
        drafts = draft_with_head(sequences)
        recorded.extend((len(each.request.prompt), each.length, draft) for each, draft in drafts.items())
        return drafts

    runner.draft_with_head = recording
    return recorded


@jax.jit
def head_logits(model, token_ids):
    """With no cache, for every position of a sequence that has a token after it."""
    batch = PackedBatch(jax.numpy.arange(len(token_ids) - 1), None)
    x, _ = model.embed(token_ids[:-1])
    tapped = []
    for layer, route in zip(model.own_layers, model.routes, strict=True):
        tapped += [x] * route.is_tapped
        x, _ = layer(x, model.config.ropes[route.rope].at(batch.positions), None, batch)
    network = DraftNetwork(model)
    state = network.head.merge(jax.numpy.hstack(tapped or [model.norm(x)]))
    return network.logits(network(token_ids[1:], state, None, batch, batch.positions >= 0)[0])


def meshes():
    for name in REFERENCES:
        for devices in (1, 2, 3):
            yield pytest.param(name, devices, marks=() if devices == USUAL_MESHES.get(name) else pytest.mark.every_mesh)


@pytest.mark.parametrize(("name", "devices"), list(meshes()))
def test_the_drafts_and_logits_are_the_references(open_llm, with_head, caplog, name, devices):
    folder, config = with_head(name)
    cases = {len(case["prompt"]): case for case in REFERENCES[name]}
    text = byte_level_tokenizer().decode(FORCED_TOKENS)
    forced = StructuredOutputsParams(choice=[text]) if name == "eagle3_speculators" else None
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, structured_outputs=forced)
    with open_llm(folder, speculative_config=config, tensor_parallel_size=devices, max_num_seqs=2) as llm:
        drafts = record_drafts(llm)
        # The second time, the longer prompt is in the prefix cache.
        for _ in range(2):
            results = llm.generate([{"prompt_token_ids": case["prompt"]} for case in cases.values()], params)
            assert [result.outputs[0].token_ids for result in results] == [case["output"] for case in cases.values()]
        assert results[1].num_cached_tokens == 32
        assert len(drafts) > 30
        assert [draft for *_, draft in drafts] == [cases[start]["drafts"][str(end)] for start, end, _ in drafts]
        if forced:
            by_position = llm._client.load.accepted_by_position
            assert by_position[0] > by_position[-1]
            assert sum(by_position) == llm._client.load.accepted_tokens
        # Recurrent layers run only on their cache.
        if "qwen3_5" not in name:
            case = cases[7]
            logits = head_logits(
                llm._client.engine.runner.executor.workers[0]._model, np.array(case["prompt"] + case["output"])
            )
            np.testing.assert_allclose(logits[-4:, :16], case["logits"], atol=1e-3)
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


def test_every_setting_gives_what_it_gives_without_a_head(open_llm, with_head):
    folder, config = with_head("eagle3_speculators")
    few = {"allowed_token_ids": FEW_TOKENS, "temperature": 5}
    params = [SamplingParams(max_tokens=30, seed=seed, **each) for seed, each in enumerate([*SETTINGS, few])]
    with open_llm(folder, max_num_seqs=2) as plain, open_llm(folder, speculative_config=config, max_num_seqs=2) as llm:
        assert outcomes(llm, ["Hello"] * len(params), params) == outcomes(plain, ["Hello"] * len(params), params)
        before = llm._client.load
        outcomes(llm, "Hello", params[-1])
        after = llm._client.load
    # The noise decides at this temperature. Were it not the sampler's own, under a fifth would be accepted.
    assert (after.accepted_tokens - before.accepted_tokens) / (after.draft_tokens - before.draft_tokens) > 0.4


def test_convert_keeps_an_mtp_head_and_plan_counts_it(open_llm, with_head, tmp_path):
    folder, config = with_head("deepseek_v3")
    convert(EngineConfig(model=folder), tmp_path / "converted", overwrite=False)
    case = REFERENCES["deepseek_v3"][0]
    with open_llm(tmp_path / "converted", speculative_config=config, max_num_seqs=2) as llm:
        drafts = record_drafts(llm)
        llm.generate({"prompt_token_ids": case["prompt"]}, SamplingParams(temperature=0, max_tokens=6))
    assert drafts[0][2] == case["drafts"][str(drafts[0][1])]

    def weight_bytes(layers, **arguments):
        changes = {"num_hidden_layers": layers}
        config = EngineConfig(model=ROOT / "scripts/deepseek-v3", hf_overrides=changes, **arguments)
        return plan_report(config, "h200").weight_bytes

    # It is one more layer of experts.
    assert weight_bytes(4, speculative_config=config) == pytest.approx(weight_bytes(5), rel=0.01)


def test_a_head_for_another_model_is_refused(open_llm, with_head):
    with pytest.raises(ValueError, match=r"it is for a hidden size of 48 and 301 tokens, but the model has .* 72"):
        open_llm(speculative_config=with_head("eagle3")[1])
    with pytest.raises(ValueError, match="names no MTP head"):
        open_llm(speculative_config={"method": "deepseek_mtp", "num_speculative_tokens": 1})


def test_a_heads_tensors_say_what_it_has_and_lacks(open_llm, tmp_path):
    folder, config = write_model_with_head("eagle3", tmp_path)
    file = folder / "head/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model_type": "qwen2"}))
    open_llm(folder, speculative_config=config).close()
    file = folder / "head/model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if name != "fc.weight"}, file)
    with pytest.raises(ValueError, match=r"head/model\.safetensors has no tensor fc\.weight"):
        open_llm(folder, speculative_config=config)
    (tmp_path / "mtp").mkdir()
    folder, config = write_model_with_head("deepseek_v3", tmp_path / "mtp")
    file = folder / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if ".layers.2." not in name}, file)
    with pytest.raises(ValueError, match="saved without its MTP head"):
        open_llm(folder, speculative_config=config)
