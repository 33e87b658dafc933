"""A client for the gRPC service, with the same types as `LLM`. It imports no JAX."""

import contextlib
import json
import os
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from meshserve.model.checkpoints.text_files import read_text
from meshserve.proto import generate_pb2 as pb
from meshserve.proto.generate_pb2_grpc import GenerateServiceStub
from meshserve.serving.api.grpc import wire
from meshserve.serving.frontend.inputs.conversation import read_conversation
from meshserve.serving.frontend.inputs.images import listed_images
from meshserve.serving.protocol.errors import RequestError
from meshserve.serving.protocol.outputs import RequestOutput
from meshserve.serving.protocol.pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
    listed_texts,
)
from meshserve.serving.protocol.sampling_params import SamplingParams

# Text, what `LLM.generate` takes as one prompt, or a conversation.
Input = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]
# What `LLM.embed` takes.
Inputs = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]


class ChatFields(TypedDict, total=False):
    """What a conversation may come with. They are as in OpenAI's API, but `tool_choice` can name no function."""

    tools: Sequence[Mapping[str, Any]]
    tool_choice: str
    parallel_tool_calls: bool
    reasoning_effort: str
    chat_template_kwargs: Mapping[str, Any]


class Client:
    """A connection to `meshserve serve` over gRPC. Threads may share one.

    A bad request raises ValueError and a passed `timeout` TimeoutError; other failures are `grpc.RpcError`s.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
    ) -> None:
        """`tls` is True to trust the usual authorities, or the path of the certificates to trust."""
        self._address = address
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        options = [("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 2000)]
        if tls:
            trusted = grpc.ssl_channel_credentials(None if tls is True else read_text(Path(tls)).encode())
            self._channel = grpc.secure_channel(address, trusted, options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        self._stub = GenerateServiceStub(self._channel)

    def generate(
        self,
        prompt: Input,
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        priority: int = 0,
        **chat: Unpack[ChatFields],
    ) -> RequestOutput:
        """Completes one prompt or answers one conversation. `model` names one of the server's adapters."""
        request = _request(prompt, sampling_params, request_id, model, chat)
        request.priority = priority
        response = self._call(self._stub.Generate, request, timeout)
        return wire.result_from_wire(response, request.prompt or None, list(response.prompt_token_ids))

    def stream(
        self,
        prompt: Input,
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        priority: int = 0,
        **chat: Unpack[ChatFields],
    ) -> Generator[RequestOutput, None, None]:
        """Like `generate`, with each result holding only what is new. Closing the stream cancels the request."""
        request = _request(prompt, sampling_params, request_id, model, chat)
        request.priority = priority
        call = self._stub.GenerateStream(request, timeout=timeout, metadata=self._metadata)
        prompt_token_ids: list[int] = []
        try:
            with _python_errors():
                for response in call:
                    prompt_token_ids += response.prompt_token_ids
                    yield wire.result_from_wire(response, request.prompt or None, prompt_token_ids)
        finally:
            call.cancel()

    def embed(
        self, prompts: Inputs, pooling_params: PoolingParams | None = None, *, timeout: float | None = None
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Embeds one input or several."""
        response = self._call(self._stub.Embed, _pooling_request(prompts, pooling_params), timeout)
        return wire.pooled_from_wire(response, EmbeddingOutput)

    def classify(
        self, prompts: Inputs, pooling_params: PoolingParams | None = None, *, timeout: float | None = None
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Classifies one input or several."""
        response = self._call(self._stub.Classify, _pooling_request(prompts, pooling_params), timeout)
        return wire.pooled_from_wire(response, ClassificationOutput)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        pooling_params: PoolingParams | None = None,
        *,
        timeout: float | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Scores one query against each document, or each query against its own."""
        request = pb.ScoreRequest(
            queries=listed_texts("queries", queries),
            documents=listed_texts("documents", documents),
            pooling=wire.pooling_params_to_wire(pooling_params),
        )
        return wire.pooled_from_wire(self._call(self._stub.Score, request, timeout), lambda it: ScoringOutput(it[0]))

    def abort(self, request_id: str) -> bool:
        """Ends the requests with this id, and returns whether any was running."""
        return self._stub.Abort(pb.AbortRequest(request_id=request_id), metadata=self._metadata).found

    def model_info(self) -> pb.ModelInfo:
        """The model's limits and adapters, and the pages and sequences in use."""
        return self._stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=self._metadata)

    def wait_until_ready(self, timeout: float = 600) -> None:
        """Waits for the server to start and load its model."""
        checker = health_pb2_grpc.HealthStub(self._channel)
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(grpc.RpcError):
                if (
                    checker.Check(health_pb2.HealthCheckRequest(), timeout=1).status
                    == health_pb2.HealthCheckResponse.SERVING
                ):
                    return
            time.sleep(0.1)
        raise TimeoutError(f"no server was ready at {self._address} within {timeout} s")

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: Any, request: Any, timeout: float | None) -> Any:
        with _python_errors():
            return method(request, timeout=timeout, metadata=self._metadata)


def _request(
    prompt: Input, params: SamplingParams | None, request_id: str | None, model: str | None, chat: ChatFields
) -> pb.GenerateRequest:
    sampling = None if params is None else wire.params_to_wire(params)
    fields: dict[str, Any] = {**chat, "tools": wire.tools_to_wire(chat.get("tools"))}
    if variables := chat.get("chat_template_kwargs"):
        fields["chat_template_kwargs"] = json.dumps(variables)
    try:
        return pb.GenerateRequest(
            request_id=request_id, model=model, sampling=sampling, **fields, **_prompt_fields(prompt)
        )
    except TypeError as error:
        raise RequestError(
            f'a prompt must be a string, {{"prompt_token_ids": [...]}} or a conversation: {error}', "prompt"
        ) from None


def _pooling_request(prompts: Inputs, params: PoolingParams | None) -> pb.PoolingRequest:
    try:
        listed = [prompts] if isinstance(prompts, str | Mapping) else prompts
        inputs = [pb.PoolingInput(**({"prompt": each} if isinstance(each, str) else each)) for each in listed]
    except TypeError:
        raise RequestError('an input must be a string or {"prompt_token_ids": [...]}', "prompts") from None
    return pb.PoolingRequest(inputs=inputs, pooling=wire.pooling_params_to_wire(params))


def _prompt_fields(prompt: Input) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        return {"messages": list(map(wire.message_to_wire, read_conversation(prompt)))}
    fields = dict(prompt)
    images = listed_images(fields.pop("multi_modal_data", None))
    return {"images": list(map(wire.image_to_wire, images))} | fields


@contextlib.contextmanager
def _python_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            raise RequestError(str(error.details())) from None
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise TimeoutError("the request did not finish within its timeout") from None
        raise
