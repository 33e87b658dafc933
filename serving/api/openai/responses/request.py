"""The body of a request to /v1/responses, and its translation into a chat completion's."""

import reprlib
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, Field

from meshserve.serving.api.openai.bodies import Body, ChatBody, ReasoningEffort
from meshserve.serving.api.openai.handler import Json
from meshserve.serving.api.openai.sampling import refuse_fields
from meshserve.serving.protocol.errors import RequestError

_UNSUPPORTED = "background", "context_management", "conversation", "prompt", "top_logprobs"
# vLLM's further fields, which mean what they do in a chat completion.
_AS_IN_CHAT = (
    *("cache_salt", "chat_template_kwargs", "frequency_penalty", "ignore_eos", "logit_bias", "min_p"),
    *("presence_penalty", "priority", "repetition_penalty", "seed", "stop", "structured_outputs", "top_k"),
)


class ReasoningOptions(BaseModel):
    """How hard the model is to think."""

    effort: ReasoningEffort | None = None


class TextOptions(BaseModel):
    """The form of the answer."""

    format: Json = Field(default={"type": "text"}, description="Of the type text, json_object or json_schema.")


class ResponsesBody(Body):
    """A request for a response."""

    input: str | list[Json] = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = None

    @property
    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input


def as_chat(body: ResponsesBody, items: list[Json]) -> ChatBody:
    """`items` is the whole conversation, with the earlier responses' too."""
    refuse_fields(body, _UNSUPPORTED)
    if not (items or body.instructions):
        raise RequestError("input is empty", "input")
    form = (body.text or TextOptions()).format
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    fields = {
        **{name: value for name, value in (body.model_extra or {}).items() if name in _AS_IN_CHAT},
        **body.model_dump(include={"model", "stream", "temperature", "top_p", "parallel_tool_calls"}),
        "messages": [*instructions, *_messages(items)],
        "max_tokens": body.max_output_tokens,
        "tools": list(map(_function, body.tools or ())),
        "tool_choice": _tool_choice(body.tool_choice),
        "reasoning_effort": body.reasoning and body.reasoning.effort,
        "response_format": {"type": form.get("type"), "json_schema": form if "schema" in form else None},
        "truncate_prompt_tokens": -1 if body.truncation == "auto" else None,
    }
    return ChatBody.model_validate(fields)


def _function(tool: Any) -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        kind = tool.get("type") if isinstance(tool, dict) else tool
        raise RequestError(f"only tools of the type function are supported, not {reprlib.repr(kind)}", "tools")
    return {"function": {key: tool[key] for key in ("name", "description", "parameters") if key in tool}}


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "function"}:
            return _function(choice)
        case {"type": "allowed_tools", "tools": list(tools)}:
            return {"allowed_tools": {"mode": choice.get("mode", "auto"), "tools": list(map(_function, tools))}}
    return choice


def _messages(items: Iterable[Json]) -> list[Json]:
    """The reasoning, text and calls of one turn are an item each here, and one message there."""
    messages: list[Json] = []

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": [], "reasoning": None})
        return messages[-1]

    for number, item in enumerate(items):
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": list(parts)}:
                turn()["content"] += parts
            case {"type": "message", "role": "assistant", "content": content}:
                turn()["content"] += [] if content is None else [content]
            case {"type": "message", "role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case {"type": "reasoning"}:
                given = item.get("content") or item.get("summary")
                texts = [it.get("text") for it in given if isinstance(it, dict)] if isinstance(given, list) else []
                turn()["reasoning"] = "\n".join(map(str, filter(None, [turn()["reasoning"], *texts]))) or None
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                turn()["tool_calls"].append({"id": call_id, "function": {"name": name, "arguments": arguments}})
            case {"type": "custom_tool_call", "call_id": call_id}:
                turn()["tool_calls"].append({"id": call_id, "custom": item})
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
            case _:
                kinds = "a message, reasoning, a function_call or its output"
                raise RequestError(f"input item {number} is not {kinds}: {reprlib.repr(item)}", "input")
    return messages
