"""The parts of a chat's reply: its text, its reasoning and its tool calls."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace


@dataclass(slots=True)
class Text:
    """A piece of the answer."""

    text: str


@dataclass(slots=True)
class Reasoning:
    """A piece of what the model thinks before it answers."""

    text: str
    tokens: int = field(default=0, compare=False)


@dataclass(slots=True)
class ToolCall:
    """A call of a function. In a stream, its later pieces have no `id` and no `name`, only more of its arguments."""

    # Among the reply's calls.
    index: int
    id: str | None = field(compare=False)
    name: str | None
    # JSON as the model wrote it, so it may be malformed or cut short.
    arguments: str


Event = Text | Reasoning | ToolCall


def merged(events: Iterable[Event]) -> list[Event]:
    """The events, with the pieces of each run of text or reasoning, and of each call, joined."""
    runs = itertools.groupby(events, lambda event: event.index if isinstance(event, ToolCall) else type(event))
    return [_joined(list(run)) for _, run in runs]


def text_of(event: Event) -> str:
    return event.arguments if isinstance(event, ToolCall) else event.text


def _joined(run: list[Event]) -> Event:
    if len(run) == 1:
        return run[0]
    text = "".join(map(text_of, run))
    if isinstance(run[0], ToolCall):
        return replace(run[0], arguments=text)
    if isinstance(run[0], Text):
        return Text(text)
    return Reasoning(text, sum(event.tokens for event in run if isinstance(event, Reasoning)))
