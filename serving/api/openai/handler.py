"""What completions and chat completions have in common: running a request, and sending its response."""

import asyncio
import contextlib
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Iterator
from typing import Any, ClassVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from meshserve.serving.api.openai.bodies import GenerationBody
from meshserve.serving.api.openai.errors import ErrorResponse, json_response
from meshserve.serving.api.openai.sampling import check_supported, sampling_fields, structured_outputs_of
from meshserve.serving.api.service import SCHEMAS, ResultStream, Service
from meshserve.serving.frontend.engine_client import EngineClient
from meshserve.serving.frontend.inputs.requests import Prompt
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.protocol.errors import CONTEXT_LENGTH_EXCEEDED, RequestError, error_param
from meshserve.serving.protocol.outputs import CompletionOutput, RequestOutput
from meshserve.serving.protocol.sampling_params import SamplingParams
from meshserve.serving.protocol.structured_outputs import StructuredOutputsParams

Json = dict[str, Any]

# The last two keep caches and nginx from holding the events back.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class RequestHandler(Response, ABC):
    """Runs one request, and sends its response in full or as server-sent events.

    A route returns it as its response, so that it can abort the request when the client disconnects.
    """

    id_prefix: ClassVar[str]
    # The `object` of a full response, and of a chunk.
    objects: ClassVar[tuple[str, str]]
    # The thread pool that prepares it, if it has images.
    _image_pool: str | None = None

    def __init__(self, body: GenerationBody, service: Service) -> None:
        super().__init__()
        self._adapter = service.adapter_for(body.model)
        service.ready().builder.require_generating()
        self.service = service
        self._request = body
        self.streaming = bool(body.stream)
        self.id = f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}"
        self.tokens_as_ids = bool(body.return_tokens_as_token_ids or service.config.return_tokens_as_token_ids)
        self._structured_outputs = structured_outputs_of(body)
        self._envelope = {
            "id": self.id,
            "object": self.objects[self.streaming],
            "created": int(time.time()),
            "model": body.model or service.model_names[0],
        }
        self._prompt_tokens = 0
        self._completion_tokens = 0
        self._cached_tokens: dict[int, int] = {}

    @abstractmethod
    def prepare(self, client: EngineClient) -> list[Generation]:
        """Checks the request, and makes a generation for each of its prompts. It runs off the event loop."""

    @abstractmethod
    def choices(self, number: int, result: RequestOutput, output: CompletionOutput) -> Iterator[Json]:
        """The entries of `choices` for new output of one sample of the prompt with this number."""

    def chunks(self, number: int, result: RequestOutput) -> Iterator[Json]:
        """A stream's chunks for a new result of the prompt with this number."""
        options = self._request.stream_options
        for choice in self._counted_choices(number, result):
            chunk = {**self._envelope, "choices": [choice]}
            if options and options.include_usage:
                chunk["usage"] = self._usage if options.continuous_usage_stats else None
            yield chunk

    def full_response(self, results: dict[int, RequestOutput]) -> Json:
        """The body of a response that is not streamed, from each prompt's result by its number."""
        choices = [choice for number in sorted(results) for choice in self._counted_choices(number, results[number])]
        return {**self._envelope, "choices": choices, "usage": self._usage}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_disconnect(self._respond(scope, receive, send), receive)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        pool = self._image_pool or (SCHEMAS if self._structured_outputs else None)
        try:
            async with self.service.generate(self.prepare, streaming=self.streaming, pool=pool) as stream:
                if self.streaming:
                    await self._send_events(stream, send)
                    return
                response = json_response(self.full_response({number: result async for number, result in stream}))
        except Exception as error:
            response = ErrorResponse.of(error).response
        await response(scope, receive, send)

    async def _send_events(self, stream: ResultStream, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        options = self._request.stream_options
        try:
            async for number, result in stream:
                if events := _events(self.chunks(number, result)):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            with_usage = options and options.include_usage
            last = [{**self._envelope, "choices": [], "usage": self._usage}] if with_usage else []
        except Exception as error:
            last = [ErrorResponse.of(error).body]
        await send({"type": "http.response.body", "body": _events(last) + b"data: [DONE]\n\n"})

    def _counted_choices(self, number: int, result: RequestOutput) -> Iterator[Json]:
        self._cached_tokens[number] = result.num_cached_tokens
        for output in result.outputs:
            self._completion_tokens += len(output.token_ids)
            yield from self.choices(number, result, output)

    @property
    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }

    def _params(
        self, client: EngineClient, field_names: dict[str, str], defaults: Json, **overrides: Any
    ) -> SamplingParams:
        """Reads and checks the sampling settings. `overrides` are those that this route takes from other fields.

        `field_names` maps an error's `param` to this request's name for it.
        """
        check_supported(self._request)
        if len(self._structured_outputs) > 1:
            names = list(self._structured_outputs)
            raise RequestError(f"set only one of {' and '.join(names)}", names[0])
        self._field_names = dict(field_names)
        for name, fields in self._structured_outputs.items():
            self._field_names["structured_outputs"] = name
            with error_param(name):
                overrides["structured_outputs"] = StructuredOutputsParams(**fields)
        given = sampling_fields(self._request, overrides)
        with self._renaming_params():
            params = SamplingParams(**(defaults | client.builder.model_defaults | given))
            self._settings = client.builder.settings(params)
        return params

    def _keep_last(self, client: EngineClient, params: SamplingParams) -> int | None:
        """How many of a prompt's last tokens `truncate_prompt_tokens` keeps."""
        if (count := self._request.truncate_prompt_tokens) == -1:
            return max(client.builder.info.max_model_len - (1 if params.max_tokens is None else params.max_tokens), 1)
        return count

    def _generation(self, client: EngineClient, prompt: Prompt, max_tokens: int | None) -> Generation:
        """Makes a prompt's generation. As with OpenAI, and unlike in `LLM`, the request's `max_tokens` must fit."""
        longest = client.builder.info.max_model_len
        length = len(prompt.token_ids)
        with self._renaming_params():
            if max_tokens and length < longest < length + max_tokens:
                raise RequestError(
                    f"max_tokens is {max_tokens:,} and the prompt has {length:,} tokens, but this model's "
                    f"maximum context length is {longest:,} tokens (max_model_len)",
                    "max_tokens",
                    CONTEXT_LENGTH_EXCEEDED,
                )
            self._prompt_tokens += length
            prompt = prompt._replace(cache_salt=self._request.cache_salt, adapter=self._adapter)
            return client.prepare(self.id, prompt, self._settings)

    @contextlib.contextmanager
    def _renaming_params(self) -> Iterator[None]:
        """Makes an error's `param` the field that this request sent, such as max_completion_tokens for max_tokens."""
        try:
            yield
        except RequestError as error:
            if not (name := self._field_names.get(error.param or "")):
                raise
            with error_param(name):
                raise


async def until_disconnect(respond: Awaitable[None], receive: Receive) -> None:
    """Runs `respond`, and cancels it if the client goes away."""
    # The body has been read, so the only message still to come is the disconnect.
    tasks = [asyncio.ensure_future(work) for work in (respond, receive())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()


def _events(chunks: Iterable[Any]) -> bytes:
    return "".join(f"data: {_to_json(chunk)}\n\n" for chunk in chunks).encode()
