"""The routes of a pooling model: /v1/embeddings, /classify, /score and /rerank."""

import base64
import time
from collections.abc import Callable
from typing import Generic

import numpy as np
from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from meshserve.serving.api.context import current_request
from meshserve.serving.api.openai.bodies import ClassifyBody, EmbeddingBody, PoolingBody, RerankBody, ScoreBody
from meshserve.serving.api.openai.completions import listed_prompts
from meshserve.serving.api.openai.errors import ErrorResponse
from meshserve.serving.api.openai.handler import Json, until_disconnect
from meshserve.serving.api.openai.large_json import to_json
from meshserve.serving.api.openai.sampling import refuse_fields
from meshserve.serving.api.service import Service
from meshserve.serving.frontend.inputs.requests import RequestBuilder
from meshserve.serving.frontend.pooling import PoolingCall, PoolingRequest
from meshserve.serving.protocol.errors import error_param
from meshserve.serving.protocol.pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    Output,
    PoolingParams,
    ScoringOutput,
)

router = APIRouter()
_UNSUPPORTED = "chat_template", "instruction", "max_tokens_per_doc", "max_tokens_per_query", "messages"


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingBody, request: Request) -> Response:
    inputs = listed_prompts("input", body.input)

    def prepare(pooling: PoolingRequest) -> PoolingCall[EmbeddingOutput]:
        with error_param("input", prefix=False):
            return pooling.embed(inputs, add_special_tokens=body.add_special_tokens is not False)

    def entries(outputs: list[EmbeddingOutput]) -> list[Json]:
        encode = _base64 if body.encoding_format == "base64" else list
        return [
            {"index": index, "object": "embedding", "embedding": encode(output.embedding)}
            for index, output in enumerate(outputs)
        ]

    return _PoolingHandler("embd", body, request, len(inputs), prepare, entries)


@router.post("/classify")
async def classify(body: ClassifyBody, request: Request) -> Response:
    inputs = listed_prompts("input", body.input)
    config = request.app.state.service.ready().builder.pooling

    def prepare(pooling: PoolingRequest) -> PoolingCall[ClassificationOutput]:
        with error_param("input", prefix=False):
            return pooling.classify(inputs, add_special_tokens=body.add_special_tokens is not False)

    def entries(outputs: list[ClassificationOutput]) -> list[Json]:
        return [
            {"index": index, "label": config.label_of(each.probs), "probs": each.probs, "num_classes": each.num_classes}
            for index, each in enumerate(outputs)
        ]

    return _PoolingHandler("classify", body, request, len(inputs), prepare, entries)


@router.post("/score")
@router.post("/v1/score", include_in_schema=False)
async def score(body: ScoreBody, request: Request) -> Response:
    def entries(outputs: list[ScoringOutput]) -> list[Json]:
        return [{"index": index, "object": "score", "score": output.score} for index, output in enumerate(outputs)]

    inputs = max(len(each) if isinstance(each, list) else 1 for each in (body.queries, body.documents))
    return _PoolingHandler("score", body, request, inputs, lambda it: it.score(body.queries, body.documents), entries)


@router.post("/rerank")
@router.post("/v1/rerank", include_in_schema=False)
@router.post("/v2/rerank", include_in_schema=False)
async def rerank(body: RerankBody, request: Request) -> Response:
    def entry(index: int, output: ScoringOutput) -> Json:
        given = body.documents[index]
        document = {"document": {"text": given} if isinstance(given, str) else given}
        return {"index": index, "relevance_score": output.score} | ({} if body.return_documents is False else document)

    def entries(outputs: list[ScoringOutput]) -> list[Json]:
        ranked = sorted(enumerate(outputs), key=lambda numbered: -numbered[1].score)
        return [entry(*numbered) for numbered in ranked[: body.top_n or None]]

    inputs = len(body.documents)
    return _PoolingHandler("rerank", body, request, inputs, lambda it: it.score(body.query, body.documents), entries)


class _PoolingHandler(Response, Generic[Output]):
    """Runs one request and sends its response. It aborts the request if the client disconnects."""

    def __init__(
        self,
        id_prefix: str,
        body: PoolingBody,
        request: Request,
        inputs: int,
        prepare: Callable[[PoolingRequest], PoolingCall[Output]],
        entries: Callable[[list[Output]], list[Json]],
    ) -> None:
        super().__init__()
        self._service: Service = request.app.state.service
        self._service.adapter_for(body.model)
        refuse_fields(body, _UNSUPPORTED)
        self._cache_salt = body.cache_salt
        self._priority = body.priority or 0
        self._id = f"{id_prefix}-{body.request_id or current_request.get().request_id}"
        self._model = body.model or self._service.model_names[0]
        self._params = PoolingParams(
            dimensions=body.dimensions,
            use_activation=body.use_activation,
            truncate_prompt_tokens=body.truncate_prompt_tokens,
            prompt_name=body.prompt_name,
        )
        self._list_name = "results" if isinstance(body, RerankBody) else "data"
        self._inputs = inputs
        self._prepare: Callable[[PoolingRequest], PoolingCall[Output]] = prepare
        self._entries: Callable[[list[Output]], list[Json]] = entries

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_disconnect(self._respond(scope, receive, send), receive)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        def prepare(builder: RequestBuilder) -> PoolingCall[Output]:
            return self._prepare(
                PoolingRequest(builder, self._params, lambda: self._id, self._cache_salt, self._priority)
            )

        try:
            results, tokens = await self._service.pool(self._inputs, prepare)
            text = await self._service.in_a_thread(None, self._text, [result.outputs for result in results], tokens)
            response = Response(text, media_type="application/json")
        except Exception as error:
            response = ErrorResponse.of(error).response_to(scope)
        await response(scope, receive, send)

    def _text(self, outputs: list[Output], tokens: int) -> str:
        """The body. It is written an entry at a time, since one long call would hold the GIL against other requests."""
        usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        envelope = {"id": self._id, "object": "list", "created": int(time.time()), "model": self._model, "usage": usage}
        entries = ",".join(map(to_json, self._entries(outputs)))
        return f'{to_json(envelope)[:-1]},"{self._list_name}":[{entries}]}}'


def _base64(embedding: list[float]) -> str:
    return base64.b64encode(np.array(embedding, "<f4").tobytes()).decode()
