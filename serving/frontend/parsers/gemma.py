"""Gemma 4's reasoning, and its calls: call:NAME{key:<|"|>text<|"|>}, which is JSON but for its quotes."""

from meshserve.serving.frontend.parsers.formats import NAME, ReasoningFormat, ToolFormat, calls_in_text
from meshserve.serving.frontend.parsers.json_text import copy_as_string, dumped, parsed
from meshserve.serving.frontend.parsers.reader import Reader, Reading
from meshserve.serving.frontend.parsers.writer import Writer

_START = "<|tool_call>"
_END = "<tool_call|>"
_QUOTE = '<|"|>'


def _read_call(reader: Reader, writer: Writer) -> Reading[bool]:
    if not (yield from reader.take_after_space("call:")):
        return False
    if not ((name := (yield from reader.span(NAME))) and (yield from reader.peek()) == "{"):
        return False
    writer.call(name)
    depth = 0
    while True:
        bare, mark = yield from reader.read_until(*"{}[],:", _QUOTE, _END)
        if bare := bare.strip():
            writer.arguments(dumped(bare.strip('"') if mark == ":" else parsed(bare, None if bare == "None" else bare)))
        if mark is None or mark == _END:
            return True
        if mark == _QUOTE:
            yield from copy_as_string(reader, writer.arguments, _QUOTE)
            continue
        writer.arguments(f"{mark} " if mark in ",:" else mark)
        if not (depth := depth + (mark in "{[") - (mark in "}]")):
            yield from reader.take_after_space(_END)
            return True


REASONING = ReasoningFormat("<|channel>thought", "<channel|>", markers=("<|channel>", "<channel|>"))
TOOLS = ToolFormat(
    calls_in_text(_read_call, _START),
    openers=(_START,),
    markers=(_START, _END, _QUOTE),
    stop_tokens=("<turn|>", "<|tool_response>"),
)
