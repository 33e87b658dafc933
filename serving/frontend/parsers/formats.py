"""What describes a format of reasoning or of tool calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from meshserve.serving.frontend.parsers.reader import Reader, Reading
from meshserve.serving.frontend.parsers.writer import Writer

# The characters of a function's name.
NAME = re.compile(r"[\w.:/-]*")
Read = Callable[[Reader, Writer], Reading[None]]
# Reads what follows an opener. If that is no call, it returns False, having written nothing.
ReadCalls = Callable[[Reader, Writer], Reading[bool]]


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning that stands between two tags, at the start of a reply."""

    start: str
    end: str
    # The tags' parts that a tokenizer may have as special tokens.
    markers: tuple[str, ...]
    # What the model must write before its answer.
    answer_start: str = ""

    def read(self, reader: Reader, writer: Writer, *, is_open: bool) -> Reading[bool]:
        """Reads up to the answer, and returns False if the reply ends first.

        `is_open` says that the prompt has written the first tag.
        """
        if not ((yield from reader.take_after_space(self.start)) or is_open):
            return True
        if writer.splits_reasoning:
            end = yield from reader.until(self.end, emit=writer.reasoning)
            writer.end_reasoning()
            yield from reader.span()
        else:
            writer.text(reader.text[: reader.position])
            end = yield from reader.until(self.end, emit=writer.text)
            writer.text(end or "")
        return end is not None


@dataclass(frozen=True)
class ToolFormat:
    """A way to write tool calls."""

    # Reads the rest of a reply.
    read: Read
    # What a call may begin with, where NAME stands for any function's name.
    openers: tuple[str, ...]
    # The texts in it that a tokenizer may have as special tokens.
    markers: tuple[str, ...] = ()
    # The tokens that end a turn.
    stop_tokens: tuple[str, ...] = ()
    # Whether a call may also be a JSON object with no opener.
    has_bare_calls: bool = False
    # A call of NAME with ARGUMENTS, to show a model whose chat template says nothing of tools.
    example: str | None = None


def read_text(reader: Reader, writer: Writer) -> Reading[None]:
    yield from reader.until(emit=writer.text)


def calls_in_text(read_calls: ReadCalls, *openers: str) -> Read:
    """A reader of text in which calls may stand anywhere, each after an opener."""

    def read(reader: Reader, writer: Writer) -> Reading[None]:
        while opener := (yield from reader.until(*openers, emit=writer.text)):
            start = reader.position
            if not (yield from read_calls(reader, writer)):
                reader.position = start
                writer.text(opener)

    return read
