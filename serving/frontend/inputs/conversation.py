"""Checks chat messages, and puts them in one form: a content is text, or a list of parts if it has images."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshserve.serving.frontend.parsers.json_text import dumped, parsed
from meshserve.serving.protocol.errors import RequestError, error_param
from meshserve.serving.util import checks

Message = dict[str, Any]
# The key for a call's arguments that are not a JSON object.
UNPARSED = "unparsed_arguments"
_SURROGATE = re.compile("[\ud800-\udfff]")


class ImageUrl(NamedTuple):
    """An image that has still to be fetched or decoded from its URL."""

    url: str


def read_conversation(messages: Any) -> list[Message]:
    with error_param("messages", prefix=False):
        if not (listed := checks.items("messages", messages)):
            raise RequestError("messages is empty")
        return [_message(f"messages[{number}]", message) for number, message in enumerate(listed)]


def images_in(conversation: list[Message]) -> list[Any]:
    return [part["image"] for message in conversation for part in parts_of(message) if part["type"] == "image"]


def parts_of(message: Message) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content := message["content"], str) else content


def text_of(message: Message) -> str:
    return "\n".join(part["text"] for part in parts_of(message) if part["type"] == "text")


def with_markers(conversation: list[Message], marker: str) -> list[dict[str, Any]]:
    """Replaces images with their placeholders, for a template that takes only text.

    A message's images come first, unless its text already places them.
    """
    flattened = []
    seen = 0
    for message in conversation:
        text = text_of(message)
        count = len(images_in([message]))
        markers = [marker.format(seen + 1 + number) for number in range(count)]
        missing = [each for number, each in enumerate(markers) if text.count(each) <= markers[:number].count(each)]
        flattened.append(message | {"content": "\n".join([*missing, text])})
        seen += count
    return flattened


def _message(name: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise RequestError(f"{name} must have a role and content, not {reprlib.repr(message)}")
    if not isinstance(message.get("tool_call_id"), str | None):
        raise RequestError(f"the tool_call_id of {name} must be a string")
    # OpenAI's older spellings.
    if message["role"] == "function":
        message = {**message, "role": "tool"}
    if message.get("function_call") and not message.get("tool_calls"):
        message = {**message, "tool_calls": [{"type": "function", "function": message["function_call"]}]}
    content = message.get("content")
    if content is None and (message.get("tool_calls") or message["role"] in ("assistant", "tool")):
        content = message.get("refusal") or ""
    elif isinstance(content, list):
        content = [_part(name, part) for part in content]
        if all(part["type"] == "text" for part in content):
            content = text_of({"content": content})
    if not isinstance(content, str | list):
        raise RequestError(f"the content of {name} must be text, not {reprlib.repr(content)}")
    # Clients send back the nulls of a response, and templates check only whether a key is there.
    fields = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    calls = [_tool_call(name, call) for call in checks.items(f"{name}.tool_calls", message.get("tool_calls") or ())]
    return fields | {"content": content} | ({"tool_calls": calls} if calls else {})


def arguments_object(text: str) -> dict[str, Any]:
    """A call's arguments as an object. Any that are not one, as when `max_tokens` cut them off, are kept as text."""
    value = parsed(text.strip() or "{}", text)
    if value is None:
        return {}
    # An escape can spell half a character, which no tokenizer takes.
    is_usable = isinstance(value, dict) and not _SURROGATE.search(dumped(value))
    return value if is_usable else {UNPARSED: text}


def _tool_call(name: str, call: Any) -> dict[str, Any]:
    """Parses a call's arguments, which OpenAI's clients hold as text and templates expect as an object."""
    match call:
        case {"function": {"name": str()} as function}:
            pass
        case {"custom": {"name": str(tool), "input": text}}:
            function = {"name": tool, "arguments": {"input": text}}
        case {"name": str()}:
            function = call
        case _:
            raise RequestError(f"{name} has a tool call with no function's name: {reprlib.repr(call)}")
    arguments = function.get("arguments") or {}
    function = {
        "name": function["name"],
        "arguments": arguments_object(arguments) if type(arguments) is str else arguments,
    }
    return {**call, "type": "function", "function": function} | ({"id": str(call["id"])} if "id" in call else {})


def _part(name: str, part: Any) -> dict[str, Any]:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case (
            {"image_url": {"url": str(url)} | str(url)}
            | {"type": "image", "image": str(url)}
            | {"type": "image", "url": str(url)}
        ):
            return {"type": "image", "image": ImageUrl(url)}
        case {"image_pil": image} | {"type": "image", "image": image}:
            return {"type": "image", "image": image}
    raise RequestError(f"{name} has a part that is not text, nor an image_url with a url: {reprlib.repr(part)}")
