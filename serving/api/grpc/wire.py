"""Converts between the Python types and their protobuf messages."""

import dataclasses
import io
import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from meshserve.proto import generate_pb2 as pb
from meshserve.serving.frontend.inputs.conversation import ImageUrl, Message
from meshserve.serving.frontend.inputs.images import decoded
from meshserve.serving.frontend.inputs.tools import function_of, read_tools
from meshserve.serving.frontend.parsers.json_text import parsed
from meshserve.serving.protocol.errors import RequestError
from meshserve.serving.protocol.events import Event, Reasoning, Text, ToolCall
from meshserve.serving.protocol.outputs import CompletionOutput, Logprob, RequestOutput
from meshserve.serving.protocol.pooling import Output, PoolingParams, PoolingRequestOutput
from meshserve.serving.protocol.sampling_params import SamplingParams, checked_copy
from meshserve.serving.protocol.structured_outputs import StructuredOutputsParams


def params_to_wire(params: SamplingParams) -> pb.SamplingParams:
    fields = dataclasses.asdict(dataclasses.replace(checked_copy(params), extra_args=None))
    return pb.SamplingParams(**{name: fields[name] for name in pb.SamplingParams.DESCRIPTOR.fields_by_name})


def params_from_wire(message: pb.SamplingParams, model_defaults: Mapping[str, Any]) -> SamplingParams:
    given = _set_fields(message)
    if "structured_outputs" in given:
        given["structured_outputs"] = StructuredOutputsParams(**_set_fields(message.structured_outputs))
    return SamplingParams(**{"max_tokens": None, **model_defaults, **given})


def message_to_wire(message: Message) -> pb.ChatMessage:
    content = message["content"]
    calls = [(call.get("id"), call["function"]) for call in message.get("tool_calls", ())]
    return pb.ChatMessage(
        role=message["role"],
        content=content if isinstance(content, str) else None,
        parts=None if isinstance(content, str) else map(_part_to_wire, content),
        reasoning=message.get("reasoning") or message.get("reasoning_content"),
        tool_calls=[pb.ToolCall(id=id_, name=it["name"], arguments=json.dumps(it["arguments"])) for id_, it in calls],
        tool_call_id=message.get("tool_call_id"),
    )


def message_from_wire(message: pb.ChatMessage) -> Message:
    if message.content and message.parts:
        raise RequestError("set only one of a message's content and parts", "messages")
    parts = [{"type": kind, kind: getattr(part, kind)} for part in message.parts if (kind := part.WhichOneof("kind"))]
    calls = [{"id": it.id, "function": {"name": it.name, "arguments": it.arguments}} for it in message.tool_calls]
    return {
        "role": message.role,
        "content": parts or message.content,
        "reasoning": message.reasoning or None,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id or None,
    }


def tools_to_wire(tools: Any) -> list[pb.Tool]:
    return [
        pb.Tool(name=it["name"], description=it.get("description"), parameters=json.dumps(it.get("parameters") or {}))
        for it in map(function_of, read_tools(tools, None).tools)
    ]


def tool_from_wire(message: pb.Tool) -> dict[str, Any]:
    parameters = json_object("a tool's parameters", message.parameters)
    fields = {"name": message.name, "description": message.description, "parameters": parameters}
    return {"type": "function", "function": {name: value for name, value in fields.items() if value}}


def json_object(name: str, text: str) -> dict[str, Any]:
    if not isinstance(value := parsed(text or "{}", None), dict):
        raise RequestError(f"{name} must be a JSON object, not {reprlib.repr(text)}")
    return value


