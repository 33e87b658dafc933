"""The routes under /v1/messages, and the reply as content blocks and as the events that build them."""

import hashlib
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response

from meshserve.serving.api.anthropic.request import CountTokensBody, MessagesBody, as_chat
from meshserve.serving.api.openai.blocks import BlocksHandler, count_tokens
from meshserve.serving.api.openai.bodies import ChatBody
from meshserve.serving.api.openai.errors import ANTHROPIC_PATH, ErrorResponse, json_response
from meshserve.serving.api.openai.handler import Json
from meshserve.serving.api.service import Service
from meshserve.serving.frontend.inputs.conversation import arguments_object
from meshserve.serving.protocol.events import Event, Reasoning, Text, ToolCall
from meshserve.serving.protocol.outputs import CompletionOutput

router = APIRouter(prefix=ANTHROPIC_PATH)


@router.post("")
async def create_message(body: MessagesBody, request: Request) -> Response:
    service = request.app.state.service
    return Messages(await _translate(body, service), service)


@router.post("/count_tokens")
async def count_message_tokens(body: CountTokensBody, request: Request) -> Response:
    service = request.app.state.service
    return json_response({"input_tokens": await count_tokens(await _translate(body, service), service, "messages")})


async def _translate(body: CountTokensBody, service: Service) -> ChatBody:
    return await service.in_a_thread(None, as_chat, body, service.config.default_chat_template_kwargs or {})


class Messages(BlocksHandler):
    """The handler of a request for the next message."""

    id_prefix = "msg_"

    def __init__(self, body: ChatBody, service: Service) -> None:
        super().__init__(body, service)
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    @property
    def reply(self) -> Json:
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return message | {"content": [*self.blocks], **self._stop, "usage": self._usage}

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.reply}

    def start_block(self, first: Event) -> Iterator[Json]:
        empty = ToolCall(0, first.id, first.name, "") if isinstance(first, ToolCall) else type(first)("")
        yield {"type": "content_block_start", "index": len(self.blocks), "content_block": _block(empty)}

    def extend_block(self, piece: Event) -> Json:
        match piece:
            case Text(text):
                return self._delta("text_delta", text=text)
            case Reasoning(text):
                return self._delta("thinking_delta", thinking=text)
        return self._delta("input_json_delta", partial_json=piece.arguments)

    def end_block(self, whole: Event, *, is_cut_off: bool) -> Iterator[Json]:
        block = _block(whole)
        if isinstance(whole, Reasoning):
            yield self._delta("signature_delta", signature=block["signature"])
        yield {"type": "content_block_stop", "index": len(self.blocks)}
        self.blocks.append(block)

    def end(self, output: CompletionOutput) -> Iterator[Json]:
        if output.finish_reason != "stop":
            self._stop["stop_reason"] = "max_tokens"
        elif isinstance(output.stop_reason, str):
            self._stop = {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        else:
            self._stop["stop_reason"] = "tool_use" if self.has_called else "end_turn"
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage}
        yield {"type": "message_stop"}

    def failure(self, error: ErrorResponse) -> Json:
        return error.anthropic_body

    @property
    def _usage(self) -> Json:
        cached = sum(self._cached_tokens.values())
        return {
            "input_tokens": self._prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._completion_tokens,
        }

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": len(self.blocks), "delta": {"type": kind, **fields}}


def _block(event: Event) -> Json:
    match event:
        case Text(text):
            return {"type": "text", "text": text}
        case Reasoning(text):
            # Nothing checks it, but clients drop a block that has none.
            signature = hashlib.sha256(text.encode()).hexdigest() if text else ""
            return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "tool_use", "id": event.id, "name": event.name, "input": arguments_object(event.arguments)}
