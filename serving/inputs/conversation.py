"""Chat messages as users write them, checked and reduced to text."""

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
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list):
        content = "\n".join(_text_part(name, part) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of {name} must be text, not {reprlib.repr(content)}")
    return {**message, "content": content}


def _text_part(name: str, part: Any) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise ValueError(f"{name} has a part that is not text: {reprlib.repr(part)}")
    return part["text"]