def image_to_wire(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    file = io.BytesIO()
    try:
        with decoded(image) as upright:
            upright.save(file, "PNG", compress_level=1)
    except ValueError as error:
        raise RequestError(f"an image cannot be sent: {error}") from None
    return file.getvalue()


def result_to_wire(result: RequestOutput, params: SamplingParams) -> pb.GenerateResponse:
    """A result as a response, without the usage and the prompt's tokens, which depend on what was sent before."""
    return pb.GenerateResponse(
        request_id=result.request_id,
        outputs=[_output_to_wire(output, params) for output in result.outputs],
        finished=result.finished,
        prompt_logprobs=[_entry_to_wire(entry, params.prompt_logprobs) for entry in result.prompt_logprobs or ()],
    )


def result_from_wire(message: pb.GenerateResponse, prompt: str | None, prompt_token_ids: list[int]) -> RequestOutput:
    prompt_logprobs = [
        _entry_from_wire(entry) if entry.HasField("token") else None for entry in message.prompt_logprobs
    ]
    return RequestOutput(
        request_id=message.request_id,
        prompt=prompt,
        prompt_token_ids=prompt_token_ids,
        prompt_logprobs=prompt_logprobs or None,
        outputs=[_output_from_wire(output) for output in message.outputs],
        finished=message.finished,
        num_cached_tokens=message.usage.cached_tokens,
    )


def pooling_params_to_wire(params: PoolingParams | None) -> pb.PoolingParams:
    fields = dataclasses.asdict(dataclasses.replace(params or PoolingParams()))
    del fields["normalize"], fields["task"]
    return pb.PoolingParams(**fields)


def pooling_params_from_wire(message: pb.PoolingParams) -> PoolingParams:
    return PoolingParams(**_set_fields(message))


def pooling_inputs_from_wire(message: pb.PoolingRequest) -> list[dict[str, Any]]:
    return list(map(_set_fields, message.inputs))


def pooled_to_wire(result: PoolingRequestOutput[Any]) -> pb.PoolingOutput:
    (values,) = vars(result.outputs).values()
    return pb.PoolingOutput(
        values=values if isinstance(values, list) else [values],
        prompt_token_ids=result.prompt_token_ids,
        cached_tokens=result.num_cached_tokens,
    )


def pooled_from_wire(
    message: pb.PoolingResponse, output: Callable[[list[float]], Output]
) -> list[PoolingRequestOutput[Output]]:
    def result(each: pb.PoolingOutput) -> PoolingRequestOutput[Output]:
        token_ids = list(each.prompt_token_ids)
        return PoolingRequestOutput(message.request_id, output(list(each.values)), token_ids, each.cached_tokens)

    return list(map(result, message.outputs))


def _set_fields(message: Any) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def _part_to_wire(part: dict[str, Any]) -> pb.ContentPart:
    if part["type"] == "text":
        return pb.ContentPart(text=part["text"])
    image = part["image"]
    return (
        pb.ContentPart(image_url=image.url)
        if isinstance(image, ImageUrl)
        else pb.ContentPart(image=image_to_wire(image))
    )


def _output_to_wire(output: CompletionOutput, params: SamplingParams) -> pb.CompletionOutput:
    return pb.CompletionOutput(
        index=output.index,
        text=output.text,
        token_ids=output.token_ids,
        logprobs=[_entry_to_wire(entry, params.logprobs) for entry in output.logprobs or ()],
        cumulative_logprob=output.cumulative_logprob,
        finish_reason=output.finish_reason,
        stop_string=output.stop_reason if isinstance(output.stop_reason, str) else None,
        stop_token_id=output.stop_reason if isinstance(output.stop_reason, int) else None,
        content=None if output.events is None else output.content,
        reasoning=output.reasoning,
        tool_calls=[pb.ToolCall(**dataclasses.asdict(call)) for call in output.tool_calls],
    )


def _output_from_wire(message: pb.CompletionOutput) -> CompletionOutput:
    has_logprobs = message.HasField("cumulative_logprob")
    stop_field = message.WhichOneof("stop_reason")
    return CompletionOutput(
        index=message.index,
        text=message.text,
        token_ids=list(message.token_ids),
        cumulative_logprob=message.cumulative_logprob if has_logprobs else None,
        logprobs=[_entry_from_wire(entry) for entry in message.logprobs] if has_logprobs else None,
        finish_reason=message.finish_reason or None,
        stop_reason=getattr(message, stop_field) if stop_field else None,
        events=_events_from_wire(message) if message.HasField("content") else None,
    )


def _events_from_wire(message: pb.CompletionOutput) -> list[Event]:
    texts = [event for event in (Reasoning(message.reasoning), Text(message.content)) if event.text]
    return [*texts, *(ToolCall(it.index, it.id or None, it.name or None, it.arguments) for it in message.tool_calls)]


def _entry_to_wire(entry: dict[int, Logprob] | None, top_count: int | None) -> pb.TokenLogprobs:
    if entry is None:
        return pb.TokenLogprobs()
    logprobs = [pb.Logprob(token_id=token_id, **vars(item)) for token_id, item in entry.items()]
    return pb.TokenLogprobs(token=logprobs[0], top=sorted(logprobs, key=lambda item: item.rank)[:top_count])


def _entry_from_wire(message: pb.TokenLogprobs) -> dict[int, Logprob]:
    return {
        item.token_id: Logprob(item.logprob, item.rank, item.decoded_token if item.HasField("decoded_token") else None)
        for item in (message.token, *message.top)
    }
