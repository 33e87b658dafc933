"""A reply that is a Python list of calls, as in [get_weather(city="Oslo")]. Llama 3.2 and Gemma 3 can be asked to."""

import ast
import contextlib
from typing import Any

from meshserve.serving.frontend.parsers.formats import NAME, ToolFormat, read_text
from meshserve.serving.frontend.parsers.json_text import dumped
from meshserve.serving.frontend.parsers.reader import Reader, Reading
from meshserve.serving.frontend.parsers.writer import Writer

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def _read(reader: Reader, writer: Writer) -> Reading[None]:
    start = reader.position
    if (yield from reader.take_after_space("[")) and (yield from reader.span(NAME)) and (yield from reader.take("(")):
        yield from reader.read_until()
        if calls := _calls(reader.text[start:].strip()):
            for name, arguments in calls:
                writer.call(name)
                writer.arguments(arguments)
            return
    reader.position = start
    yield from read_text(reader, writer)


def _calls(text: str) -> list[tuple[str, str]]:
    """Each call's name and JSON arguments, or none if the text is anything else. It is parsed, and never run."""
    with contextlib.suppress(ValueError, TypeError, SyntaxError, AttributeError, MemoryError, RecursionError):
        listed: Any = _JsonConstants().visit(ast.parse(text, mode="eval").body)
        if all(not call.args and all(keyword.arg for keyword in call.keywords) for call in listed.elts):
            return [
                (ast.unparse(call.func), dumped({each.arg: ast.literal_eval(each.value) for each in call.keywords}))
                for call in listed.elts
            ]
    return []


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


PYTHONIC = ToolFormat(_read, openers=("[NAME(",))
