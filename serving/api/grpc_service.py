"""meshserve.v1.GenerateService over the front end."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator, AsyncIterator

import grpc
from grpc.aio import ServicerContext

from meshserve.proto import generate_pb2 as pb
from meshserve.proto import generate_pb2_grpc
from meshserve.serving.api import wire
from meshserve.serving.frontend import Frontend
from meshserve.serving.messages import EngineError
from meshserve.serving.outputs.generation import Generation

_MAX_REQUEST_ID = 256


class GenerateService(generate_pb2_grpc.GenerateServiceServicer):
    def __init__(self, model: str) -> None:
        self._model = model
        # None until the engine is ready.
        self.frontend: Frontend | None = None
        self._live: set[Generation] = set()

    async def Generate(self, request: pb.GenerateRequest, context: ServicerContext) -> pb.GenerateResponse:
        (response,) = [response async for response in self._respond(request, context, streaming=False)]
        return response

    async def GenerateStream(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        async with contextlib.aclosing(self._respond(request, context, streaming=True)) as responses:
            async for response in responses:
                await context.write(response)

    async def Abort(self, request: pb.AbortRequest, context: ServicerContext) -> pb.AbortResponse:
        frontend = await self._ready(context)
        named = [generation for generation in self._live if generation.request_id == request.request_id]
        frontend.cancel(named)
        for generation in named:
            generation.abort()
        return pb.AbortResponse(found=bool(named))

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: ServicerContext) -> pb.ModelInfo:
        frontend = await self._ready(context)
        info, load = frontend.builder.info, frontend.load
        return pb.ModelInfo(
            model=self._model,
            max_model_len=info.max_model_len,
            vocab_size=info.vocab_size,
            eos_token_ids=sorted(frontend.builder.eos_token_ids),
            dtype=info.dtype,
            device_kind=info.device_kind,
            tensor_parallel_size=info.tensor_parallel_size,
            attention=info.attention,
            page_size=info.page_size,
            total_pages=info.num_pages,
            used_pages=load.pages_in_use,
            running_sequences=load.running,
            waiting_sequences=load.waiting,
        )

    async def _respond(
        self, request: pb.GenerateRequest, context: ServicerContext, *, streaming: bool
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        frontend = await self._ready(context)
        try:
            # A long prompt takes a while to tokenize, and other streams must not wait for it.
            generation = await asyncio.to_thread(_prepare, frontend, request)
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

        woken = asyncio.Event()
        generation.listen(lambda _: woken.set(), streaming=streaming)
        self._live.add(generation)
        try:
            frontend.start([generation])
            async for response in _responses(generation, woken):
                yield response
        except EngineError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        finally:
            # gRPC cancels this task when the client hangs up or the deadline passes.
            self._live.remove(generation)
            frontend.cancel([generation])

    async def _ready(self, context: ServicerContext) -> Frontend:
        if self.frontend is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the model is still loading")
        return self.frontend


def _prepare(frontend: Frontend, request: pb.GenerateRequest) -> Generation:
    given = [name for name in ("prompt", "prompt_token_ids", "messages") if getattr(request, name)]
    if not given:
        raise ValueError("the prompt is empty: set one of prompt, prompt_token_ids and messages")
    if len(given) > 1:
        raise ValueError(f"set only one of {' and '.join(given)}")
    if len(request.request_id) > _MAX_REQUEST_ID:
        raise ValueError(f"request_id is longer than {_MAX_REQUEST_ID} characters")
    builder = frontend.builder
    params = wire.params_from_wire(request.sampling, builder.model_defaults)
    if request.messages:
        prompt = builder.chat([{"role": message.role, "content": message.content} for message in request.messages])
    else:
        prompt = builder.prompt(request.prompt or {"prompt_token_ids": request.prompt_token_ids})
    return frontend.prepare(request.request_id or uuid.uuid4().hex, prompt, params)


async def _responses(generation: Generation, woken: asyncio.Event) -> AsyncIterator[pb.GenerateResponse]:
    usage, finished = pb.Usage(), False
    while not finished:
        await woken.wait()
        woken.clear()
        if result := generation.take():
            response, finished = wire.result_to_wire(result, generation.requests[0].params), result.finished
            if not usage.prompt_tokens:
                response.prompt_token_ids.extend(result.prompt_token_ids)
            usage.prompt_tokens, usage.cached_tokens = len(result.prompt_token_ids), result.num_cached_tokens
            usage.completion_tokens += sum(len(output.token_ids) for output in result.outputs)
            response.usage.CopyFrom(usage)
            yield response
