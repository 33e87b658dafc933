"""Calls with each argument between tags of its own: Qwen's and GLM's. A value's type comes from the tool's schema."""

import ast
import contextlib
from typing import Any

from meshserve.serving.frontend.parsers.formats import NAME, ToolFormat, calls_in_text
from meshserve.serving.frontend.parsers.json_text import copy_as_string, dumped, parsed
from meshserve.serving.frontend.parsers.reader import Reader, Reading
from meshserve.serving.frontend.parsers.writer import Writer

_START = "<tool_call>"
_END = "</tool_call>"
_FUNCTION = "<function="
# These also end a value whose closing tag the model has left out.
_AFTER_A_VALUE = "\n<parameter=", "\n</function>"
_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class _Arguments:
    """Writes a call, and then its arguments as a JSON object."""

    def __init__(self, reader: Reader, writer: Writer, name: str) -> None:
        writer.call(name)
        self._reader = reader
        self._emit = writer.arguments
        self._schema = (writer.schemas or {}).get(name) or {}
        self._before_key = "{"

    def read(self, key: str, *closers: str) -> Reading[None]:
        self._emit(f"{self._before_key}{dumped(key.strip())}: ")
        self._before_key = ", "
        properties = self._schema.get("properties")
        types = _types_of(properties.get(key.strip()) if isinstance(properties, dict) else None, self._schema)
        if types == {"string"}:
            yield from copy_as_string(self._reader, self._emit, *closers)
        else:
            text, _ = yield from self._reader.read_until(*closers)
            self._emit(dumped(_typed(text, types)))

    def close(self) -> None:
        """Not for a call that was cut off, whose arguments must not look whole."""
        self._emit("{}" if self._before_key == "{" else "}")


def _types_of(schema: Any, root: dict[str, Any]) -> set[str]:
    """The JSON types that a schema names, itself or through its branches and references."""
    types: set[str] = set()
    seen = set()
    pending = [schema]
    while pending:
        if not isinstance(node := pending.pop(), dict) or id(node) in seen:
            continue
        seen.add(id(node))
        types.update(map(str, _listed(node.get("type"))))
        for value in [*_listed(node.get("enum")), *_listed(node.get("const"))]:
            types |= _JSON_TYPES.get(type(value), set())
        pending += [branch for key in ("anyOf", "oneOf", "allOf") for branch in _listed(node.get(key))]
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
            _, section, name = node["$ref"].split("/")
            pending.append(root[section][name])
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _typed(text: str, types: set[str]) -> Any:
    """The value that the text spells in JSON or Python, unless the schema would rather have the text."""
    if (value := parsed(text, text)) is text:
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            value = parsed(dumped(ast.literal_eval(text.strip())), text)
    is_text = isinstance(value, str) or ("string" in types and not types & _JSON_TYPES[type(value)])
    return text if is_text else value


def _read_qwen(reader: Reader, writer: Writer) -> Reading[bool]:
    # The model sometimes leaves out the outer tag, and the opener was then this one.
    if not (reader.text.endswith(_FUNCTION, 0, reader.position) or (yield from reader.take_after_space(_FUNCTION))):
        return False
    if not ((name := (yield from reader.span(NAME))) and (yield from reader.take(">"))):
        return False
    arguments = _Arguments(reader, writer, name)
    while (yield from reader.take_after_space("<parameter=")):
        key, _ = yield from reader.read_until(">")
        yield from reader.take("\n")
        yield from arguments.read(key, "\n</parameter>", "</parameter>", *_AFTER_A_VALUE)
        reader.position -= sum(len(tag) for tag in _AFTER_A_VALUE if reader.text.endswith(tag, 0, reader.position))
    if (yield from reader.read_until("</function>", _END))[1]:
        arguments.close()
    yield from reader.take_after_space(_END)
    return True


def _read_glm(reader: Reader, writer: Writer) -> Reading[bool]:
    yield from reader.span()
    name = yield from reader.span(NAME)
    if not (name and (tag := (yield from reader.take_after_space("<arg_key>", _END)))):
        return False
    arguments = _Arguments(reader, writer, name)
    while tag == "<arg_key>":
        key, _ = yield from reader.read_until("</arg_key>")
        yield from reader.take_after_space("<arg_value>")
        yield from arguments.read(key, "</arg_value>")
        _, tag = yield from reader.read_until("<arg_key>", _END)
    if tag:
        arguments.close()
    return True


QWEN = ToolFormat(calls_in_text(_read_qwen, _START, _FUNCTION), openers=(_START,), markers=(_START, _END))
GLM = ToolFormat(
    calls_in_text(_read_glm, _START),
    openers=(_START,),
    markers=(_START, _END, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    stop_tokens=("<|observation|>",),
)
