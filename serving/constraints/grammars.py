"""Compiles a schema, regex, choice or grammar to llguidance's matcher. The library is imported only when needed."""

import functools
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from meshserve.helpers import one_line
from meshserve.serving.constraints.schemas import with_json_options
from meshserve.serving.protocol.engine_messages import Vocabulary
from meshserve.serving.protocol.structured_outputs import StructuredOutputsParams

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Result = TypeVar("Result")

# llguidance follows references by recursion, and a long chain of them would overflow an ordinary stack and end the
# process. This holds the longest that fits in a grammar's size limit. Only the part that is used takes memory.
_STACK_BYTES = 1 << 30
_STACK_SIZE_LOCK = threading.Lock()
_CACHED_GRAMMARS = 64
# An ordinary schema takes milliseconds.
COMPILE_SECONDS = 10.0
# llguidance's own limits are met by an object of 500 optional properties. `TokenMask` bounds the time instead.
_LIMITS: dict[str, Any] = {"max_items_in_row": 50_000, "step_max_items": 2_000_000}


def grammar_text(params: StructuredOutputsParams) -> str:
    """Any kind of structured output as the text that llguidance compiles."""
    import llguidance

    if params.choice:
        # One terminal, since a rule may have only 2,000 alternatives.
        return "start: CHOICE\nCHOICE: " + " | ".join(
            json.dumps(choice, ensure_ascii=False) for choice in params.choice
        )
    if params.regex:
        # By default \d takes the digits of every script.
        return f"start: /{llguidance.regex_to_lark(params.regex, use_ascii='d')}/"
    if params.grammar:
        return llguidance.grammar_from("grammar", params.grammar)
    schema = json.loads(params.json) if params.json else {"type": "object"}
    schema = with_json_options(schema, one_line=params.disable_any_whitespace)
    return json.dumps({"grammars": [{"json_schema": schema}]})


class Grammars:
    """A grammar compiler for one vocabulary, with a cache of the latest results.

    Threads may share it, and a compile does not hold the GIL.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._start_compile)

    def matcher(self, text: str) -> "LLMatcher":
        """The compiled grammar, which callers copy before they advance it. Raises ValueError.

        llguidance cannot be interrupted, so a compile that misses the deadline goes on, but is not started again.
        """
        _ = self.tokenizer
        future, deadline = self._compiled(text)
        try:
            return future.result(max(deadline - time.monotonic(), 0))
        except TimeoutError:
            raise ValueError(f"it is too complex to compile within {COMPILE_SECONDS:g} s; simplify it") from None

    def _start_compile(self, text: str) -> tuple[Future["LLMatcher"], float]:
        return _on_a_deep_stack(lambda: self._compile(text)), time.monotonic() + COMPILE_SECONDS

    @functools.cached_property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        tokenizer_json, size, eos_token_ids = self.vocabulary
        return LLTokenizer(tokenizer_json, n_vocab=size, eos_token=list(eos_token_ids))

    def _compile(self, text: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False, **_LIMITS)
        matcher = LLMatcher(self.tokenizer, text, log_level=0, limits=limits)
        # Some faults show only now, and the first mask is the slowest.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(failure_of(matcher))
        return matcher


def failure_of(matcher: "LLMatcher") -> str:
    return one_line(matcher.get_error())[:400]


def _on_a_deep_stack(function: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            # A panic in Rust is not an Exception.
            future.set_exception(error if isinstance(error, Exception) else ValueError(str(error)))

    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="meshserve-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return future
