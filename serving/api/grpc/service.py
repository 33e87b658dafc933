"""The server's side of meshserve.v1.GenerateService."""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from grpc.aio import ServicerContext

from meshserve.proto import generate_pb2 as pb
from meshserve.proto import generate_pb2_grpc
from meshserve.serving.api.context import MAX_REQUEST_ID, RequestContext
from meshserve.serving.api.grpc import wire
from meshserve.serving.api.keys import INVALID_KEY_MESSAGE
from meshserve.serving.api.service import IMAGES, SCHEMAS, URLS, QueueFull, Service
from meshserve.serving.frontend.engine_client import EngineClient
from meshserve.serving.frontend.inputs.chat import ChatOptions, template_variables
from meshserve.serving.frontend.inputs.image_urls import is_inline
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.frontend.pooling import PoolingCall, PoolingRequest
from meshserve.serving.protocol.engine_messages import EngineError
from meshserve.serving.protocol.errors import RequestError


class GenerateService(generate_pb2_grpc.GenerateServiceServicer):
    """The handlers of the calls in proto/generate.proto."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, context: ServicerContext) -> pb.GenerateResponse:
        responses = []

        async def keep(response: pb.GenerateResponse) -> None:
            responses.append(response)

        await self._respond(request, context, keep, streaming=False)
        return responses[0]

    async def GenerateStream(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        await self._respond(request, context, context.write, streaming=True)

    async def Embed(self, request: pb.PoolingRequest, context: ServicerContext) -> pb.PoolingResponse:
        inputs = wire.pooling_inputs_from_wire
        return await self._pool("Embed", request, context, len(request.inputs), lambda it: it.embed(inputs(request)))

    async def Classify(self, request: pb.PoolingRequest, context: ServicerContext) -> pb.PoolingResponse:
        inputs = wire.pooling_inputs_from_wire
        return await self._pool(
            "Classify", request, context, len(request.inputs), lambda it: it.classify(inputs(request))
        )

    async def Score(self, request: pb.ScoreRequest, context: ServicerContext) -> pb.PoolingResponse:
        documents = request.documents
        return await self._pool(
            "Score", request, context, len(documents), lambda it: it.score(request.queries, documents)
        )

    async def Abort(self, request: pb.AbortRequest, context: ServicerContext) -> pb.AbortResponse:
        async with _errors_as_statuses(context):
            self._service.ready()
        return pb.AbortResponse(found=self._service.abort(request.request_id))

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: ServicerContext) -> pb.ModelInfo:
        async with _errors_as_statuses(context):
            client = self._service.ready()
        info = client.builder.info
        load = client.load
        return pb.ModelInfo(
            model=self._service.model_names[0],
            max_model_len=info.max_model_len,
            vocab_size=info.vocab_size,
            eos_token_ids=sorted(client.builder.eos_token_ids),
            dtype=info.dtype,
            device_kind=info.device_kind,
            tensor_parallel_size=info.tensor_parallel_size,
            attention=info.attention,
            page_size=info.page_size,
            total_pages=info.num_pages,
            used_pages=load.pages_in_use,
            running_sequences=load.running,
            waiting_sequences=load.waiting,
            adapters=self._service.adapters,
        )

    async def _pool(
        self,
        method: str,
        request: pb.PoolingRequest | pb.ScoreRequest,
        context: ServicerContext,
        inputs: int,
        prepare: Callable[[PoolingRequest], PoolingCall[Any]],
    ) -> pb.PoolingResponse:
        async with self._observed(method, request, context) as own:
            request_id = _request_id(request.request_id, own.request_id)
            params = wire.pooling_params_from_wire(request.pooling)
            results, _ = await self._service.pool(
                inputs, lambda builder: prepare(PoolingRequest(builder, params, lambda: request_id))
            )
        outputs = await self._service.in_a_thread(None, list, map(wire.pooled_to_wire, results))
        return pb.PoolingResponse(request_id=request_id, outputs=outputs)

    async def _respond(
        self,
        request: pb.GenerateRequest,
        context: ServicerContext,
        write: Callable[[pb.GenerateResponse], Awaitable[None]],
        *,
        streaming: bool,
    ) -> None:
        """Runs a request and writes its responses. gRPC cancels this on a disconnect, or when the deadline passes."""
        usage = pb.Usage()

        def prepare(client: EngineClient) -> list[Generation]:
            return _prepare(client, request, self._service, own.request_id)

        started = self._service.generate(prepare, streaming=streaming, pool=_pool_for(request))
        async with (
            self._observed("GenerateStream" if streaming else "Generate", request, context) as own,
            started as stream,
        ):
            async for _, result in stream:
                response = await stream.run(wire.result_to_wire, result, stream.generations[0].params)
                if not usage.prompt_tokens:
                    response.prompt_token_ids.extend(result.prompt_token_ids)
                usage.prompt_tokens = len(result.prompt_token_ids)
                usage.cached_tokens = result.num_cached_tokens * self._service.config.enable_prompt_tokens_details
                usage.completion_tokens += sum(len(output.token_ids) for output in result.outputs)
                response.usage.CopyFrom(usage)
                await write(response)

    @contextlib.asynccontextmanager
    async def _observed(self, method: str, request: Any, context: ServicerContext) -> AsyncIterator[RequestContext]:
        """Gives a call its `RequestContext`, its errors their statuses, and the access log its line."""
        metadata = {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}
        own = RequestContext.begin(metadata, request.ByteSize())
        started = time.monotonic()
        status = grpc.StatusCode.CANCELLED
        try:
            async with _errors_as_statuses(context):
                yield own
            status = grpc.StatusCode.OK
        except grpc.aio.AbortError:
            status = context.code()
            raise
        finally:
            self._service.log.access(
                context.peer(), "gRPC", method, status.name, time.monotonic() - started, own.request_id
            )


class RequireKey(grpc.aio.ServerInterceptor):
    """Rejects any call but a health check that does not bring an API key."""

    def __init__(self, service: Service) -> None:
        self._keys = service.keys
        self._log = service.log

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        authorization = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        if handler_call_details.method.startswith("/grpc.health.") or self._keys.accepts(authorization.encode()):
            return await continuation(handler_call_details)

        async def reject(requests: Any, context: ServicerContext) -> None:
            self._log.access(context.peer(), "gRPC", handler_call_details.method, "UNAUTHENTICATED", 0, "-")
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, INVALID_KEY_MESSAGE)

        return grpc.stream_stream_rpc_method_handler(reject)


@contextlib.asynccontextmanager
async def _errors_as_statuses(context: ServicerContext) -> AsyncIterator[None]:
    try:
        yield
    except ValueError as error:
        # A client refuses a status of more than a few kilobytes.
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000])
    except QueueFull as error:
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
    except EngineError as error:
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))


def _pool_for(request: pb.GenerateRequest) -> str | None:
    parts = [part for message in request.messages for part in message.parts]
    if any(part.HasField("image_url") and not is_inline(part.image_url) for part in parts):
        return URLS
    if parts or request.images:
        return IMAGES
    return SCHEMAS if request.sampling.HasField("structured_outputs") or request.tools else None


def _request_id(given: str, default: str) -> str:
    if len(given) > MAX_REQUEST_ID:
        raise RequestError(f"request_id is longer than {MAX_REQUEST_ID} characters", "request_id")
    return given or default


def _prepare(client: EngineClient, request: pb.GenerateRequest, service: Service, default_id: str) -> list[Generation]:
    adapter = service.adapter_for(request.model)
    given = [name for name in ("prompt", "prompt_token_ids", "messages") if getattr(request, name)]
    if not given:
        raise RequestError("the prompt is empty: set one of prompt, prompt_token_ids and messages", "prompt")
    if len(given) > 1:
        raise RequestError(f"set only one of {' and '.join(given)}", given[0])
    request_id = _request_id(request.request_id, default_id)
    builder = client.builder
    params = wire.params_from_wire(request.sampling, builder.model_defaults)
    keep_last = builder.keep_last(params.truncate_prompt_tokens, params.max_tokens)
    if request.messages:
        if request.images:
            raise RequestError("a conversation's images go in its messages' parts, not in images", "images")
        own = wire.json_object("chat_template_kwargs", request.chat_template_kwargs)
        options = ChatOptions(
            tools=list(map(wire.tool_from_wire, request.tools)),
            tool_choice=request.tool_choice or "auto",
            parallel_tool_calls=request.parallel_tool_calls or not request.HasField("parallel_tool_calls"),
            template_options=template_variables(
                service.config.default_chat_template_kwargs, request.reasoning_effort, own
            ),
            # Otherwise `text` would be more than the structure that was asked for.
            reasons_before_grammar=bool(request.tools or builder.config.reasoning_parser),
        )
        prompt = builder.chat(list(map(wire.message_from_wire, request.messages)), options, keep_last)
    elif request.tools or request.tool_choice or request.reasoning_effort or request.chat_template_kwargs:
        raise RequestError("tools and the chat template's settings need messages", "messages")
    else:
        fields = {given[0]: getattr(request, given[0]), "multi_modal_data": {"image": [*request.images]}}
        prompt = builder.prompt(fields, keep_last=keep_last)
    prompt = prompt._replace(cache_salt=request.cache_salt, adapter=adapter, priority=request.priority)
    return [client.prepare(request_id, prompt, params)]
