"""Collects the events of one reply."""

import uuid
from collections.abc import Mapping
from typing import Any

from meshserve.serving.protocol.events import Event, Reasoning, Text, ToolCall


class Writer:
    """Takes what a format finds. It drops the white space that only sets reasoning or a call apart."""

    def __init__(self, schemas: Mapping[str, Any] | None, *, splits_reasoning: bool, parallel_calls: bool) -> None:
        # By function, the schema of its arguments. None if the request wants no calls.
        self.schemas = schemas
        self.splits_reasoning = splits_reasoning
        self.events: list[Event] = []
        # Since the last event. Those before a piece of reasoning count as its own.
        self.tokens = 0
        self._parallel_calls = parallel_calls
        self._calls = 0
        self._last_kind: type[Event] = Text
        self._space = ""

    def text(self, text: str) -> None:
        if shown := self._without_last_space(Text, text) if self.schemas else text:
            self._add(Text(shown))

    def reasoning(self, text: str) -> None:
        if shown := self._without_last_space(Reasoning, text):
            self._add(Reasoning(shown, self.tokens))

    def end_reasoning(self) -> None:
        self._space = ""

    def call(self, name: str) -> None:
        self._space = ""
        self._calls += 1
        if self._calls == 1 or self._parallel_calls:
            self._add(ToolCall(self._calls - 1, f"call_{uuid.uuid4().hex[:24]}", name, ""))

    def arguments(self, text: str) -> None:
        if text and (self._calls == 1 or self._parallel_calls):
            self._add(ToolCall(self._calls - 1, None, None, text))

    def end(self) -> None:
        if self._space and self._last_kind is Text:
            self._add(Text(self._space))

    def _without_last_space(self, kind: type[Event], text: str) -> str:
        text = self._space + text
        shown = text.rstrip()
        self._space = text[len(shown) :]
        return shown.lstrip() if kind is Reasoning and self._last_kind is not Reasoning else shown

    def _add(self, event: Event) -> None:
        self.events.append(event)
        self._last_kind = type(event)
        self.tokens = 0
