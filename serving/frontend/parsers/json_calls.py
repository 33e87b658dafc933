"""Calls that are JSON objects with a name and arguments: Hermes', Llama's, Mistral's and Phi-4-mini's."""

import re
from typing import Any

from meshserve.serving.frontend.parsers.formats import NAME, ToolFormat, calls_in_text, read_text
from meshserve.serving.frontend.parsers.json_text import (
    copy_arguments,
    copy_value,
    dumped,
    parsed,
    read_value,
)
from meshserve.serving.frontend.parsers.reader import Reader, Reading
from meshserve.serving.frontend.parsers.writer import Writer

_ARGUMENT_KEYS = "arguments", "parameters"
_KEYS = "name", "id", "type", *_ARGUMENT_KEYS
_BETWEEN_CALLS = re.compile(r"[\s;,]*")
_HERMES_END = "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"


def _read_call(reader: Reader, writer: Writer, *closers: str) -> Reading[bool]:
    """Reads one call. Its arguments stream if they follow its name, as they nearly always do."""
    fields: dict[str, Any] = {}
    is_written = False
    separator = yield from reader.take_after_space("{")
    while separator in ("{", ","):
        key = yield from read_value(reader)
        if not ((key in _KEYS or is_written) and (yield from reader.take_after_space(":"))):
            return is_written
        yield from reader.span()
        # An object with no tags and an unlisted name may yet turn out to be a plain answer.
        is_call = _has_name(fields) and (closers or fields["name"] in (writer.schemas or ()))
        if key in _ARGUMENT_KEYS and is_call and not is_written and (yield from reader.peek()) == "{":
            writer.call(fields["name"])
            yield from copy_value(reader, writer.arguments, *closers)
            is_written = True
        else:
            fields[str(key)] = yield from read_value(reader)
        separator = yield from reader.take_after_space(",", "}")
    if is_written or not (separator and _has_name(fields)):
        return is_written
    # With no tags around it and no arguments, only a listed name tells a call from any other object.
    missing: Any = {} if closers or fields["name"] in (writer.schemas or ()) else None
    arguments = fields.get("arguments", fields.get("parameters", missing))
    arguments = parsed(arguments, None) if isinstance(arguments, str) else arguments
    if isinstance(arguments, dict):
        writer.call(fields["name"])
        writer.arguments(dumped(arguments))
    return isinstance(arguments, dict)


def _has_name(fields: dict[str, Any]) -> bool:
    name = fields.get("name")
    return isinstance(name, str) and bool(name) and name.isprintable()


def _read_several(reader: Reader, writer: Writer) -> Reading[bool]:
    """Reads calls in a list, or one after another."""
    is_list = yield from reader.take_after_space("[")
    end = None
    while (yield from _read_call(reader, writer)):
        yield from reader.span(_BETWEEN_CALLS)
        end = reader.position
    if end is not None:
        reader.position = end
        if is_list:
            yield from reader.take("]")
    return end is not None


def _read_bare(reader: Reader, writer: Writer) -> Reading[None]:
    start = reader.position
    yield from reader.take_after_space(_PYTHON_TAG)
    if not (yield from _read_several(reader, writer)):
        reader.position = start
    yield from read_text(reader, writer)


def _read_hermes(reader: Reader, writer: Writer) -> Reading[bool]:
    if is_call := (yield from _read_call(reader, writer, _HERMES_END)):
        yield from reader.take_after_space(_HERMES_END)
    return is_call


def _read_mistral(reader: Reader, writer: Writer) -> Reading[bool]:
    """Reads the older models' list, or the newer ones' NAME[ARGS]{...}."""
    yield from reader.span()
    if not (name := (yield from reader.span(NAME))):
        return (yield from _read_several(reader, writer))
    if (yield from reader.take("[CALL_ID]")):
        yield from reader.span(NAME)
    if is_call := bool((yield from reader.take("[ARGS]"))) or (yield from reader.peek()) == "{":
        writer.call(name)
        yield from copy_arguments(reader, writer.arguments)
    return is_call


HERMES = ToolFormat(
    calls_in_text(_read_hermes, "<tool_call>"),
    openers=("<tool_call>",),
    markers=("<tool_call>", _HERMES_END),
    example='<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
)
# A reply that is all calls, or has none. It also reads those that `tool_choice="required"` forces.
LLAMA = ToolFormat(
    _read_bare,
    openers=(_PYTHON_TAG,),
    has_bare_calls=True,
    markers=(_PYTHON_TAG,),
    stop_tokens=("<|eom_id|>",),
)
MISTRAL = ToolFormat(
    calls_in_text(_read_mistral, "[TOOL_CALLS]"),
    openers=("[TOOL_CALLS]",),
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
PHI4_MINI = ToolFormat(calls_in_text(_read_several, "functools"), openers=("functools[",))
