"""The route /v1/chat/completions."""

from collections.abc import Iterator

from fastapi import Request, Response

from meshserve.serving.api.openai.bodies import ChatBody
from meshserve.serving.api.openai.choices import ChoicesHandler
from meshserve.serving.api.openai.conversation import ConversationHandler
from meshserve.serving.api.openai.handler import Json
from meshserve.serving.api.openai.logprobs import LogprobWriter, as_prompt_logprobs
from meshserve.serving.api.service import Service
from meshserve.serving.frontend.engine_client import EngineClient
from meshserve.serving.frontend.inputs.conversation import read_conversation, text_of
from meshserve.serving.frontend.inputs.requests import RequestBuilder
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.protocol.events import ToolCall
from meshserve.serving.protocol.outputs import CompletionOutput, RequestOutput


async def chat_completions(body: ChatBody, request: Request) -> Response:
    return Chat(body, request.app.state.service)


class Chat(ConversationHandler, ChoicesHandler):
    """The handler of a chat completion."""

    id_prefix = "chatcmpl-"
    objects = ("chat.completion", "chat.completion.chunk")
    _request: ChatBody

    def __init__(self, body: ChatBody, service: Service) -> None:
        super().__init__(body, service)
        # For each sample that has started, whether it has made a call.
        self._has_called: dict[int, bool] = {}
        tokenizer = service.ready().builder.tokenizer
        self._logprobs = LogprobWriter(tokenizer, body.top_logprobs or 0, tokens_as_ids=self.tokens_as_ids)

    def splits_reasoning(self, builder: RequestBuilder) -> bool:
        return not builder.chats.thinks_in_content

    def prepare(self, client: EngineClient) -> list[Generation]:
        (generation,) = super().prepare(client)
        body = self._request
        (last,) = read_conversation(body.messages[-1:])
        self._role = last["role"] if body.continue_final_message else self.service.config.response_role
        self._echo = text_of(last) if body.echo and last["role"] == self._role else ""
        # As with OpenAI, a call that the request named is an ordinary stop.
        self._after_calls = (
            "stop" if generation.prompt.reply and generation.prompt.reply.names_function else "tool_calls"
        )
        return [generation]

    def full_response(self, results: dict[int, RequestOutput]) -> Json:
        return super().full_response(results) | self._prompt_fields(results[0])

    def chunks(self, number: int, result: RequestOutput) -> Iterator[Json]:
        fields = {} if self._has_called else self._prompt_fields(result)
        for chunk in super().chunks(number, result):
            yield chunk | fields if fields else chunk
            fields = {}

    def choices(self, number: int, result: RequestOutput, output: CompletionOutput) -> Iterator[Json]:
        if self.streaming and output.index not in self._has_called:
            delta = {"role": self._role, "content": self._echo}
            yield {"index": output.index, "delta": delta, "logprobs": None, "finish_reason": None}

        message = self._message(output)
        self._has_called[output.index] = has_called = self._has_called.get(output.index) or "tool_calls" in message
        finish_reason = self._after_calls if has_called and output.finish_reason == "stop" else output.finish_reason
        logprobs = None if output.logprobs is None else self._logprobs.for_chat(output.token_ids, output.logprobs)
        choice: Json = {"index": output.index, "delta" if self.streaming else "message": message, "logprobs": logprobs}
        choice |= {"finish_reason": finish_reason, "stop_reason": output.stop_reason}
        if self._request.return_token_ids:
            choice["token_ids"] = output.token_ids
        if message or finish_reason or logprobs or self._request.return_token_ids:
            yield choice

    def _message(self, output: CompletionOutput) -> Json:
        """The whole message, or in a stream what is new of it."""
        message: Json = {}
        if (reasoning := output.reasoning) and self._request.include_reasoning is not False:
            # Clients read one name or the other.
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := output.tool_calls:
            message["tool_calls"] = list(map(self._tool_call, calls))
        text = output.content
        if not self.streaming:
            message |= {"role": self._role, "content": self._echo + text or (None if calls else ""), "refusal": None}
        elif text:
            message["content"] = text
        return message

    def _tool_call(self, call: ToolCall) -> Json:
        fields: Json = {"function": {"arguments": call.arguments}}
        if call.name is not None:
            fields = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        return fields | {"index": call.index} if self.streaming else fields

    def _prompt_fields(self, result: RequestOutput) -> Json:
        fields: Json = {"prompt_token_ids": result.prompt_token_ids} if self._request.return_token_ids else {}
        return fields | (
            {"prompt_logprobs": as_prompt_logprobs(result.prompt_logprobs)} if result.prompt_logprobs else {}
        )
