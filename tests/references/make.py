"""Writes transformers' float32 outputs for the test models, and two .bin files, so that tests need no torch.

From the repository's root, in an environment with torch, transformers, Pillow and ml_dtypes:

    python -m tests.references.make [llama] [families] [vision]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.fp8_models import RUN_WHOLE, write_dequantized_model
from tests.pictures import picture
from tests.references.compare import SMOLLM2, SMOLVLM
from tests.references.phi3_vision import phi3_vision_inputs
from tests.tiny_models import CONFIGS, FAMILIES, VOCAB_SIZE, write_model
from tests.tiny_vision import VISION_FAMILIES, write_vision_model

TOP = 3
QUESTIONS = [
    "Why is the sky blue?",
    "Translate into French, and then explain each word: the café on the corner opens at half past seven, "
    "and closes when the last customer leaves.",
]


@torch.no_grad()
def reference_case(model, prompt, new_tokens, **sampling):
    ids = torch.tensor([prompt])
    options = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, pad_token_id=0, **sampling)
    model.generation_config.eos_token_id = None
    whole = model.generate(ids, options, attention_mask=torch.ones_like(ids))[0]
    assert len(whole) == len(prompt) + new_tokens
    return _case(prompt, whole, model(whole[None]).logits[0, :-1].log_softmax(-1), sampling)


def _case(prompt, whole, logprobs, sampling):
    chosen = logprobs.gather(1, whole[1:, None])[:, 0]
    top = logprobs[len(prompt) - 1 :].topk(TOP)
    return {
        "prompt": prompt,
        "sampling": sampling,
        "output": whole[len(prompt) :].tolist(),
        "prompt_logprobs": _rounded(chosen[: len(prompt) - 1]),
        "logprobs": _rounded(chosen[len(prompt) - 1 :]),
        "top_ids": top.indices.tolist(),
        "top_logprobs": _rounded(top.values),
    }


@torch.no_grad()
def image_case(model, prompt, inputs, new_tokens):
    """`inputs` makes the model's arguments from token ids. Each token is a whole pass, so no cache is involved."""
    whole = list(prompt)
    rows = []
    for _ in range(new_tokens):
        # Each position keeps its first result, since longrope changes the earlier ones as the sequence grows.
        rows += model(**inputs(whole)).logits[0, len(rows) :].log_softmax(-1)
        whole.append(int(rows[-1].argmax()))
    return _case(prompt, torch.tensor(whole), torch.stack(rows), {})


def _rounded(values):
    return values.double().numpy().round(5).tolist()


def load_model(source, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model


def write_cases(name, cases):
    made_by = json.dumps(f"transformers {transformers.__version__}, torch {torch.__version__}")
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    (Path(__file__).parent / f"{name}.json").write_text(f'{{"made_by": {made_by}, "cases": [\n{lines}\n]}}\n')


def _write_torch_files():
    """Each way that torch.save lays out a tensor. `tests/model/checkpoints/test_torch_files.py` knows the values."""
    numbers = torch.arange(24.0).reshape(4, 6)
    state = torch.nn.Module().state_dict()
    state |= {"plain": numbers, "transposed": numbers.T, "shared": numbers[2:], "scalar": torch.tensor(7.0)}
    state |= {"bfloat16": numbers.bfloat16(), "parameter": torch.nn.Parameter(numbers.half())}
    state["parameter"].is_initialized = state["bfloat16"].is_initialized = True
    torch.save(state, Path(__file__).with_name("legacy.bin"), _use_new_zipfile_serialization=False)
    torch.save(state | {"fp8": numbers.to(torch.float8_e4m3fn)}, Path(__file__).with_name("zipped.bin"))


def llama():
    rng = np.random.RandomState(0)
    prompts = [rng.randint(VOCAB_SIZE, size=length).tolist() for length in (1, 7, 16, 33, 100)]
    # Shares three pages with the one before.
    prompts.append(prompts[-1][:50] + prompts[1])
    for name in CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            model = load_model(write_model(name, folder))
            cases = [reference_case(model, prompt, 24) for prompt in prompts]
            if name == "llama3":
                cases.append(reference_case(model, prompts[3], 24, repetition_penalty=1.5))
            write_cases(name, cases)

    for name in RUN_WHOLE:
        with tempfile.TemporaryDirectory() as folder:
            model = load_model(write_dequantized_model(name, folder))
            write_cases(name, [reference_case(model, prompt, 12) for prompt in prompts[1:4]])

    _write_torch_files()
    model = load_model(SMOLLM2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    cases = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        case = reference_case(
            model, tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"], 20
        )
        cases.append(case | {"messages": messages, "text": tokenizer.decode(case["output"], skip_special_tokens=True)})
    write_cases("smollm2", cases)


def families():
    rng = np.random.RandomState(1)
    short, long = ([rng.randint(VOCAB_SIZE, size=length).tolist() for length in pair] for pair in ((5, 45), (70, 110)))
    for name in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            model = load_model(write_model(name, folder))
            # transformers chooses longrope's factors by each prompt's length.
            sets = {"phi3": long, "phi3_short": short} if name == "phi3" else {name: [short[0], *long]}
            if name == "phi3":
                write_cases(
                    "phi3_crossing",
                    [image_case(model, long[0][:58], lambda ids: {"input_ids": torch.tensor([ids])}, 14)],
                )
            for file, prompts in sets.items():
                write_cases(file, [reference_case(model, prompt, 14) for prompt in prompts])


def vision():
    texts = {"Look: <image> What is it?": [(161, 184)], "<image><image>or <image>": [(90, 23), (30, 100), (1, 1)]}
    for name in VISION_FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            write_vision_model(name, folder)
            write_cases(name, [_image_case_of(folder, text, sizes, 6) for text, sizes in texts.items()])

    # Half the usual size takes three tiles, and not nine.
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe the picture."}]}]
    text = transformers.AutoProcessor.from_pretrained(SMOLVLM).apply_chat_template(messages, add_generation_prompt=True)
    write_cases("smolvlm", [_image_case_of(SMOLVLM, text, [(640, 300)], 10, size={"longest_edge": 1024})])


def _image_case_of(source, text, sizes, new_tokens, **processing):
    images = [picture(*size) for size in sizes]
    if Path(source).is_dir() and json.loads(Path(source, "config.json").read_text())["model_type"] == "phi3_v":
        text = text.replace("<image>", "<|image_{}|>").format(*range(1, 4))
        model, prompt, inputs = phi3_vision_inputs(Path(source), text, images)
    else:
        model = load_model(source, transformers.AutoModelForImageTextToText)
        processor = transformers.AutoProcessor.from_pretrained(source, backend="pil")
        given = processor(text=text, images=images, return_tensors="pt", **processing)
        prompt = given.pop("input_ids")[0].tolist()
        _ = given.pop("attention_mask")

        def inputs(token_ids):
            return {"input_ids": torch.tensor([token_ids]), **given}

    return {"prompt_text": text, "pictures": sizes} | image_case(model, prompt, inputs, new_tokens)


if __name__ == "__main__":
    for group in (llama, families, vision):
        if group.__name__ in sys.argv or len(sys.argv) == 1:
            group()
