"""What all the routes that generate have in common: running a request, and sending its response."""

import asyncio
import contextlib
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Iterator
from typing import Any, ClassVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from meshserve.serving.api.context import current_request
from meshserve.serving.api.openai.bodies import GenerationBody
from meshserve.serving.api.openai.errors import ErrorResponse
from meshserve.serving.api.openai.large_json import json_pieces, to_json
from meshserve.serving.api.openai.sampling import check_supported, sampling_fields, structured_outputs_of
from meshserve.serving.api.result_stream import ResultStream
from meshserve.serving.api.service import SCHEMAS, Service
from meshserve.serving.frontend.engine_client import EngineClient
from meshserve.serving.frontend.inputs.requests import Prompt
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.frontend.parsers.reply_format import ReplyFormat
from meshserve.serving.protocol.errors import RequestError, context_overflow, error_param
from meshserve.serving.protocol.outputs import RequestOutput
from meshserve.serving.protocol.sampling_params import SamplingParams
from meshserve.serving.protocol.structured_outputs import StructuredOutputsParams

Json = dict[str, Any]

# The last two keep caches and nginx from holding the events back.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_SEND_BYTES = 1 << 18


class RequestHandler(Response, ABC):
    """Runs one request, and sends its response in full or as server-sent events.

    A route returns it as its response, so that it can abort the request when the client disconnects.
    """

    id_prefix: ClassVar[str]
    # Whether a `max_tokens` that the context has no room for is an error. Otherwise it is lowered.
    max_tokens_must_fit: ClassVar[bool] = True
    # Whether a response's id is made from X-Request-Id. One that is the key to a stored response must not be.
    takes_request_id: ClassVar[bool] = False

    def __init__(self, body: GenerationBody, service: Service) -> None:
        super().__init__()
        self._adapter = service.adapter_for(body.model)
        service.ready().builder.require_generating()
        self.service = service
        self._request = body
        self.streaming = bool(body.stream)
        own_id = current_request.get().request_id if self.takes_request_id else uuid.uuid4().hex
        self.id = self.id_prefix + (body.request_id or own_id)
        self._is_heavy = False
        self.model = body.model or service.model_names[0]
        self._structured_outputs = structured_outputs_of(body)
        # The thread pool that prepares it.
        self._pool = SCHEMAS if self._structured_outputs else None
        self._prompt_tokens = 0
        self._completion_tokens = 0
        self._cached_tokens: dict[int, int] = {}

    @abstractmethod
    def prepare(self, client: EngineClient) -> list[Generation]:
        """Checks the request, and makes a generation for each of its prompts. It runs off the event loop."""

    @abstractmethod
    def chunks(self, number: int, result: RequestOutput) -> Iterator[Json]:
        """A stream's chunks for a new result of the prompt with this number."""

    @abstractmethod
    def full_response(self, results: dict[int, RequestOutput]) -> Json:
        """The body of a response that is not streamed, from each prompt's result by its number."""

    @abstractmethod
    def end_of_stream(self, error: ErrorResponse | None) -> bytes:
        """The last events."""

    def events(self, chunks: Iterable[Json]) -> bytes:
        texts = ("".join(json_pieces(chunk)) for chunk in chunks) if self._is_heavy else map(to_json, chunks)
        return "".join(f"data: {text}\n\n" for text in texts).encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_disconnect(self._respond(scope, receive, send), receive)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self.service.generate(self.prepare, streaming=self.streaming, pool=self._pool) as stream:
                if self.streaming:
                    await self._send_events(stream, send)
                    return
                results = {number: result async for number, result in stream}
                write = json_pieces if stream.is_heavy else lambda body: [to_json(body)]
                pieces = await stream.run(lambda: write(self.full_response(results)))
        except Exception as error:
            await ErrorResponse.of(error).response_to(scope)(scope, receive, send)
        else:
            await _send_json(pieces, send)

    async def _send_events(self, stream: ResultStream, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for number, result in stream:
                self._is_heavy = stream.is_heavy
                if events := await stream.run(self.events, self.chunks(number, result)):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            last = self.end_of_stream(None)
        except Exception as error:
            last = self.end_of_stream(ErrorResponse.of(error))
        await send({"type": "http.response.body", "body": last})

    def _count_cached(self, number: int, result: RequestOutput) -> None:
        if self.service.config.enable_prompt_tokens_details:
            self._cached_tokens[number] = result.num_cached_tokens

    def _params(
        self,
        client: EngineClient,
        field_names: dict[str, str],
        defaults: Json,
        reply: ReplyFormat | None,
        **overrides: Any,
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
            self._settings = client.builder.settings(params, reply)
        return params

    def _generation(self, client: EngineClient, prompt: Prompt, max_tokens: int | None) -> Generation:
        """Makes a prompt's generation. As with OpenAI, and unlike in `LLM`, the request's `max_tokens` must fit."""
        longest = client.builder.info.max_model_len
        length = len(prompt.token_ids)
        with self._renaming_params():
            if self.max_tokens_must_fit and max_tokens and length < longest < length + max_tokens:
                problem = (
                    f"max_tokens is {max_tokens:,} and the prompt has {length:,} tokens, but this model's "
                    f"maximum context length is {longest:,} tokens (max_model_len)"
                )
                raise context_overflow(problem, longest, "max_tokens")
            self._prompt_tokens += length
            prompt = prompt._replace(
                cache_salt=self._request.cache_salt, adapter=self._adapter, priority=self._request.priority or 0
            )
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


async def _send_json(pieces: list[str], send: Send) -> None:
    """Sends ASCII text a part at a time, as the client reads it."""
    headers = [(b"content-length", b"%d" % sum(map(len, pieces))), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    body = bytearray()
    for piece in pieces:
        if len(body) > _SEND_BYTES:
            await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
            body.clear()
            await asyncio.sleep(0)
        body += piece.encode()
    await send({"type": "http.response.body", "body": bytes(body)})


async def until_disconnect(respond: Awaitable[None], receive: Receive) -> None:
    """Runs `respond`, and cancels it if the client goes away."""
    # The body has been read, so the only message still to come is the disconnect.
    tasks = [asyncio.ensure_future(work) for work in (respond, receive())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
