"""vLLM's routes that change a running server: adapters, sleep and the prefix cache. All are off by default."""

import asyncio
import reprlib
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from meshserve.model.adapters.adapter import Adapter
from meshserve.serving.api.openai.errors import json_response
from meshserve.serving.api.service import Service
from meshserve.serving.frontend.engine_client import EngineClient
from meshserve.serving.frontend.inputs.adapters import read_adapter, require_fit
from meshserve.serving.protocol.errors import NotFound, RequestError, error_param

adapter_routes = APIRouter()
development_routes = APIRouter()
# Each stays in the front end's memory.
_MOST_ADAPTERS = 1024


class AdapterName(BaseModel):
    """The name by which requests choose an adapter, as their `model`."""

    lora_name: str = Field(min_length=1, max_length=256)


class AdapterSource(AdapterName):
    """A request to load an adapter from the server's disk or the hub."""

    lora_path: str = Field(min_length=1)
    load_inplace: bool = False


@adapter_routes.post("/v1/load_lora_adapter")
async def load_lora_adapter(body: AdapterSource, request: Request) -> Response:
    service: Service = request.app.state.service
    builder = service.ready().builder
    name = body.lora_name

    def require_room() -> None:
        if name in service.model_names or (name in service.adapters and not body.load_inplace):
            raise RequestError(f"the name {name!r} is taken; load_inplace replaces an adapter", "lora_name")
        if name not in service.adapters and len(service.adapters) >= _MOST_ADAPTERS:
            raise RequestError(f"there are {_MOST_ADAPTERS:,} adapters, which is the limit; unload one", "lora_name")

    def read() -> Adapter:
        with error_param("lora_path", prefix=False):
            try:
                adapter = read_adapter(name, body.lora_path, builder.config)
            except OSError as error:
                raise ValueError(f"adapter {name!r}: {error}") from None
            require_fit(name, adapter, builder.info)
        return adapter

    if not builder.config.enable_lora:
        raise RequestError("adapters need a server that was started with --enable-lora")
    require_room()
    adapter = await asyncio.to_thread(read)
    # Another load may have ended meanwhile.
    require_room()
    service.adapters[name] = adapter
    service.adapter_paths[name] = body.lora_path
    return PlainTextResponse(f"Success: LoRA adapter {name!a} added successfully.")


@adapter_routes.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(body: AdapterName, request: Request) -> Response:
    """Requests that are running keep it."""
    service: Service = request.app.state.service
    if not service.adapters.pop(body.lora_name, None):
        raise NotFound(f"there is no adapter {reprlib.repr(body.lora_name)}", "lora_name", "model_not_found")
    del service.adapter_paths[body.lora_name]
    return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!a} removed successfully.")


@development_routes.post("/sleep")
async def sleep(request: Request, level: int = 1, mode: Literal["abort"] = "abort") -> Response:
    await asyncio.to_thread(_client(request).sleep, level)
    return json_response({"status": "sleeping", "level": level})


@development_routes.post("/wake_up")
async def wake_up(request: Request) -> Response:
    await asyncio.to_thread(_client(request).wake_up)
    return json_response({"status": "awake"})


@development_routes.get("/is_sleeping")
async def is_sleeping(request: Request) -> Response:
    return json_response({"is_sleeping": _client(request).is_asleep})


@development_routes.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request) -> Response:
    await asyncio.to_thread(_client(request).reset_prefix_cache)
    return json_response({"success": True})


def _client(request: Request) -> EngineClient:
    return request.app.state.service.ready()
