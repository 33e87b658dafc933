"""The body of a request to /v1/messages, and its translation into a chat completion's."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field

from meshserve.serving.api.openai.bodies import Body, ChatBody, ReasoningEffort
from meshserve.serving.api.openai.handler import Json
from meshserve.serving.api.openai.sampling import refuse_fields
from meshserve.serving.protocol.errors import RequestError

_UNSUPPORTED = "container", "mcp_servers"
# vLLM's further fields, which mean what they do in a chat completion.
_AS_IN_CHAT = "cache_salt", "priority", "seed", "structured_outputs"
_SWITCHES = "enable_thinking", "thinking"


class InputMessage(BaseModel):
    """One turn of the conversation."""

    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class ToolChoice(BaseModel):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(BaseModel):
    """Whether the model is to think. A `budget_tokens` is not enforced."""

    type: str = "disabled"


class OutputConfig(BaseModel):
    """How hard the model is to think, and the schema of its answer."""

    effort: ReasoningEffort | None = None
    format: Json | None = None


class CountTokensBody(Body):
    """All that makes up a prompt."""

    messages: list[InputMessage] = Field(min_length=1)
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None
    chat_template_kwargs: Json | None = None


class MessagesBody(CountTokensBody):
    """A request for the next message."""

    max_tokens: int = Field(ge=1)
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


def as_chat(body: CountTokensBody, default_variables: Mapping[str, Any]) -> ChatBody:
    refuse_fields(body, _UNSUPPORTED)
    choice = body.tool_choice or ToolChoice()
    output = body.output_config or OutputConfig()
    form = output.format or body.output_format
    # In this API a model thinks only when it is asked to, unless the server says otherwise.
    thinks = body.thinking.type != "disabled" if body.thinking else any(map(default_variables.get, _SWITCHES))
    # Claude Code begins with a line that differs in every request, and would defeat the prefix cache.
    system = [
        each for each in _blocks(body.system or []) if not str(each.get("text")).startswith("x-anthropic-billing")
    ]
    messages = [{"role": "system", "content": list(map(_part, system))}] if system else []
    messages += [message for turn in body.messages for message in _messages(turn)]
    fields = {
        **{name: value for name, value in (body.model_extra or {}).items() if name in _AS_IN_CHAT},
        **body.model_dump(include={"model", "max_tokens", "stream", "temperature", "top_p", "top_k"}),
        "stop": getattr(body, "stop_sequences", None),
        "messages": messages,
        "continue_final_message": messages[-1]["role"] == "assistant" and bool(messages[-1]["content"]),
        "tools": list(map(_function, body.tools or ())),
        "tool_choice": {"any": "required", "tool": {"function": {"name": choice.name}}}.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": output.effort,
        "chat_template_kwargs": dict.fromkeys(_SWITCHES, thinks) | (body.chat_template_kwargs or {}),
        "response_format": form and {"type": "json_schema", "json_schema": form},
    }
    return ChatBody.model_validate(fields)


def _function(tool: Json) -> Json:
    if "input_schema" not in tool:
        raise RequestError(f"only tools with an input_schema are supported, not {reprlib.repr(tool)}", "tools")
    return {"function": {key: tool.get(key) for key in ("name", "description")} | {"parameters": tool["input_schema"]}}


def _messages(turn: InputMessage) -> Iterator[Json]:
    """A turn's tool results, each as a message, and then a message with the rest of it."""
    parts = []
    calls = []
    thoughts = []
    has_results = False
    for block in _blocks(turn.content):
        match block:
            case {"type": "tool_result", "tool_use_id": call_id}:
                has_results = True
                content = list(map(_part, _blocks(block.get("content") or [])))
                error = [{"type": "text", "text": "Error:"}] if block.get("is_error") else []
                yield {"role": "tool", "tool_call_id": call_id, "content": error + content}
            case {"type": "tool_use", "id": call_id, "name": name}:
                calls.append({"id": call_id, "function": {"name": name, "arguments": block.get("input")}})
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "redacted_thinking"}:
                pass
            case _:
                parts.append(_part(block))
    if parts or calls or not has_results:
        yield {"role": turn.role, "content": parts, "tool_calls": calls, "reasoning": "\n".join(thoughts) or None}


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _part(block: Any) -> Json:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return {"type": "text", "text": text}
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"type": "image_url", "image_url": f"data:;base64,{data}"}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image_url", "image_url": url}
    kinds = "text, an image, thinking, a tool_use or a tool_result"
    raise RequestError(f"messages has a block that is not {kinds}: {reprlib.repr(block)}", "messages")
