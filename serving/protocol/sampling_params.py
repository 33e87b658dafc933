"""A request's sampling settings, and their checks."""

import copy
import enum
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from meshserve.serving.protocol.errors import RequestError, error_param
from meshserve.serving.protocol.structured_outputs import StructuredOutputsParams
from meshserve.serving.util import checks

MAX_SAMPLES = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_STOP_IDS = 65_536
MAX_ALLOWED_IDS = 1 << 20
# Keeps every step of sampling within float32.
_LARGEST_FACTOR = 1_000_000


class RequestOutputKind(enum.Enum):
    """What each of the results of `AsyncLLM` and `LLMEngine` holds: all so far, what is new, or only the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate, with vLLM's names and defaults. docs/python.md describes each field."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    # vLLM's older name for the one above, to which its value moves.
    guided_decoding: StructuredOutputsParams | None = None
    best_of: int | None = None
    detokenize: bool = True
    truncate_prompt_tokens: int | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    # These two are kept for vLLM's scripts, and change nothing.
    spaces_between_special_tokens: bool = True
    extra_args: dict[str, Any] | None = None

    def clone(self) -> Self:
        return copy.deepcopy(self)

    @classmethod
    def from_optional(cls, **settings: Any) -> Self:
        """Takes None for the default of any setting but `max_tokens`."""
        return cls(**{name: value for name, value in settings.items() if value is not None or name == "max_tokens"})

    def __post_init__(self) -> None:
        self._check("n", checks.integer, 1, MAX_SAMPLES)
        self._check("temperature", checks.number, 0, _LARGEST_FACTOR)
        self._check("top_p", checks.number, 0, 1, above_low=True)
        self._check("top_k", checks.integer, -1)
        self._check("min_p", checks.number, 0, 1)
        self._check("presence_penalty", checks.number, -2, 2)
        self._check("frequency_penalty", checks.number, -2, 2)
        self._check("repetition_penalty", checks.number, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
        if self.best_of is not None:
            self._check("best_of", checks.integer, self.n, MAX_SAMPLES)
        lowest = {"seed": -math.inf, "max_tokens": 0, "logprobs": 0, "prompt_logprobs": 0, "truncate_prompt_tokens": -1}
        for name, low in lowest.items():
            if getattr(self, name) is not None:
                self._check(name, checks.integer, low)
        if self.seed == -1:
            # vLLM's other spelling of "no seed".
            self.seed = None
        for name in ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output", "detokenize"):
            self._check(name, checks.boolean)
        self.spaces_between_special_tokens = bool(self.spaces_between_special_tokens)
        self._check("output_kind", lambda _, kind: RequestOutputKind(getattr(kind, "value", kind)))
        self._check("min_tokens", checks.integer, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            message = f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})"
            raise RequestError(message, "min_tokens")
        self._check("stop", _strings)
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need the text, so detokenize must be True", "stop")
        self._check("stop_token_ids", _token_ids, MAX_STOP_IDS)
        self.logit_bias = None if self.logit_bias is None else _biases(self.logit_bias)
        self._check_constraints()

    def _check(self, name: str, check: Callable[..., Any], *limits: float, **options: bool) -> None:
        """Replaces a field with its checked value."""
        with error_param(name, prefix=False):
            setattr(self, name, check(name, getattr(self, name), *limits, **options))

    def _check_constraints(self) -> None:
        self._check("bad_words", _strings)
        if self.allowed_token_ids is not None:
            self._check("allowed_token_ids", _token_ids, MAX_ALLOWED_IDS)
            if not self.allowed_token_ids:
                raise RequestError("allowed_token_ids is empty", "allowed_token_ids")
        given = [value for value in (self.structured_outputs, self.guided_decoding) if value is not None]
        if len(given) > 1:
            raise RequestError("set only one of structured_outputs and guided_decoding", "structured_outputs")
        if given and not isinstance(given[0], StructuredOutputsParams):
            message = f"structured_outputs must be a StructuredOutputsParams, not {reprlib.repr(given[0])}"
            raise RequestError(message, "structured_outputs")
        self.structured_outputs = _copy_as(StructuredOutputsParams, given[0]) if given else None
        self.guided_decoding = None


def checked_copy(params: SamplingParams) -> SamplingParams:
    """A copy whose fields have been checked again, since they can be set after construction."""
    if not isinstance(params, SamplingParams):
        raise RequestError(f"sampling_params must be a SamplingParams, not {reprlib.repr(params)}", "sampling_params")
    return _copy_as(SamplingParams, params)


def _copy_as(kind: type, given: Any) -> Any:
    """Copies a dataclass without any subclass, which the engine's process may not know."""
    return kind(**{field.name: getattr(given, field.name) for field in fields(kind)})


def _strings(name: str, given: str | Sequence[str] | None) -> list[str]:
    if given is None:
        return []
    strings = [given] if isinstance(given, str) else checks.items(name, given, MAX_STOP_STRINGS)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_LENGTH:
            raise ValueError(
                f"{name} must hold strings of 1 to {MAX_STOP_LENGTH:,} characters, not {reprlib.repr(string)}"
            )
    return list(map(checks.plain_text, strings))


def _token_ids(name: str, given: Sequence[int] | None, most: int) -> list[int]:
    return [] if given is None else [checks.integer(name, token, 0) for token in checks.items(name, given, most)]


def _biases(logit_bias: Mapping[int, float]) -> dict[int, float]:
    if not isinstance(logit_bias, Mapping):
        raise RequestError(f"logit_bias must map token ids to numbers, not {reprlib.repr(logit_bias)}", "logit_bias")
    biases = {}
    for token, bias in logit_bias.items():
        # JSON has only string keys.
        token = int(token) if isinstance(token, str) and token.isdecimal() else token
        with error_param("logit_bias", prefix=False):
            bias = checks.number(f"logit_bias[{token}]", bias, -math.inf, _LARGEST_FACTOR)
            biases[checks.integer("a token id in logit_bias", token, 0)] = bias
    return biases
