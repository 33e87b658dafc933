"""Finds out what a chat template can render, by trying it on small conversations."""

import json
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

from meshserve.serving.frontend.inputs.conversation import Message

logger = logging.getLogger(__name__)

_USER = {"role": "user", "content": "a"}
_ASSISTANT = {"role": "assistant", "content": "b"}
_SIGN = "zq7sign"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "c"}}, "required": ["key"]}
_FUNCTION = {"name": "function0", "description": "f", "parameters": _SCHEMA}
_TOOL = {"type": "function", "function": _FUNCTION | {"description": _SIGN}}


class TemplateTraits:
    """Each trait is tried when a conversation first needs it. `render` takes messages and tools."""

    def __init__(self, render: Callable[[list[Message], list[Any] | None], str]) -> None:
        self._render = render

    @cached_property
    def takes_system(self) -> bool:
        return self._shows([{"role": "system", "content": _SIGN}, _USER])

    @cached_property
    def takes_later_system(self) -> bool:
        system = {"role": "system", "content": _SIGN}
        return self._shows([system, _USER, _ASSISTANT, system, _USER], times=2)

    @cached_property
    def needs_alternation(self) -> bool:
        return not self._shows([_USER, _USER | {"content": _SIGN}])

    @cached_property
    def takes_empty_turn(self) -> bool:
        """Such a turn is what `max_tokens` leaves of a reply that it cut off in its reasoning."""
        return self._shows([_USER, _ASSISTANT | {"content": ""}, _USER | {"content": _SIGN}])

    def needs_user(self, has_tools: bool) -> bool:
        tools = [{"type": "function", "function": _FUNCTION}] if has_tools else None
        return not self._shows([{"role": "system", "content": _SIGN}], tools)

    @cached_property
    def shows_tools(self) -> bool:
        return self._shows([_USER], [_TOOL])

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Whether a tool may lack a description and parameters."""
        return self._shows([_USER], [{"type": "function", "function": {"name": _SIGN}}])

    @cached_property
    def takes_argument_objects(self) -> bool:
        return self._shows_calls(1, {"key": _SIGN})

    @cached_property
    def shows_calls(self) -> bool:
        if not (shows := self._shows_calls(1, self._arguments)) and self.shows_tools:
            logger.warning("The chat template fails on earlier tool calls, or drops them, so they are given as text.")
        return shows

    @cached_property
    def takes_several_calls(self) -> bool:
        return self._shows_calls(2, self._arguments)

    @cached_property
    def takes_any_call_id(self) -> bool:
        """Mistral's take only nine letters and digits."""
        return all(self._shows_calls(1, self._arguments, start) for start in ("call_", "call_with_a_long_id_"))

    @property
    def _arguments(self) -> Any:
        return {"key": _SIGN} if self.takes_argument_objects else json.dumps({"key": _SIGN})

    def _shows_calls(self, count: int, arguments: Any, id_start: str = "abcdefgh") -> bool:
        functions = [{"name": f"function{number}", "arguments": arguments} for number in range(count)]
        calls = [{"id": f"{id_start}{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "e"} for call in calls]
        calling = {"role": "assistant", "content": "", "tool_calls": calls}
        return self._shows([_USER, calling, *results], [_TOOL | {"function": _FUNCTION}], count)

    def _shows(self, messages: list[Any], tools: list[Any] | None = None, times: int = 1) -> bool:
        try:
            return self._render(messages, tools).count(_SIGN) >= times
        except ValueError:
            return False
