"""Reshapes a conversation that OpenAI's API would take into one that the model's chat template renders whole.

Each step does nothing unless the template lacks what the conversation needs.
"""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from meshserve.serving.frontend.inputs.conversation import Message, parts_of
from meshserve.serving.frontend.inputs.template_traits import TemplateTraits
from meshserve.serving.frontend.inputs.tools import function_of

# Where a template demands a turn that the conversation lacks. Some refuse an empty one.
_FILLER = "..."


def fitted(
    messages: list[Message], template: str, traits: TemplateTraits, call_example: str, *, has_tools: bool = False
) -> list[Message]:
    """`call_example` is how to write a call of NAME with ARGUMENTS, if the template has no way of its own."""
    messages = list(map(_with_every_reasoning_key, messages))
    if any("tool_calls" in message for message in messages):
        messages = _fitted_calls(messages, template, traits) if traits.shows_calls else _as_text(messages, call_example)
    if any(map(_is_empty_turn, messages[:-1])) and not traits.takes_empty_turn:
        messages = [each | {"content": _FILLER} if _is_empty_turn(each) else each for each in messages]
    messages = _fitted_system(messages, template, traits)
    if all(message["role"] in ("system", "developer") for message in messages) and traits.needs_user(has_tools):
        messages.append({"role": "user", "content": _FILLER})
    return messages if _alternates(messages) or not traits.needs_alternation else _alternating(messages)


def with_tools_described(messages: list[Message], tools: list[Mapping[str, Any]], call_example: str) -> list[Message]:
    """Adds the tools to the system message, for a template that leaves them out."""
    listed = "\n".join(json.dumps(function_of(tool), ensure_ascii=False, default=dict) for tool in tools)
    text = (
        f"You can call these functions:\n{listed}\n\n"
        f"To call one, write this with its name and a JSON object of its arguments:\n{call_example}"
    )
    described = {"role": "system", "content": text}
    if messages[0]["role"] in ("system", "developer"):
        return [_joined(messages[0], described), *messages[1:]]
    return [described, *messages]


def _with_every_reasoning_key(message: Message) -> Message:
    if not (reasoning := message.get("reasoning") or message.get("reasoning_content")) or type(reasoning) is not str:
        return message
    # gpt-oss's template has room for only one of the two before a call. transformers would fill in a missing key.
    thinking = "" if "tool_calls" in message and message["content"] else reasoning
    return {"reasoning": reasoning, "reasoning_content": reasoning, "thinking": thinking} | message


def _is_empty_turn(message: Message) -> bool:
    return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)


def _fitted_calls(messages: list[Message], template: str, traits: TemplateTraits) -> list[Message]:
    numbers = itertools.count()
    new_ids: dict[Any, str] = {}

    def fitted_call(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        call_id = call.get("id", "")
        if "<|tool_call_begin|>" in template:
            # Kimi reads a function's name from the id.
            new_ids[call_id] = f"functions.{function['name']}:{next(numbers)}"
        elif not (traits.takes_any_call_id or (len(call_id) == 9 and call_id.isalnum())):
            new_ids[call_id] = hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
        if not traits.takes_argument_objects:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return call | {"function": function} | ({"id": new_ids[call_id]} if call_id in new_ids else {})

    def fitted_message(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": list(map(fitted_call, message["tool_calls"]))}
        call_id = message.get("tool_call_id", "")
        return (
            message | {"tool_call_id": new_ids[call_id]}
            if message["role"] == "tool" and call_id in new_ids
            else message
        )

    messages = list(map(fitted_message, messages))
    has_several = any(len(message.get("tool_calls", ())) > 1 for message in messages)
    return list(_one_call_a_turn(messages)) if has_several and not traits.takes_several_calls else messages


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Gives each call a message of its own, with its result straight after."""
    remaining = messages[::-1]
    while remaining:
        message = remaining.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[Any, list[Message]] = {}
        while remaining and remaining[-1]["role"] == "tool":
            results.setdefault(remaining[-1].get("tool_call_id"), []).append(remaining.pop())
        for call in calls:
            yield message | {"tool_calls": [call]}
            if own := results.get(call.get("id")):
                yield own.pop(0)
            message = {"role": message["role"], "content": ""}
        yield from itertools.chain(*results.values())


def _as_text(messages: list[Message], call_example: str) -> list[Message]:
    """Writes calls into the assistant's text, and their results into the user's."""
    before_name, between, after = call_example.replace("ARGUMENTS", "NAME").split("NAME")
    written: list[Message] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if message["role"] == "tool":
            opening, closing = ({"content": tag} for tag in ("<tool_response>", "</tool_response>"))
            message = _joined(_joined({"role": "user"} | opening, message, "\n"), closing, "\n")
            if previous and previous["role"] == "tool":
                message = _joined(written.pop(), message, "\n")
        for function in (call["function"] for call in message.get("tool_calls", ())):
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            message = _joined(message, {"content": before_name + function["name"] + between + arguments + after}, "\n")
        written.append({key: value for key, value in message.items() if key != "tool_calls"})
    return written


def _fitted_system(messages: list[Message], template: str, traits: TemplateTraits) -> list[Message]:
    # OpenAI's newer name for it.
    renames = "developer" not in template
    messages = [each | {"role": "system"} if renames and each["role"] == "developer" else each for each in messages]
    is_system = [message["role"] in ("system", "developer") for message in messages]
    if any(is_system[1:]) and not traits.takes_later_system:
        while len(messages) > 1 and is_system[0] and is_system.pop(1):
            messages[:2] = [_joined(messages[0], messages[1])]
        # The later ones stay where they are, so that the prompt's start is still in the prefix cache.
        messages[1:] = [
            each | {"role": "user"} if each["role"] in ("system", "developer") else each for each in messages[1:]
        ]
    if is_system[0] and not traits.takes_system:
        messages[0] = messages[0] | {"role": "user"}
        if len(messages) > 1 and messages[1]["role"] == "user":
            messages[:2] = [_joined(messages[0], messages[1])]
    return messages


def _takes_a_turn(message: Message) -> bool:
    return message["role"] in ("user", "assistant") and "tool_calls" not in message


def _alternates(messages: list[Message]) -> bool:
    roles = zip(filter(_takes_a_turn, messages), itertools.cycle(("user", "assistant")))
    return all(message["role"] == role for message, role in roles)


def _alternating(messages: list[Message]) -> list[Message]:
    """Makes the user and the assistant take turns. Calls and their results do not count as turns."""
    turns: list[Message] = []
    last_role = "assistant"
    for message in messages:
        if _takes_a_turn(message) and (role := message["role"]) == last_role:
            if turns and turns[-1]["role"] == role and _takes_a_turn(turns[-1]):
                message = _joined(turns.pop(), message)
            else:
                turns.append({"role": "user" if role == "assistant" else "assistant", "content": _FILLER})
        last_role = message["role"] if _takes_a_turn(message) else last_role
        turns.append(message)
    return turns


def _joined(first: Message, second: Message, between: str = "\n\n") -> Message:
    contents = first["content"], second["content"]
    if all(isinstance(content, str) for content in contents):
        return first | {"content": between.join(filter(None, contents))}
    return first | {"content": [*parts_of(first), *parts_of(second)]}
