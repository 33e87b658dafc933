"""Formats a reply as a response's output items, and as the events that build them."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from meshserve.serving.api.openai.blocks import BlocksHandler
from meshserve.serving.api.openai.bodies import ChatBody
from meshserve.serving.api.openai.errors import ErrorResponse
from meshserve.serving.api.openai.handler import Json
from meshserve.serving.api.openai.responses.request import ResponsesBody, TextOptions
from meshserve.serving.api.openai.responses.store import ResponseStore
from meshserve.serving.api.service import Service
from meshserve.serving.protocol.events import Event, Reasoning, Text, ToolCall, text_of
from meshserve.serving.protocol.outputs import CompletionOutput

_ID_PREFIXES = {Text: "msg", Reasoning: "rs", ToolCall: "fc"}
_EVENT_NAMES = {Text: "output_text", Reasoning: "reasoning_text", ToolCall: "function_call_arguments"}
_ECHOED = {"instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "reasoning"}


class Responses(BlocksHandler):
    """The handler of a request for a response. It is stored if `input_items` has its conversation's JSON."""

    id_prefix = "resp_"
    messages_field = "input"

    def __init__(
        self, body: ResponsesBody, chat: ChatBody, service: Service, store: ResponseStore, input_items: str | None
    ) -> None:
        super().__init__(chat, service)
        self._store = store
        self._input_items = input_items
        self._sequence_numbers = itertools.count()
        self._item_id = ""
        self._fields = body.model_dump(include=_ECHOED) | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "in_progress",
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "store": input_items is not None,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": (body.text or TextOptions()).model_dump(),
            "truncation": body.truncation or "disabled",
            "metadata": body.metadata or {},
        }

    @property
    def reply(self) -> Json:
        return self._fields | {"output": [*self.blocks]}

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self.reply)
        yield self._event("in_progress", response=self.reply)

    def start_block(self, first: Event) -> Iterator[Json]:
        self._item_id = f"{_ID_PREFIXES[type(first)]}_{uuid.uuid4().hex}"
        yield self._event("output_item.added", output_index=len(self.blocks), item=self._item(first, "in_progress"))
        if not isinstance(first, ToolCall):
            yield self._item_event("content_part.added", first, part=_part(type(first)("")))

    def extend_block(self, piece: Event) -> Json:
        return self._item_event(f"{_EVENT_NAMES[type(piece)]}.delta", piece, delta=text_of(piece))

    def end_block(self, whole: Event, *, is_cut_off: bool) -> Iterator[Json]:
        done = f"{_EVENT_NAMES[type(whole)]}.done"
        if isinstance(whole, ToolCall):
            yield self._item_event(done, whole, name=whole.name, arguments=whole.arguments)
        else:
            yield self._item_event(done, whole, text=whole.text)
            yield self._item_event("content_part.done", whole, part=_part(whole))
        item = self._item(whole, "incomplete" if is_cut_off else "completed")
        yield self._event("output_item.done", output_index=len(self.blocks), item=item)
        self.blocks.append(item)

    def end(self, output: CompletionOutput) -> Iterator[Json]:
        status = "completed" if output.finish_reason == "stop" else "incomplete"
        self._fields["status"] = status
        if output.finish_reason == "length":
            self._fields["incomplete_details"] = {"reason": "max_output_tokens"}
        self._fields["usage"] = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": sum(self._cached_tokens.values()), "cache_write_tokens": 0},
            "output_tokens": self._completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        if self._input_items is not None:
            self._store.add(self.reply, self._input_items)
        yield self._event(status, response=self.reply)

    def failure(self, error: ErrorResponse) -> Json:
        code = "invalid_prompt" if error.status < 500 else "server_error"
        self._fields |= {"status": "failed", "error": {"code": code, "message": error.message}}
        # The clients raise an exception for an event that has an `error` of its own.
        return self._event("failed", response=self.reply, **error.body)

    def _item(self, event: Event, status: str) -> Json:
        is_whole = status != "in_progress"
        item = {"id": self._item_id, "status": status}
        if isinstance(event, ToolCall):
            arguments = event.arguments if is_whole else ""
            return item | {"type": "function_call", "call_id": event.id, "name": event.name, "arguments": arguments}
        kind = (
            {"type": "message", "role": "assistant"}
            if isinstance(event, Text)
            else {"type": "reasoning", "summary": []}
        )
        return item | kind | {"content": [_part(event)] if is_whole else []}

    def _item_event(self, name: str, event: Event, /, **fields: Any) -> Json:
        if not isinstance(event, ToolCall):
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(name, item_id=self._item_id, output_index=len(self.blocks), **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}


def _part(event: Text | Reasoning) -> Json:
    if isinstance(event, Reasoning):
        return {"type": "reasoning_text", "text": event.text}
    return {"type": "output_text", "text": event.text, "annotations": [], "logprobs": []}
