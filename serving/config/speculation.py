"""The settings of speculative decoding, read from vLLM's `speculative_config`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from meshserve.serving.util import checks

_MOST_TOKENS = 32
# vLLM's keys that have nothing to act on here.
_IGNORED = "draft_tensor_parallel_size", "enforce_eager", "disable_padded_drafter_batch", "disable_logprobs"
# vLLM's older names for the method.
_MTP_NAMES = "deepseek_mtp", "glm4_moe_mtp", "qwen3_next_mtp", "qwen3_5_mtp"


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """Where draft tokens come from, how many there are, and when drafting is turned off."""

    num_speculative_tokens: int
    # "ngram", "draft_model", "eagle3" or "mtp". An EAGLE-3 head that is given as a draft model is known by its files.
    method: str = "draft_model"
    # The folder or hub name of the draft model or the EAGLE-3 head.
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    prompt_lookup_min: int = 3
    prompt_lookup_max: int = 5
    # Nothing is drafted for longer sequences, or for more of them.
    max_model_len: int | None = None
    disable_by_batch_size: int | None = None
    # Whether a model or a head stops drafting while that is measured to cost time.
    backoff: bool = True

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "SpeculativeConfig":
        """Checks the user's dict, and fills in its defaults."""
        settings = {key: value for key, value in given.items() if value is not None and key not in _IGNORED}
        for key in settings:
            checks.one_of("a key of speculative_config", key, [field.name for field in fields(cls)])
        if settings.get("model") in ("ngram", "[ngram]"):
            settings = {"method": "ngram"} | {key: value for key, value in settings.items() if key != "model"}
        if settings.get("method") in _MTP_NAMES:
            settings["method"] = "mtp"
        method = settings.get("method", "draft_model")
        checks.one_of("the method in speculative_config", method, ("ngram", "draft_model", "eagle3", "mtp"))
        model = settings.get("model")
        if method in ("ngram", "mtp") and model is not None:
            raise ValueError(f'the method {method} takes no "model" in speculative_config; leave one of them out')
        if method == "eagle3" and model is None:
            raise ValueError('the method eagle3 needs its head as the "model" in speculative_config')
        if method not in ("ngram", "mtp") and not isinstance(model, str | os.PathLike):
            raise ValueError('speculative_config needs either "method": "ngram" or "mtp", or a draft as its "model"')
        checks.boolean("backoff in speculative_config", settings.get("backoff", True))
        if model == "":
            raise ValueError("the model in speculative_config is empty")
        if model is not None:
            settings["model"] = os.fspath(model)
        if "num_speculative_tokens" not in settings:
            raise ValueError("speculative_config needs num_speculative_tokens")
        for key in settings.keys() - {"method", "model", "revision", "quantization", "backoff"}:
            most = _MOST_TOKENS if key == "num_speculative_tokens" else 2**31
            settings[key] = checks.integer(f"{key} in speculative_config", settings[key], 1, most)
        shortest = settings.setdefault("prompt_lookup_min", min(3, settings.get("prompt_lookup_max", 3)))
        longest = settings.setdefault("prompt_lookup_max", max(5, shortest))
        checks.integer("prompt_lookup_max in speculative_config", longest, shortest)
        return cls(**settings)
