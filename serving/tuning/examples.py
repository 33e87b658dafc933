"""Examples as users give them, and the tokens that are learned from each."""

import json
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshserve.serving import checks
from meshserve.serving.inputs.requests import RequestBuilder

_ROLES = "system", "developer", "user", "assistant", "tool", "function", "ipython"


class Passage(NamedTuple):
    token_ids: np.ndarray
    # Whether predicting each token counts toward the loss.
    learned: np.ndarray


class NamedExamples(dict[str, Any]):
    """By what messages call each."""


Examples = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | NamedExamples


def read_examples(examples: Examples) -> NamedExamples:
    """It needs no model, so a bad file is refused before one loads."""
    if isinstance(examples, NamedExamples):
        return examples
    if isinstance(examples, str | os.PathLike):
        named = dict(_lines(Path(examples).expanduser()))
    else:
        named = {f"example {number}": each for number, each in enumerate(checks.items("examples", examples))}
    for name, each in named.items():
        if not isinstance(each, Mapping) or (each.get("messages") is None) == (each.get("text") is None):
            raise ValueError(f'{name} must have either "messages" or "text", and is {reprlib.repr(each)}')
    if not named:
        raise ValueError("there are no examples")
    return NamedExamples(named)


def _lines(file: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file.read_bytes().splitlines(), 1):
        name = f"{file}, line {number}"
        try:
            if text := line.decode("utf-8-sig").strip():
                yield name, json.loads(text)
        except UnicodeError:
            raise ValueError(f"{name} is not UTF-8; save the file as that") from None
        except (json.JSONDecodeError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(f"{name} is not JSON ({cause}); each line must be one whole example") from None


def tokenize(examples: Mapping[str, Any], builder: RequestBuilder) -> list[list[Passage]]:
    """An example is one passage, unless its chat template rewrites earlier turns."""
    builder.require_tokenizer("tuning")
    tokenized = []
    for name, example in examples.items():
        try:
            is_text = example.get("messages") is None
            tokenized.append([_from_text(example["text"], builder)] if is_text else _from_messages(example, builder))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return tokenized


def _from_text(text: Any, builder: RequestBuilder) -> Passage:
    if not (isinstance(text, str) and text):
        raise ValueError(f"text must be a string that is not empty, not {reprlib.repr(text)}")
    tokenizer = builder.require_tokenizer()
    token_ids, end = tokenizer.encode(text, None, add_special_tokens=True), tokenizer.pretrained.eos_token_id
    # Or the model would learn never to stop.
    token_ids += [end] if end is not None and token_ids[-1:] != [end] else []
    return _checked(token_ids, [True] * len(token_ids), builder)


def _from_messages(example: Mapping[str, Any], builder: RequestBuilder) -> list[Passage]:
    def render(turns: int, *, prompting: bool) -> str:
        raw = builder.render_chat(messages[:turns], add_generation_prompt=prompting, tools=example.get("tools"))
        if raw.images:
            raise ValueError("it has an image, and only text can be tuned on")
        return (builder.require_tokenizer().pretrained.bos_token if raw.lacks_bos else "") + (raw.text or "")

    messages = checks.items("messages", example["messages"])
    render(len(messages), prompting=False)
    # Templates take any role and a missing answer, and a run would then quietly learn the wrong thing.
    for turn, message in enumerate(messages):
        checks.one_of(f"messages[{turn}].role", message["role"], _ROLES)
        if message.get("content") is None and not message.get("tool_calls"):
            raise ValueError(f"messages[{turn}] has no content")
    # Each text ends with an answer, and has the spans of characters that are learned.
    texts: list[tuple[str, list[range]]] = []
    for turn in (turn for turn, message in enumerate(messages) if turn and message["role"] == "assistant"):
        text = render(turn + 1, prompting=False)
        answer = range(len(os.path.commonprefix([render(turn, prompting=True), text])), len(text))  # noqa: RUF071
        earlier = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
        texts.append((text, [*earlier, answer]))
    if not texts:
        raise ValueError('it has no answer to learn: no message with the role "assistant" follows another')
    return [_from_spans(text, spans, builder) for text, spans in texts]


def _from_spans(text: str, spans: list[range], builder: RequestBuilder) -> Passage:
    tokenizer = builder.require_tokenizer()
    token_ids = tokenizer.encode(text, None, add_special_tokens=False)
    offsets = tokenizer.backend.encode(text, add_special_tokens=False).offsets
    return _checked(token_ids, [any(end - 1 in span for span in spans) for _, end in offsets], builder)


def _checked(token_ids: list[int], learned: list[bool], builder: RequestBuilder) -> Passage:
    if len(token_ids) > (longest := builder.info.max_model_len):
        raise ValueError(f"it has {len(token_ids):,} tokens, but max_model_len is {longest:,}")
    if not any(learned[1:]):
        raise ValueError("it has no token to learn")
    builder.check_in_vocabulary("it", token_ids)
    return Passage(np.array(token_ids, np.int32), np.array(learned))
