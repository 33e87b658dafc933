"""A server's life: bind, start the engine, serve, and stop when told to or when the engine does."""

import asyncio
import contextlib
import logging
import signal

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.proto import generate_pb2, generate_pb2_grpc
from meshserve.serving.api.engine_process import EngineProcess, Message
from meshserve.serving.api.grpc_service import GenerateService
from meshserve.serving.config import EngineConfig
from meshserve.serving.frontend import Frontend
from meshserve.serving.inputs.requests import RequestBuilder
from meshserve.serving.inputs.tokenizer import Tokenizer
from meshserve.serving.messages import EngineError, EngineInfo

logger = logging.getLogger(__name__)

_SERVICE_NAME = generate_pb2.DESCRIPTOR.services_by_name["GenerateService"].full_name
_MAX_REQUEST_BYTES = 32 << 20
_DRAIN_SECONDS = 30


def serve(config: EngineConfig, host: str, port: int) -> None:
    """Returns after SIGINT or SIGTERM. Raises EngineError if the engine fails."""
    folder = config.open_folder()
    asyncio.run(_serve(config, folder, f"[{host}]" if ":" in host and not host.startswith("[") else host, port))


async def _serve(config: EngineConfig, folder: ModelFolder, host: str, port: int) -> None:
    # By default gRPC lets a second server share the port, and splits the calls between them.
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", _MAX_REQUEST_BYTES)]
    server = grpc.aio.server(options=options)
    service, checker = GenerateService(config.model), health.aio.HealthServicer()
    generate_pb2_grpc.add_GenerateServiceServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    reflection.enable_server_reflection([_SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise ValueError(f"cannot listen on {host}:{port}: the port is in use, or the host is not this one") from None

    loop, messages = asyncio.get_running_loop(), asyncio.Queue[Message]()
    engine = EngineProcess(config, folder, lambda message: loop.call_soon_threadsafe(messages.put_nowait, message))

    async def set_health(status: health_pb2.HealthCheckResponse.ServingStatus) -> None:
        for name in ("", _SERVICE_NAME):
            await checker.set(name, status)

    async def relay() -> None:
        tokenizer = await asyncio.to_thread(Tokenizer.open, config, folder)
        while True:
            message = await messages.get()
            if isinstance(message, EngineInfo):
                service.frontend = Frontend(RequestBuilder(config, folder, tokenizer, message), engine.send)
                await set_health(health_pb2.HealthCheckResponse.SERVING)
                logger.info("Ready: gRPC on %s:%d.", host, port)
            elif service.frontend:
                service.frontend.receive(message)
            if isinstance(message, EngineError):
                raise message

    stops = asyncio.Queue[object]()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(stop_signal, stops.put_nowait, stop_signal)
    with contextlib.closing(engine):
        await set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
        await server.start()
        logger.info("Listening on %s:%d. Loading the model in engine process %s.", host, port, engine.pid)
        relaying = asyncio.create_task(relay())
        relaying.add_done_callback(stops.put_nowait)
        await stops.get()

        await checker.enter_graceful_shutdown()
        if not relaying.done():
            logger.info("Stopping. Open requests have %d s to finish, or until the next signal.", _DRAIN_SECONDS)
            await _drain(server, service, stops)
        # Long enough for the last replies to be sent.
        await server.stop(1)
        if not relaying.cancel():
            relaying.result()


async def _drain(server: grpc.aio.Server, service: GenerateService, stops: asyncio.Queue[object]) -> None:
    """Takes no new calls, and fails those that outlast the time allowed or the operator's patience."""
    waits = [asyncio.ensure_future(waiting) for waiting in (server.stop(_DRAIN_SECONDS + 1), stops.get())]
    await asyncio.wait(waits, timeout=_DRAIN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    if service.frontend:
        service.frontend.receive(EngineError("the server is stopping"))
