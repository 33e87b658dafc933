"""Serving LoRA adapters that peft wrote, against its stored outputs."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from meshserve import LoRARequest, SamplingParams
from meshserve.serving.engine.worker import segments
from tests.references.compare import assert_matches, reference_cases, run_cases, shortened
from tests.references.tuning import ADAPTERS, request_for

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
WEIGHTS = "adapter_model.safetensors"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def adapted(open_llm):
    with open_llm(**LORA) as llm:
        yield llm


@pytest.fixture
def adapter(tmp_path):
    """One that the test may change."""
    return shutil.copytree(ADAPTERS / "plain", tmp_path / "adapter")


def assert_a_mixed_batch_matches(llm, **params):
    named = [(name, case) for name in ("plain", "uneven") for case in reference_cases(f"adapters/{name}")]
    named.insert(1, (None, reference_cases("llama3")[1]))
    names, cases = zip(*named, strict=True)
    assert_matches(run_cases(llm, cases, list(map(request_for, names)), **params), cases)


def test_adapters_and_the_base_share_a_batch(adapted):
    assert_a_mixed_batch_matches(adapted, prompt_logprobs=0)


def test_with_xlas_matmuls_as_on_a_gpu(open_llm):
    with open_llm(**LORA, max_num_seqs=1, matmul_backend="xla") as llm:
        assert_a_mixed_batch_matches(llm)


@pytest.mark.slow
def test_on_a_pipeline_of_split_stages(open_llm):
    with open_llm(**LORA, max_num_seqs=1, tensor_parallel_size=2, pipeline_parallel_size=2) as llm:
        assert_a_mixed_batch_matches(llm)


@pytest.mark.slow
def test_with_one_slot_few_pages_speculation_and_segments(open_llm, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_LAYERS", 1)
    ngram = {"method": "ngram", "num_speculative_tokens": 1}
    limits = {"max_loras": 1, "max_num_seqs": 2, "num_gpu_blocks_override": 4}
    with open_llm(**LORA | limits, speculative_config=ngram) as llm:
        assert_a_mixed_batch_matches(llm)


@pytest.mark.parametrize(
    ("base", "name", "outputs", "devices"),
    [("fp8_by_block", "plain", "plain_over_fp8", 1), ("phi3", "fused", "fused", 2)],
)
def test_other_bases(open_llm, base, name, outputs, devices):
    cases = [shortened(reference_cases(f"adapters/{outputs}")[-1], 1)]
    with open_llm(base, **LORA, max_num_seqs=1, tensor_parallel_size=devices) as llm:
        assert_matches(run_cases(llm, cases, request_for(name), prompt_logprobs=0), cases)


def scale_up(adapter, alpha):
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": alpha}))


def test_a_rewritten_adapter_is_another_and_compiles_nothing(adapted, adapter, count_compiles):
    def run(request):
        (result,) = adapted.generate(
            "A prompt that fills more than two whole pages of the cache", GREEDY, lora_request=request
        )
        return result.num_cached_tokens, tuple(result.outputs[0].token_ids)

    run(None)
    _, base = run(None)
    compiled = count_compiles()
    request = LoRARequest("mine", 1, adapter)
    answers = []
    # More than there are slots, and then the first again.
    for alpha in 5, 10, 20, 5:
        scale_up(adapter, alpha)
        cached, answer = run(request)
        again = run(request)
        assert cached == (32 if answer in answers else 0)
        assert again == (32, answer)
        answers.append(answer)
    assert len({base, *answers}) == 4
    assert run(None) == (32, base)
    assert count_compiles() == compiled


def test_chat_and_stream_take_adapters(adapted):
    messages = [{"role": "user", "content": "Hello"}]
    plain = request_for("plain")
    whole = adapted.chat(messages, GREEDY, lora_request=plain)[0].outputs[0].token_ids
    streamed = [
        token for each in adapted.stream(messages, GREEDY, lora_request=plain) for token in each.outputs[0].token_ids
    ]
    assert streamed == whole != adapted.chat(messages, GREEDY)[0].outputs[0].token_ids


def assert_refused(llm, adapter, message):
    with pytest.raises(ValueError, match=f"adapter 'mine' cannot be used: .*{message}"):
        llm.generate("Hello", GREEDY, lora_request=LoRARequest("mine", 1, adapter))


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"modules_to_save": ["norm"]},
        {"init_lora_weights": "pissa"},
        {"target_parameters": ["mlp.experts.down_proj"]},
    ],
    ids=str,
)
def test_what_is_not_plain_lora_is_refused_by_name(adapted, adapter, change):
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert_refused(adapted, adapter, f"sets {next(iter(change))} to")


@pytest.mark.parametrize(
    ("shapes", "value", "message"),
    [
        ({f"{Q_PROJ}.lora_A.weight": (4, 70)}, 0, "made for another model"),
        ({f"{Q_PROJ}.lora_A.weight": (9, 72), f"{Q_PROJ}.lora_B.weight": (72, 9)}, 0, "rank 9, but max_lora_rank is 8"),
        ({f"{Q_PROJ}.lora_A.weight": (3, 72)}, 0, "of one rank"),
        ({f"{Q_PROJ}.lora_A.weight": (4, 72)}, np.nan, "not finite"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": (4, 301)}, 0, "lora_embedding_A"),
        ({f"base_model.model.vision.fc1.lora_{letter}.weight": (4, 4) for letter in "AB"}, 0, "adapts 'vision.fc1'"),
    ],
)
def test_tensors_that_do_not_fit_are_named(adapted, adapter, shapes, value, message):
    changed = {name: np.full(shape, value, np.float32) for name, shape in shapes.items()}
    save_file(load_file(ADAPTERS / "plain" / WEIGHTS) | changed, adapter / WEIGHTS)
    assert_refused(adapted, adapter, message)


def test_saved_copies_of_the_tables_must_be_the_bases(adapted, adapter, tiny_model):
    base = {
        name: array for file in tiny_model("llama3").glob("*.safetensors") for name, array in load_file(file).items()
    }
    table = base["model.embed_tokens.weight"].astype(np.float32)
    tensors = load_file(ADAPTERS / "plain" / WEIGHTS)

    def save(copy):
        copies = {f"base_model.model.{name}.weight": copy for name in ("model.embed_tokens", "lm_head")}
        save_file(tensors | copies, adapter / WEIGHTS)

    save(table)
    requests = [LoRARequest("mine", 1, folder) for folder in (adapter, ADAPTERS / "plain")]
    with_copies, without = adapted.generate(["Hello"] * 2, GREEDY, lora_request=requests)
    assert (with_copies.outputs, with_copies.lora_request) == (without.outputs, requests[0])
    save(table + 0.01)
    assert_refused(adapted, adapter, "that is not the base model's")


def test_missing_and_cut_files_are_named(adapted, adapter):
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    assert_refused(adapted, adapter, WEIGHTS)
    (adapter / WEIGHTS).unlink()
    assert_refused(adapted, adapter, WEIGHTS)
    assert_refused(adapted, adapter / "nowhere", "nowhere")


def test_an_adapter_needs_enable_lora(llm):
    with pytest.raises(ValueError, match="enable_lora=True"):
        llm.generate("Hello", lora_request=request_for("plain"))
