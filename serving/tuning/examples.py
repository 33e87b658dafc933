"""Reads, checks and tokenizes training examples."""

import functools
import json
import logging
import os
import re
import reprlib
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshserve.model.checkpoints.text_files import read_text
from meshserve.serving.frontend.inputs.conversation import UNPARSED, read_conversation
from meshserve.serving.frontend.inputs.requests import RequestBuilder
from meshserve.serving.util import checks

logger = logging.getLogger(__name__)

_ROLES = "system", "developer", "user", "assistant", "tool", "function", "ipython"
# What OpenAI's format lets an assistant give beside its content.
_PARTS_OF_AN_ANSWER = "tool_calls", "function_call", "refusal", "audio"


class TrainingSequence(NamedTuple):
    """The tokens of an example, and which of them count toward the loss."""

    token_ids: np.ndarray
    # Whether predicting each token counts toward the loss.
    loss_mask: np.ndarray


class NamedExamples(dict[str, Any]):
    """Examples that have been read, by the name that error messages give each, such as a file and line."""


Examples = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | NamedExamples


def read_examples(examples: Examples) -> NamedExamples:
    """Reads examples from a file or a list. It needs no model, so a bad file is refused before one loads."""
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
    # str.splitlines would also cut at characters that a JSON string may hold.
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(file)), 1):
        name = f"{file}, line {number}"
        try:
            # Files that were joined end to end each bring their byte-order mark.
            if text := line.removeprefix("\ufeff").strip():
                yield name, json.loads(text, object_pairs_hook=functools.partial(_unique, name))
        except (json.JSONDecodeError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(f"{name} is not JSON ({cause}); each line must be one whole example") from None


def _unique(name: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key. Two messages in one pair of braces would be read as the second alone."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise ValueError(f"{name} has {key!r} twice in one object")
    return fields


def tokenize(
    examples: Mapping[str, Any], builder: RequestBuilder, *, weighted: bool = True
) -> list[list[TrainingSequence]]:
    """Tokenizes each example, as one sequence unless its chat template rewrites earlier turns.

    Without `weighted`, answers of weight 0 are learned too, as they were by the first release.
    """
    builder.require_tokenizer("tuning")
    tokenized = []
    for name, example in examples.items():
        try:
            if example.get("weight") not in (None, 1):
                raise ValueError("only an assistant's message takes a weight; leave the example out, or repeat it")
            if example.get("messages") is None:
                tokenized.append([_from_text(example["text"], builder)])
            else:
                tokenized.append(_from_messages(example, builder, weighted))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return tokenized


def warn_of_unused_keys(examples: Mapping[str, Any], builder: RequestBuilder) -> None:
    """Warns of keys that have no effect, such as a misspelt weight. Call it after `tokenize`."""
    in_template = set(re.findall(r"\w+", str(builder.require_tokenizer().pretrained.chat_template)))
    first_seen: dict[str, str] = {}
    for name, example in examples.items():
        unused = _other_keys(example, {"messages", "text", "weight"} | (in_template & {"tools"}))
        for message in example.get("messages") or ():
            unused += _other_keys(message, {"role", "content", "weight"} | in_template)
            if message.get("weight") and message["role"] != "assistant":
                unused.append(f"'weight' of a {message['role']} message")
        for key in unused:
            first_seen.setdefault(key, name)
    if first_seen:
        listed = "; ".join(f"{key} (first in {name})" for key, name in first_seen.items())
        logger.warning("These keys of the examples have no effect on what is learned: %s.", listed)


def _other_keys(fields: Mapping[str, Any], known: Container[str]) -> list[str]:
    return [repr(key) for key, value in fields.items() if key not in known and value is not None]


def _from_text(text: Any, builder: RequestBuilder) -> TrainingSequence:
    if not (isinstance(text, str) and text):
        raise ValueError(f"text must be a string that is not empty, not {reprlib.repr(text)}")
    tokenizer = builder.require_tokenizer()
    token_ids = tokenizer.encode(text, None, add_special_tokens=True)
    end = tokenizer.pretrained.eos_token_id
    # Or the model would learn never to stop.
    token_ids += [end] if end is not None and token_ids[-1:] != [end] else []
    return _checked(token_ids, [True] * len(token_ids), builder)


def _from_messages(example: Mapping[str, Any], builder: RequestBuilder, weighted: bool) -> list[TrainingSequence]:
    def render(turns: list[Any], *, prompting: bool = False) -> str:
        raw = builder.render_verbatim(turns, add_generation_prompt=prompting, tools=example.get("tools"))
        if raw.images:
            raise ValueError("it has an image, and only text can be tuned on")
        return (builder.require_tokenizer().pretrained.bos_token if raw.lacks_bos else "") + (raw.text or "")

    if example.get("functions"):
        raise ValueError('"functions" is not read; write them as "tools", and their calls as "tool_calls"')
    messages = checks.items("messages", example["messages"])
    render(messages)
    for turn, message in enumerate(messages):
        _check_message(f"messages[{turn}]", message)
    answers = [turn for turn, message in enumerate(messages) if turn and message["role"] == "assistant"]
    if not answers:
        raise ValueError('it has no answer to learn: no message with the role "assistant" follows another')
    if weighted and not (answers := [turn for turn in answers if messages[turn].get("weight") != 0]):
        raise ValueError("it has no answer to learn: each has a weight of 0")
    # Each text ends with an answer, and has the spans of characters that are learned.
    texts: list[tuple[str, list[range]]] = []
    for turn in answers:
        *before, message = messages[: turn + 1]
        text = render([*before, message])
        for key in filter(message.get, _PARTS_OF_AN_ANSWER):
            if render([*before, {**message, key: None}]) == text:
                raise ValueError(f"the chat template leaves out messages[{turn}].{key}, so it cannot be learned")
        answer = range(len(os.path.commonprefix([render(before, prompting=True), text])), len(text))  # noqa: RUF071
        earlier = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
        texts.append((text, [*earlier, answer]))
    return [_from_spans(text, spans, builder) for text, spans in texts]


def _check_message(name: str, message: Mapping[str, Any]) -> None:
    """Refuses an unknown role or a missing answer, which a chat template would let through."""
    checks.one_of(f"{name}.role", message["role"], _ROLES)
    if message.get("content") is None and not message.get("tool_calls"):
        raise ValueError(f"{name} has no content")
    calls = read_conversation([message])[0].get("tool_calls", ())
    if any(UNPARSED in call["function"]["arguments"] for call in calls):
        raise ValueError(f"{name} has a tool call whose arguments are not JSON")
    if message.get("weight") is not None:
        checks.one_of(f"{name}.weight", message["weight"], (0, 1))


def _from_spans(text: str, spans: list[range], builder: RequestBuilder) -> TrainingSequence:
    tokenizer = builder.require_tokenizer()
    token_ids = tokenizer.encode(text, None, add_special_tokens=False)
    offsets = tokenizer.backend.encode(text, add_special_tokens=False).offsets
    return _checked(token_ids, [any(end - 1 in span for span in spans) for _, end in offsets], builder)


def _checked(token_ids: list[int], loss_mask: list[bool], builder: RequestBuilder) -> TrainingSequence:
    if len(token_ids) > (longest := builder.info.max_model_len):
        raise ValueError(f"it has {len(token_ids):,} tokens, but max_model_len is {longest:,}")
    if not any(loss_mask[1:]):
        raise ValueError("it has no token to learn")
    builder.check_in_vocabulary("it", token_ids)
    return TrainingSequence(np.array(token_ids, np.int32), np.array(loss_mask))
