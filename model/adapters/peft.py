"""Reads and writes the folders of the PEFT library. No JAX."""

import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from meshserve.model.adapters.adapter import Adapter, LoRAWeights
from meshserve.model.checkpoints.checkpoint import list_tensors, open_checkpoint
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.readers import Readers
from meshserve.model.checkpoints.staging import replace_file
from meshserve.model.checkpoints.transfer import read_whole

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
FILES = CONFIG, WEIGHTS, "adapter_model.bin"
_PREFIX = "base_model.model."
_LORA_TENSOR = re.compile(r"(.+)\.lora_([AB])\.weight")
# A layer's name within the language model, however a vision model or a version of transformers nests it.
_LAYER = re.compile(r"(?:(?:model|language_model|text_model)\.)*(.*)")
# PEFT saves the frozen tables beside an adapted head.
_FROZEN = re.compile(r".*\blm_head\.base_layer\.weight")
# And beside any adapter, if it is asked to or cannot find the base to compare the vocabularies' sizes.
_TABLES = "embed_tokens", "lm_head"
_TABLE = re.compile(rf".*\b({'|'.join(_TABLES)})\.(?:base_layer\.)?weight")
# Settings that make it something else than plain LoRA. Every variant's is named in one of the last two ways.
_VARIANTS = re.compile(
    "modules_to_save|trainable_token_indices|layer_replication|target_parameters|alora_invocation_tokens|lora_bias|"
    "fan_in_fan_out|use_(?!rslora).*|(?!eva_).*_config"
)
# The other ways to start an adapter also change the base weights.
_PLAIN = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none", None),
    "use_rslora": (True, False, None),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}


def read_peft(folder: ModelFolder, readers: Readers, open_base: Callable[[], ModelFolder]) -> Adapter:
    """Reads a plain LoRA adapter, folding its scale into `lora_b`. Any other kind raises ValueError."""
    # What is here comes first, so that an adapter in the hub's cache loads offline.
    formats = sorted(FILES[1:], key=lambda name: not folder.has(name))
    weights = next((name for name in formats if not folder.missing_files([name], readers)), WEIGHTS)
    folder.fetch([CONFIG, weights], readers)
    config = folder.read_json(CONFIG)
    if isinstance(saved := config.get("modules_to_save"), list) and all(name in _TABLES for name in saved):
        # They are compared with the base's below.
        del config["modules_to_save"]
    for key in [*_PLAIN, *config]:
        if config.get(key) not in _PLAIN[key] if key in _PLAIN else config[key] and _VARIANTS.fullmatch(key):
            raise ValueError(f"{folder.path / CONFIG} sets {key} to {config.get(key)!r}, which is not supported")
    file = folder.path / weights
    (stored,) = readers.map(lambda file: {n: read_whole(t, readers) for n, t in list_tensors(file).items()}, [file])

    pairs: dict[str, dict[str, np.ndarray]] = {}
    for name, array in stored.items():
        if (match := _LORA_TENSOR.fullmatch(name.removeprefix(_PREFIX))) and array.ndim == 2 and array.size:
            pairs.setdefault(match[1], {})[match[2]] = array.astype(np.float32)
        elif (table := _TABLE.fullmatch(name)) and not _FROZEN.fullmatch(name):
            if not _is_the_bases(table[1], array, open_base(), readers):
                raise ValueError(
                    f"{file} has a copy of {table[1]} that is not the base model's; merge the adapter into it"
                )
        elif not _FROZEN.fullmatch(name):
            raise ValueError(f"{file} has {name!r}, and only the lora_A and lora_B of linear layers are supported")
    if not pairs:
        raise ValueError(f"{file} has no lora_A or lora_B")
    layers = {}
    for module, pair in pairs.items():
        if len(pair) < 2 or len(pair["A"]) != pair["B"].shape[1]:
            raise ValueError(f"{file} lacks a lora_A and a lora_B of one rank for {module!r}")
        layers[_LAYER.sub(r"\1", module)] = LoRAWeights(pair["A"], pair["B"] * _scale(config, module, len(pair["A"])))
    return Adapter.of(layers)


def _is_the_bases(table: str, copy: np.ndarray, base: ModelFolder, readers: Readers) -> bool:
    """Whether a table is the base model's, but for the type that it was saved in."""
    tensors = open_checkpoint(base, "auto", readers).tensors
    # Of two tied tables, either may be the one that was saved.
    named = (name for each in (table, *_TABLES) for name in tensors if re.search(rf"\b{each}\.weight$", name))
    if not (name := next(named, None)) or tuple(tensors[name].shape) != copy.shape:
        return False
    original = read_whole(tensors[name], readers)
    if original.dtype == np.int8 and (scale := tensors.get(f"{name}_scale")):
        # The base's table has been rounded to steps of this size.
        step = read_whole(scale, readers).astype(np.float32).reshape(len(original), -1)
        return step.shape[1] == 1 and bool((np.abs(original * step - copy.astype(np.float32)) <= step).all())
    return np.array_equal(original.astype(copy.dtype), copy)


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    try:
        patterns = config.get("alpha_pattern") or {}
        alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(alphas, config.get("lora_alpha", 8)) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (TypeError, AttributeError, re.error) as error:
        raise ValueError(f"lora_alpha or alpha_pattern in {CONFIG} cannot be used: {error}") from None


def write_peft(folder: Path, modules: Mapping[str, LoRAWeights], alpha: float, base: str) -> None:
    """Writes an adapter. `modules` has transformers' full module names, and unscaled weights of one rank."""
    tensors = {
        f"{_PREFIX}{module}.lora_{letter}.weight": np.ascontiguousarray(matrix)
        for module, weights in modules.items()
        for letter, matrix in zip("AB", weights, strict=True)
    }
    # A short name such as q_proj would also match in an image encoder.
    targets = sorted({re.escape(re.sub(r"\d+(?=\.)", "N", module)).replace("N", r"\d+") for module in modules})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "inference_mode": True}
    config |= {"r": len(next(iter(modules.values())).lora_a), "lora_alpha": alpha, "target_modules": "|".join(targets)}
    replace_file(folder / WEIGHTS, safetensors.numpy.save(tensors, {"format": "pt"}))
    replace_file(folder / CONFIG, json.dumps(config, indent=2).encode())
