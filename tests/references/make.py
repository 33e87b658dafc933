"""Writes transformers' float32 outputs for the test models, and two .bin files, so that tests need no torch.

From the repository's root, in an environment with torch, transformers and ml_dtypes:

    python -m tests.references.make
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.fp8_models import RUN_WHOLE, write_dequantized_model
from tests.references.compare import SMOLLM2
from tests.tiny_models import CONFIGS, VOCAB_SIZE, write_model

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
    logprobs = model(whole[None]).logits[0, :-1].log_softmax(-1)
    chosen, top = logprobs.gather(1, whole[1:, None])[:, 0], logprobs[len(prompt) - 1 :].topk(TOP)
    return {
        "prompt": prompt,
        "sampling": sampling,
        "output": whole[len(prompt) :].tolist(),
        "prompt_logprobs": _rounded(chosen[: len(prompt) - 1]),
        "logprobs": _rounded(chosen[len(prompt) - 1 :]),
        "top_ids": top.indices.tolist(),
        "top_logprobs": _rounded(top.values),
    }


def _rounded(values):
    return values.double().numpy().round(5).tolist()


def _load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")


def _write(name, cases):
    made_by = json.dumps(f"transformers {transformers.__version__}, torch {torch.__version__}")
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    Path(__file__).with_name(f"{name}.json").write_text(f'{{"made_by": {made_by}, "cases": [\n{lines}\n]}}\n')


def _write_torch_files():
    """Each way that torch.save lays out a tensor. `tests/model/test_torch_files.py` knows the values."""
    numbers = torch.arange(24.0).reshape(4, 6)
    state = torch.nn.Module().state_dict()
    state |= {"plain": numbers, "transposed": numbers.T, "shared": numbers[2:], "scalar": torch.tensor(7.0)}
    state |= {"bfloat16": numbers.bfloat16(), "parameter": torch.nn.Parameter(numbers.half())}
    state["parameter"].is_initialized = state["bfloat16"].is_initialized = True
    torch.save(state, Path(__file__).with_name("legacy.bin"), _use_new_zipfile_serialization=False)
    torch.save(state | {"fp8": numbers.to(torch.float8_e4m3fn)}, Path(__file__).with_name("zipped.bin"))


def main():
    rng = np.random.RandomState(0)
    prompts = [rng.randint(VOCAB_SIZE, size=length).tolist() for length in (1, 7, 16, 33, 100)]
    # Shares three pages with the one before.
    prompts.append(prompts[-1][:50] + prompts[1])
    for name in CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            model = _load(write_model(name, folder))
            cases = [reference_case(model, prompt, 24) for prompt in prompts]
            if name == "llama3":
                cases.append(reference_case(model, prompts[3], 24, repetition_penalty=1.5))
            _write(name, cases)

    for name in RUN_WHOLE:
        with tempfile.TemporaryDirectory() as folder:
            model = _load(write_dequantized_model(name, folder))
            _write(name, [reference_case(model, prompt, 12) for prompt in prompts[1:4]])

    _write_torch_files()
    model, tokenizer = _load(SMOLLM2), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    cases = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        case = reference_case(
            model, tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"], 20
        )
        cases.append(case | {"messages": messages, "text": tokenizer.decode(case["output"], skip_special_tokens=True)})
    _write("smollm2", cases)


if __name__ == "__main__":
    main()
