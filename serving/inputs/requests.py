"""The one path by which a prompt from any API is checked and becomes requests for the engine."""

import dataclasses
import hashlib
import itertools
import random
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving import checks
from meshserve.serving.config import EngineConfig
from meshserve.serving.inputs.tokenizer import Tokenizer
from meshserve.serving.messages import EngineInfo, TokenRequest
from meshserve.serving.sampling_params import SamplingParams, checked_copy

# From generation_config.json's names to ours.
_MODEL_DEFAULTS = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
_MODEL_DEFAULTS["max_new_tokens"] = "max_tokens"


class Prompt(NamedTuple):
    text: str | None
    token_ids: list[int]


class RequestBuilder:
    """Everything that could make the engine fail is refused here, with a ValueError."""

    def __init__(
        self, config: EngineConfig, folder: ModelFolder, tokenizer: Tokenizer | None, info: EngineInfo
    ) -> None:
        self.tokenizer, self.info, self._max_logprobs = tokenizer, info, config.max_logprobs
        self.eos_token_ids = frozenset(
            token for token in _eos_token_ids(folder, tokenizer) if 0 <= token < info.vocab_size
        )
        stored = folder.generation_config
        self.model_defaults = {
            ours: stored[name] for name, ours in _MODEL_DEFAULTS.items() if stored.get(name) is not None
        }
        self._ids = itertools.count()
        self._seeds = random.Random(config.seed)

    def prompt(self, prompt: Any) -> Prompt:
        """Takes a string, {"prompt": ...} or {"prompt_token_ids": ...}."""
        if isinstance(prompt, str):
            return self._encode(prompt, add_special_tokens=True)
        if isinstance(prompt, Mapping) and set(prompt) <= {"prompt", "prompt_token_ids"}:
            if "prompt_token_ids" in prompt:
                return self._checked(prompt.get("prompt"), checks.items("prompt_token_ids", prompt["prompt_token_ids"]))
            if isinstance(prompt.get("prompt"), str):
                return self.prompt(prompt["prompt"])
        raise ValueError(f'a prompt must be a string or {{"prompt_token_ids": [...]}}, not {reprlib.repr(prompt)}')

    def chat(self, messages: Any, **template_options: Any) -> Prompt:
        options = {"add_generation_prompt": True} | template_options
        return self._encode(self.require_tokenizer("chat").render_chat(messages, **options), add_special_tokens=False)

    def requests(self, prompt: Prompt, params: SamplingParams) -> list[TokenRequest]:
        """One for each of the `n` samples."""
        params = checked_copy(params)
        self._check_params(params)
        room = self.info.max_model_len - len(prompt.token_ids)
        max_tokens = min(params.max_tokens or room, room)
        stop_ids = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else self.eos_token_ids)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        # The first sample scores the prompt, which leaves the others free to share its pages.
        unscored = params if params.prompt_logprobs is None else dataclasses.replace(params, prompt_logprobs=None)
        samples = [params] + [unscored] * (params.n - 1)
        return [
            TokenRequest(next(self._ids), prompt.token_ids, sample, _sample_seed(seed, index), max_tokens, stop_ids)
            for index, sample in enumerate(samples)
        ]

    def require_tokenizer(self, purpose: str = "text") -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{purpose} needs a tokenizer, and none is loaded: only token ids can go in and out")
        return self.tokenizer

    def _encode(self, text: str, *, add_special_tokens: bool) -> Prompt:
        if not text:
            raise ValueError("the prompt is empty")
        tokenizer = self.require_tokenizer("a text prompt")
        return self._checked(
            text, tokenizer.encode(text, self.info.max_model_len, add_special_tokens=add_special_tokens)
        )

    def _checked(self, text: str | None, token_ids: list[Any]) -> Prompt:
        if not token_ids:
            raise ValueError("the prompt is empty")
        if len(token_ids) >= self.info.max_model_len:
            raise ValueError(
                f"the prompt has {len(token_ids):,} tokens, which leaves no room for output "
                f"within max_model_len of {self.info.max_model_len:,}"
            )
        if set(map(type, token_ids)) != {int}:
            token_ids = [checks.integer("a token id in the prompt", token) for token in token_ids]
        self._check_in_vocabulary("the prompt", token_ids)
        return Prompt(text, token_ids)

    def _check_params(self, params: SamplingParams) -> None:
        self._check_in_vocabulary("stop_token_ids", params.stop_token_ids)
        self._check_in_vocabulary("logit_bias", params.logit_bias)
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > self._max_logprobs:
                raise ValueError(f"{name} is {getattr(params, name)}, but max_logprobs is {self._max_logprobs}")
        if params.stop:
            self.require_tokenizer("stop")

    def _check_in_vocabulary(self, name: str, token_ids: Any) -> None:
        for token in (min(token_ids), max(token_ids)) if token_ids else ():
            if not 0 <= token < self.info.vocab_size:
                raise ValueError(f"{name} has token id {token}, outside the vocabulary of {self.info.vocab_size:,}")


def _eos_token_ids(folder: ModelFolder, tokenizer: Tokenizer | None) -> list[int]:
    stored = folder.generation_config.get("eos_token_id", folder.config.get("eos_token_id"))
    candidates = [*(stored if isinstance(stored, list) else [stored]), tokenizer and tokenizer.pretrained.eos_token_id]
    return [checks.integer("eos_token_id", token) for token in candidates if token is not None]


def _sample_seed(seed: int, index: int) -> int:
    """64 bits. Hashed, so that the second sample of one seed is not the first of the next."""
    return int.from_bytes(hashlib.sha256(f"{seed:x}:{index}".encode()).digest()[:8])
