"""The FastAPI application: its middleware, its error handlers and its routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

import meshserve
from meshserve.serving.api.anthropic import routes as anthropic
from meshserve.serving.api.openai import admin, pooling
from meshserve.serving.api.openai.bodies import Body, DetokenizeBody, TokenizeBody
from meshserve.serving.api.openai.chat import chat_completions
from meshserve.serving.api.openai.completions import completions
from meshserve.serving.api.openai.conversation import render
from meshserve.serving.api.openai.errors import ErrorResponse, json_response
from meshserve.serving.api.openai.guard import Guard
from meshserve.serving.api.openai.responses import routes as responses
from meshserve.serving.api.openai.responses.store import ResponseStore
from meshserve.serving.api.service import READY, Service, pool_for_messages
from meshserve.serving.config import environment
from meshserve.serving.frontend.inputs.requests import RawPrompt, RequestBuilder
from meshserve.serving.protocol.engine_messages import EngineError
from meshserve.serving.protocol.errors import RequestError, error_param


def make_app(service: Service) -> FastAPI:
    config = service.config
    created = int(time.time())
    app = FastAPI(
        title="meshserve",
        version=meshserve.__version__,
        root_path=config.root_path.rstrip("/"),
        redoc_url=None,
        openapi_url=None if config.disable_fastapi_docs else "/openapi.json",
        # That page has the browser load its scripts from another site.
        docs_url=None if config.enable_offline_docs else "/docs",
    )
    app.state.service = service
    app.state.responses = ResponseStore(config.max_stored_response_bytes)
    app.add_middleware(Guard, service=service)
    if config.allowed_origins:
        # Added last, so that it is outermost: a browser's preflight has no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=config.allowed_methods or ["*"],
            allow_headers=config.allowed_headers or ["*"],
            allow_credentials=config.allow_credentials,
        )

    async def on_error(request: Request, error: Exception) -> Response:
        return ErrorResponse.of(error).response_to(request.scope)

    for kind in (EngineError, HTTPException, RequestValidationError, ValueError, Exception):
        app.add_exception_handler(kind, on_error)

    def builder_for(body: Body) -> RequestBuilder:
        service.adapter_for(body.model)
        return service.ready().builder

    def model_card(name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": created, "owned_by": "meshserve", "root": service.model}
        if name in service.adapters:
            card |= {"root": service.adapter_paths[name], "parent": service.model_names[0]}
        return {"parent": None} | card | {"max_model_len": builder_for(Body(model=name)).info.max_model_len}

    app.post("/v1/completions")(completions)
    app.post("/v1/chat/completions")(chat_completions)
    for module in (responses, anthropic, pooling):
        app.include_router(module.router)
    if config.enable_runtime_lora_updating:
        app.include_router(admin.adapter_routes)
    if environment.is_on("VLLM_SERVER_DEV_MODE"):
        app.include_router(admin.development_routes)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response(
            {"object": "list", "data": list(map(model_card, [*service.model_names, *service.adapters]))}
        )

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(model_card(name))

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        pool = pool_for_messages(body.messages or [])
        return json_response(await service.in_a_thread(pool, _tokenize, body, builder_for(body), service))

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Response:
        builder = builder_for(body)
        with error_param("tokens"):
            builder.check_in_vocabulary("tokens", body.tokens)
            service.checked_token_count(len(body.tokens))
            decode = builder.require_tokenizer().backend.decode_batch
            (text,) = await service.in_a_thread(None, lambda: decode([body.tokens], skip_special_tokens=False))
        return json_response({"prompt": text})

    @app.get("/health")
    @app.get("/ping", include_in_schema=False)
    async def health() -> Response:
        is_asleep = service.phase == READY and service.ready().is_asleep
        phase = "asleep" if is_asleep else service.phase
        return json_response({"phase": phase}, 200 if phase == READY else 503)

    @app.get("/live")
    async def live() -> Response:
        """Also 200 while the model loads and while the server drains, when /health is not."""
        return json_response({"phase": service.phase})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.exporter.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": meshserve.__version__})

    return app


def _tokenize(body: TokenizeBody, builder: RequestBuilder, service: Service) -> dict[str, Any]:
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("set exactly one of prompt and messages", "prompt")
    raw = (
        RawPrompt(body.prompt, None, [])
        if body.messages is None
        else render(body, body.messages, builder, service.config)
    )
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    with error_param("prompt" if body.messages is None else "messages"):
        tokenizer = builder.require_tokenizer()
        token_ids = builder.tokenized(raw, None, add_special_tokens=special).token_ids
    token_strs = list(map(tokenizer.backend.id_to_token, token_ids)) if body.return_token_strs else None
    return {
        "count": service.checked_token_count(len(token_ids)),
        "max_model_len": builder.info.max_model_len,
        "tokens": token_ids,
        "token_strs": token_strs,
    }
