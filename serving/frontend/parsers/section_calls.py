"""Calls in a section of their own, each a name and JSON between special tokens: DeepSeek's and Kimi's."""

import re
from dataclasses import replace

from meshserve.serving.frontend.parsers.formats import NAME, ToolFormat, calls_in_text
from meshserve.serving.frontend.parsers.json_text import copy_arguments
from meshserve.serving.frontend.parsers.reader import Reader, Reading
from meshserve.serving.frontend.parsers.writer import Writer


def _section_format(start: str, call_start: str, separator: str, call_end: str, end: str) -> ToolFormat:
    def read_call(reader: Reader, writer: Writer) -> Reading[bool]:
        if not (yield from reader.take_after_space(call_start)):
            return False
        yield from reader.span()
        name = yield from reader.span(NAME)
        if not (name and (yield from reader.take_after_space(separator))):
            return False
        if name == "function" and (real_name := (yield from reader.span(NAME))):
            # DeepSeek-V3 and R1 write the type first, and fence the arguments.
            name = real_name
            yield from reader.take_after_space("```json", "```")
        # Kimi writes the call's id, which is functions.NAME:INDEX.
        writer.call(re.sub(r"^functions\.|:\d+$", "", name))
        yield from copy_arguments(reader, writer.arguments, call_end)
        yield from reader.read_until(call_end)
        return True

    def read_section(reader: Reader, writer: Writer) -> Reading[bool]:
        after_calls = None
        while (yield from read_call(reader, writer)):
            after_calls = reader.position
        if after_calls is not None:
            reader.position = after_calls
            yield from reader.take_after_space(end)
        return after_calls is not None

    return ToolFormat(
        calls_in_text(read_section, start),
        openers=(start,),
        markers=(start, call_start, separator, call_end, end),
        example=f"{start}{call_start}NAME{separator}ARGUMENTS{call_end}{end}",
    )


# Their bars and underscores are not ASCII's.
_DEEPSEEK_WORDS = "calls_begin", "call_begin", "sep", "call_end", "calls_end"
_DEEPSEEK_TAGS = [f"<|tool_{word}|>".replace("|", "\uff5c").replace("_", "\u2581") for word in _DEEPSEEK_WORDS]
DEEPSEEK_V31 = _section_format(*_DEEPSEEK_TAGS)
DEEPSEEK_V3 = replace(DEEPSEEK_V31, example="{}{}function{}NAME\n```json\nARGUMENTS\n```{}{}".format(*_DEEPSEEK_TAGS))

_KIMI_WORDS = "calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end"
KIMI = _section_format(*(f"<|tool_{word}|>" for word in _KIMI_WORDS))
