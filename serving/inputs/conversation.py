"""Chat messages as users write them, checked and reduced to text."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from meshserve.serving import checks


def read_conversation(messages: Any) -> list[dict[str, Any]]:
    if not (listed := checks.items("messages", messages)):
        raise ValueError("messages is empty")
    return [_message(f"messages[{number}]", message) for number, message in enumerate(listed)]


def _message(name: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise ValueError(f"{name} must have a role and content, not {reprlib.repr(message)}")
    content = message.get("content")
    if content is None and (message.get("tool_calls") or message["role"] == "assistant"):
        content = ""
    elif isinstance(content, list):
        content = "\n".join(_text_part(name, part) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of {name} must be text, not {reprlib.repr(content)}")
    if message.get("tool_calls"):
        calls = [_tool_call(name, call) for call in checks.items(f"{name}.tool_calls", message["tool_calls"])]
        return {**message, "content": content, "tool_calls": calls}
    # Clients send back the nulls of a reply, and templates ask only whether a key is there.
    return {key: value for key, value in message.items() if value is not None and key != "tool_calls"} | {
        "content": content
    }


def _tool_call(name: str, call: Any) -> Any:
    """OpenAI's clients hold a call's arguments as text, and templates expect an object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"] or "{}")}}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} has a tool call whose arguments are not JSON: {error}") from None


def _text_part(name: str, part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise ValueError(f"{name} has a part that is not text: {reprlib.repr(part)}")
    return part["text"]
