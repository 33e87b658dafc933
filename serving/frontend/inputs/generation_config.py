"""A model's sampling defaults and end-of-text tokens, from generation_config.json and the user's changes to it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.text_files import read_json_object
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.frontend.inputs.tokenizer import Tokenizer
from meshserve.serving.protocol.sampling_params import SamplingParams
from meshserve.serving.util import checks

_SAME_NAMES = "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
# From the file's names to ours.
_NAMES = {name: name for name in _SAME_NAMES} | {"max_new_tokens": "max_tokens"}


def sampling_defaults(config: EngineConfig, folder: ModelFolder) -> dict[str, Any]:
    """The arguments of `SamplingParams` for what a request leaves out."""
    stored = ({} if config.generation_config == "vllm" else _file(config, folder)) | _overrides(config)
    defaults = {ours: stored[name] for name, ours in _NAMES.items() if stored.get(name) is not None}
    with checks.error_context("override_generation_config"):
        SamplingParams(**{ours: defaults[ours] for name, ours in _NAMES.items() if _overrides(config).get(name)})
    return defaults


def eos_token_ids(
    config: EngineConfig, folder: ModelFolder, tokenizer: Tokenizer | None, end_tokens: Iterable[str | None]
) -> list[int]:
    """Those that the files name, the tokenizer's own, and those of `end_tokens` that the vocabulary has."""
    stored = folder.config.section("text_config") | folder.config | _file(config, folder) | _overrides(config)
    named = stored.get("eos_token_id")
    candidates = [*named] if isinstance(named, list | tuple) else [named]
    if tokenizer:
        candidates += [tokenizer.pretrained.eos_token_id, *map(tokenizer.backend.token_to_id, filter(None, end_tokens))]
    return [checks.integer("eos_token_id", token) for token in candidates if token is not None]


def _file(config: EngineConfig, folder: ModelFolder) -> dict[str, Any]:
    if config.generation_config in ("auto", "vllm"):
        return folder.generation_config
    return read_json_object(Path(config.generation_config, "generation_config.json").expanduser())


def _overrides(config: EngineConfig) -> dict[str, Any]:
    return config.override_generation_config or {}
