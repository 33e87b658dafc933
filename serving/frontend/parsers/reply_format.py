"""How one chat's reply is written, and the parser that reads it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from meshserve.serving.frontend.parsers import harmony, json_calls
from meshserve.serving.frontend.parsers.formats import ReasoningFormat, ToolFormat, read_text
from meshserve.serving.frontend.parsers.reader import Reader, Reading
from meshserve.serving.frontend.parsers.registry import THINK_TAGS
from meshserve.serving.frontend.parsers.writer import Writer
from meshserve.serving.protocol.events import Event, Text


class Thinking(enum.Enum):
    """Where the prompt leaves the model."""

    MAY_START = enum.auto()
    STARTED = enum.auto()
    ENDED = enum.auto()


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What a request and the model's chat template settle about the reply."""

    reasoning: ReasoningFormat | None = None
    thinking: Thinking = Thinking.MAY_START
    # If not, the reasoning stays in the text, with its tags.
    splits_reasoning: bool = True
    # If not, a grammar holds from the first token.
    reasons_before_grammar: bool = True
    # By name, the schemas of the functions that may be called.
    functions: Mapping[str, Any] = field(default_factory=dict)
    # The format that calls are looked for in.
    tools: ToolFormat | None = None
    # Whether a grammar forces calls, and whether to just the one function, of which it then has only the arguments.
    requires_call: bool = False
    names_function: bool = False
    parallel_calls: bool = True
    # False if the reply continues a message.
    starts_message: bool = True

    @property
    def markers(self) -> tuple[str, ...]:
        """The special tokens that the parser must see."""
        reads_reasoning = self.splits_reasoning or self.functions
        reasoning = self.reasoning.markers if self.reasoning and reads_reasoning else ()
        return (*reasoning, *(self.tools.markers if self.tools else ()))


class OutputParser:
    """Splits one sample's text into events. Reasoning is read first, so a call that is only thought of is not made."""

    def __init__(self, reply: ReplyFormat, *, has_grammar: bool) -> None:
        self._reply = reply
        self._reader = Reader()
        self._is_cut_off = False
        self._writer = Writer(
            reply.functions or None, splits_reasoning=reply.splits_reasoning, parallel_calls=reply.parallel_calls
        )
        # A model may think although its template does not show it.
        reasoning = reply.reasoning or (THINK_TAGS if reply.tools else None)
        if (has_grammar and not reply.reasons_before_grammar) or not (reply.splits_reasoning or reply.functions):
            reasoning = None
        self._reading = self._read(reasoning) if reasoning or reply.functions else None

    def feed(self, text: str, token_ids: list[int], last: bool, *, is_cut_off: bool = False) -> list[Event]:
        """Takes more text and the tokens that made it, and returns the events that are now certain."""
        if self._reading is None:
            return [Text(text)] if text else []
        self._reader.text += text
        self._reader.ended = last
        self._is_cut_off = is_cut_off
        self._writer.tokens += len(token_ids)
        next(self._reading, None)
        events = self._writer.events
        self._writer.events = []
        return events

    def _read(self, reasoning: ReasoningFormat | None) -> Reading[None]:
        reply = self._reply
        reader = self._reader
        writer = self._writer
        tools = harmony.TOOLS if reasoning is harmony.REASONING else reply.tools
        has_answer = not reasoning or (
            yield from reasoning.read(reader, writer, is_open=reply.thinking is Thinking.STARTED)
        )
        if not (has_answer or self._is_cut_off) and reply.tools:
            # The model has ended its turn without closing its reasoning, so it meant the calls there.
            starts = [reader.text.find(opener) for opener in reply.tools.openers]
            reader.position = min((start for start in starts if start >= 0), default=reader.position)
        if reply.names_function:
            # Unless the reply was cut off in its reasoning.
            if (yield from reader.peek()):
                writer.call(*reply.functions)
                yield from reader.until(emit=writer.arguments)
        elif reply.requires_call:
            yield from json_calls.LLAMA.read(reader, writer)
        elif tools:
            yield from tools.read(reader, writer)
        else:
            yield from read_text(reader, writer)
        writer.end()
