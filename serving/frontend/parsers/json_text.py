"""Reads and writes JSON a piece at a time."""

import json
import re
from typing import Any

from meshserve.serving.frontend.parsers.reader import Emit, Reader, Reading

# Models often leave these raw in a string.
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_SCALAR = re.compile(r"[\w.+-]*")


def copy_value(reader: Reader, emit: Emit, *closers: str) -> Reading[None]:
    """Copies the object, array or string that comes next. If it lacks a bracket, it ends before one of `closers`."""
    depth = 0
    while mark := (yield from reader.until(*'"{}[]', *closers, emit=emit)):
        if mark in closers:
            reader.position -= len(mark)
            return
        emit(mark)
        if mark == '"':
            yield from _copy_string(reader, emit)
        else:
            depth += 1 if mark in "{[" else -1
        if not depth:
            return


def copy_arguments(reader: Reader, emit: Emit, *closers: str) -> Reading[None]:
    """Copies an object, or emits an empty one if the call goes on without."""
    yield from reader.span()
    if (first := (yield from reader.peek())) == "{":
        yield from copy_value(reader, emit, *closers)
    elif first:
        emit("{}")


def read_value(reader: Reader) -> Reading[Any]:
    """The value that comes next, or None if it is not JSON."""
    yield from reader.span()
    pieces: list[str] = []
    if (yield from reader.peek()) in ('"', "{", "["):
        yield from copy_value(reader, pieces.append)
    else:
        pieces.append((yield from reader.span(_SCALAR)))
    return parsed("".join(pieces), None)


def copy_as_string(reader: Reader, emit: Emit, *closers: str) -> Reading[bool]:
    """Emits the raw text up to one of `closers` as a JSON string. Returns whether it was closed."""
    emit('"')
    if closer := (yield from reader.until(*closers, emit=lambda text: emit(dumped(text)[1:-1]))):
        emit('"')
    return bool(closer)


def parsed(text: str, otherwise: Any) -> Any:
    try:
        # Writing it again refuses NaN and the numbers that overflow.
        dumped(value := json.loads(text, strict=False))
    except (ValueError, RecursionError):
        return otherwise
    return value


def dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _copy_string(reader: Reader, emit: Emit) -> Reading[None]:
    while (mark := (yield from reader.until('"', "\\", emit=lambda text: emit(text.translate(_CONTROLS))))) == "\\":
        escaped = yield from reader.peek()
        reader.position += len(escaped)
        emit(mark + escaped)
    emit(mark or "")
