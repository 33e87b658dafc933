"""gpt-oss's Harmony: a reply is several messages, whose headers say which is reasoning, a call or the answer."""

import re

from meshserve.serving.frontend.parsers.formats import ReasoningFormat, ToolFormat
from meshserve.serving.frontend.parsers.reader import Reader, Reading
from meshserve.serving.frontend.parsers.writer import Writer

_MARKERS = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_STOP_TOKENS = "<|call|>", "<|return|>"
_ENDS = "<|end|>", *_STOP_TOKENS


def _read_to_answer(reader: Reader, writer: Writer) -> Reading[None]:
    """Reads whole messages, and then the header of the final one. Text with no header is taken for the answer."""
    while (yield from reader.take_after_space("<|start|>", "<|channel|>", "to=functions.")):
        start = reader.text.rindex("to=" if reader.text[reader.position - 1] == "." else "<", 0, reader.position)
        if not (yield from reader.read_until("<|message|>"))[1]:
            return
        header = reader.text[start : reader.position]
        recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", header)
        if recipient and writer.schemas:
            writer.call(recipient[1])
            yield from reader.until(*_ENDS, emit=writer.arguments)
        elif "<|channel|>analysis" in header:
            yield from reader.until(*_ENDS, emit=writer.reasoning)
            writer.end_reasoning()
        elif "<|channel|>commentary" in header:
            yield from reader.until(*_ENDS, emit=writer.text)
        else:
            return


def _read_from_answer(reader: Reader, writer: Writer) -> Reading[None]:
    while (yield from reader.until(*_ENDS, emit=writer.text)):
        yield from _read_to_answer(reader, writer)


class _Channels(ReasoningFormat):
    def read(self, reader: Reader, writer: Writer, *, is_open: bool) -> Reading[bool]:
        if is_open:
            yield from reader.until(*_ENDS, emit=writer.reasoning)
            writer.end_reasoning()
        yield from _read_to_answer(reader, writer)
        return True


REASONING = _Channels(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", _MARKERS, "<|channel|>final<|message|>"
)
TOOLS = ToolFormat(_read_from_answer, ("<|channel|>commentary", " to=functions."), _MARKERS, _STOP_TOKENS)
