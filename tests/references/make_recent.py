"""Writes the tensor layouts of `tests/tiny_recent.py`, and transformers' float32 outputs for those models.

From the repository's root, in an environment with torch, transformers, Pillow and ml_dtypes:

    python -m tests.references.make_recent [NAME...]
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file
from safetensors.torch import load_file
from tokenizers import Tokenizer

from tests.pictures import picture
from tests.references.make import image_case, load_model, write_cases
from tests.tiny_models import VOCAB_SIZE
from tests.tiny_recent import IMAGE_TOKEN, LAYOUTS, RECENT_FAMILIES, has_images, recent_tensors, write_recent_model

TEXTS = {"Look:\n{} What is it?": [(161, 184)], "{}{}or {}, which comes last": [(90, 23), (30, 100), (1, 1)]}
_KIMI_PREFIX = "language_model."


def kind_of(name):
    return transformers.AutoModelForImageTextToText if has_images(name) else transformers.AutoModelForCausalLM


def reference_config(name):
    """Kimi's text model is DeepSeek's, and an FP8 model is run from its weights widened."""
    config = copy.deepcopy(RECENT_FAMILIES[name])
    config.pop("quantization_config", None)
    return config["text_config"] | {"model_type": "deepseek_v3"} if name == "kimi_k25" else config


def write_layout(name):
    with tempfile.TemporaryDirectory() as folder:
        kind_of(name).from_config(transformers.AutoConfig.for_model(**reference_config(name))).save_pretrained(folder)
        saved = load_file(Path(folder, "model.safetensors"))
    layout = {_KIMI_PREFIX * (name == "kimi_k25") + tensor: [*array.shape] for tensor, array in sorted(saved.items())}
    if name == "qwen3_vl_moe":
        # As they were published.
        layout |= {key: [shape[0], shape[2], shape[1]] for key, shape in layout.items() if ".experts." in key}
    LAYOUTS.mkdir(exist_ok=True)
    (LAYOUTS / f"{name}.json").write_text(json.dumps(layout, separators=(",", ":")) + "\n")


def load_reference(name, folder):
    tensors = {key.removeprefix(_KIMI_PREFIX * (name == "kimi_k25")): x for key, x in recent_tensors(name).items()}
    tensors = {key: x.astype(np.float32) for key, x in tensors.items()}
    for key in [key for key in tensors if key.endswith("_scale_inv")]:
        weight = tensors[key.removesuffix("_scale_inv")]
        weight *= np.kron(tensors.pop(key), np.ones((16, 16), np.float32))[: len(weight), : weight.shape[1]]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(reference_config(name)))
    return load_model(folder, kind_of(name))


def picture_case(name, folder, model, text, sizes):
    """The prompt is expanded as the family's processor does it. Some of those need torchvision, for video."""
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    family = {"gemma3": "Gemma3", "gemma4": "Gemma4"}.get(name, "Qwen2VL")
    given = getattr(transformers, f"{family}ImageProcessorPil")(**settings)(
        [picture(*size) for size in sizes], return_tensors="pt"
    )
    if name == "gemma3":
        marker = "<start_of_image>"
        given.pop("num_crops")
        runs = [f"\n\n{marker}{'<image_soft_token>' * 16}<end_of_image>\n\n"] * len(sizes)
    elif name == "gemma4":
        marker = "<|image|>"
        runs = [f"<|image>{marker * int(count)}<image|>" for count in given.pop("num_soft_tokens_per_image")]
    else:
        marker = "<|vision_start|><|image_pad|><|vision_end|>"
        runs = [
            marker.replace("<|image_pad|>", "<|image_pad|>" * int(grid.prod() // 4)) for grid in given["image_grid_thw"]
        ]
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text.format(*runs)).ids

    def inputs(token_ids):
        ids = torch.tensor([token_ids])
        types = "token_type_ids" if name == "gemma3" else "mm_token_type_ids"
        return {"input_ids": ids, types: (ids == IMAGE_TOKEN).long(), **given}

    return {"prompt_text": text.format(*[marker] * len(sizes)), "pictures": sizes} | image_case(
        model, prompt, inputs, 8
    )


def write_references(name):
    rng = np.random.RandomState(1)
    prompts = [rng.randint(VOCAB_SIZE, size=length).tolist() for length in (5, 70, 110)]
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_recent_model(name, temporary)
        model = load_reference(name, folder)
        cases = [image_case(model, prompt, lambda ids: {"input_ids": torch.tensor([ids])}, 14) for prompt in prompts]
        cases += [picture_case(name, folder, model, *each) for each in TEXTS.items()] if has_images(name) else []
        write_cases(name, cases)


if __name__ == "__main__":
    for name in sys.argv[1:] or RECENT_FAMILIES:
        if not name.endswith("_fp8"):
            write_layout(name)
        write_references(name)
