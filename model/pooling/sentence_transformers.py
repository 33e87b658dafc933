"""Reads sentence-transformers' files: modules.json, each module's config, and the model's prompts."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from meshserve.model.checkpoints.folder import MODULES, ModelFolder, StoredConfig
from meshserve.model.pooling.config import MODES, DenseConfig

_OLD_MODE_KEYS = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"
# By the name of torch's class.
_DENSE_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
# The modules that may come after each.
_FOLLOWERS = {
    None: ("Transformer",),
    "Transformer": ("Pooling", "LogitScore"),
    "Pooling": ("Dense", "Normalize"),
    "Dense": ("Dense", "Normalize"),
}


@dataclass(frozen=True)
class Modules:
    """What the modules after the transformer do. A folder that lists none has the defaults."""

    modes: tuple[str, ...] = ()
    include_prompt: bool = True
    dense: tuple[DenseConfig, ...] = ()
    normalize: bool = False
    # LogitScore's token for "no", if it has one, and then the one for "yes".
    label_token_ids: tuple[int, ...] = ()


def read_modules(folder: ModelFolder) -> Modules:
    modules = Modules()
    previous = None
    for kind, path in folder.modules:
        name = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        if name not in _FOLLOWERS.get(previous, ()) or (name == "Transformer" and path):
            raise ValueError(
                f"{folder.path / MODULES}: the module {kind} in {path!r} is not supported; the modules must be a "
                "Transformer at the top of the folder, and then LogitScore, or Pooling, any Dense and Normalize"
            )
        previous = name
        if name != "Transformer":
            with reading(folder, f"{path}/config.json", required=name != "Normalize") as stored:
                modules = _with_module(modules, name, path, stored)
    return modules


@contextlib.contextmanager
def reading(folder: ModelFolder, name: str, *, required: bool = False) -> Iterator[StoredConfig]:
    """Gives a file's settings, and names the file in any error that they cause."""
    stored = StoredConfig(folder.read_json(name) if required or folder.has(name) else {})
    with folder.config_error_context(name):
        yield stored


def read_text_settings(folder: ModelFolder, *, takes_messages: bool) -> dict[str, Any]:
    """The fields of `PoolingConfig` that say what happens to a text before it is tokenized."""
    with reading(folder, "sentence_bert_config.json") as stored:
        processing = stored.section("processing_kwargs")
        if unknown := processing.keys() - {"chat_template"}:
            raise ValueError(f"{', '.join(sorted(unknown))} in processing_kwargs is not supported")
        has_template = "message" in stored.section("modality_config")
        if has_template and not takes_messages:
            raise ValueError("message in modality_config is not supported for an embedder")
        settings = {
            "lower_case": bool(stored.get("do_lower_case")),
            "template_options": processing.section("chat_template") if has_template else None,
        }
    with reading(folder, "config_sentence_transformers.json") as stored:
        prompts = {name: text or "" for name, text in stored.section("prompts").items()}
        if not all(isinstance(text, str) for text in prompts.values()):
            raise ValueError("each of prompts must be a string")
        stored.require("default_prompt_name", *prompts)
        return settings | {"prompts": prompts, "default_prompt_name": stored.get("default_prompt_name")}


def read_usual_length(folder: ModelFolder) -> int | None:
    """The length at which sentence-transformers cuts a text. Newer releases keep it with the tokenizer."""
    with reading(folder, "sentence_bert_config.json") as stored:
        if length := stored.optional_size("max_seq_length"):
            return length
    with reading(folder, "tokenizer_config.json") as stored:
        length = stored.get("model_max_length")
        return length if folder.modules and type(length) is int and length > 0 else None


def _with_module(modules: Modules, name: str, path: str, stored: StoredConfig) -> Modules:
    if name == "LogitScore":
        tokens = stored.get("false_token_id"), stored["true_token_id"]
        return replace(modules, label_token_ids=tuple(int(token) for token in tokens if token is not None))
    stored.require("module_input_name", "sentence_embedding")
    stored.require("module_output_name", "sentence_embedding")
    if name == "Pooling":
        return replace(modules, modes=_modes(stored), include_prompt=stored.get("include_prompt", True))
    if name == "Dense":
        return replace(modules, dense=(*modules.dense, _dense(path, stored)))
    return replace(modules, normalize=True)


def _modes(stored: StoredConfig) -> tuple[str, ...]:
    old = [mode for mode, key in zip(MODES, _OLD_MODE_KEYS, strict=True) if stored.get(f"pooling_mode_{key}")]
    given = stored.get("pooling_mode") or old or "mean"
    modes = (given,) if isinstance(given, str) else tuple(given)
    for mode in modes:
        StoredConfig(pooling_mode=mode).require("pooling_mode", *MODES)
    return modes


def _dense(path: str, stored: StoredConfig) -> DenseConfig:
    stored.require("use_residual", False)
    function = stored.get("activation_function") or "torch.nn.Tanh"
    if not function.startswith("torch.") or (name := function.rpartition(".")[2]) not in _DENSE_ACTIVATIONS:
        raise ValueError(f"activation_function {function!r} is not supported, only {', '.join(_DENSE_ACTIVATIONS)}")
    sizes = stored.size("in_features"), stored.size("out_features")
    return DenseConfig(f"{path}.linear", *sizes, stored.get("bias", True), _DENSE_ACTIVATIONS[name], path)
