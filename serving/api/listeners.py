"""Opens the two ports, with or without TLS."""

import contextlib
import logging
import socket
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from meshserve.model.checkpoints.text_files import read_text
from meshserve.proto import generate_pb2, generate_pb2_grpc
from meshserve.serving.api.grpc.service import GenerateService, RequireKey
from meshserve.serving.api.openai.app import make_app
from meshserve.serving.api.openai.observer import Observer
from meshserve.serving.api.service import Service
from meshserve.serving.config.server import GRPC_PORT, HTTP_PORT, MAX_REQUEST_BYTES, ServerConfig

logger = logging.getLogger(__name__)

Bound = TypeVar("Bound")

_SERVICE_NAME = generate_pb2.DESCRIPTOR.services_by_name["GenerateService"].full_name
_BACKLOG = 4096
# Longer than clients and load balancers keep a connection idle, so that they close it first and lose no request.
_KEEP_ALIVE_SECONDS = 75


class HttpListener(uvicorn.Server):
    """The HTTP server, on a socket that is bound when it is made. `address` is None if the default port is taken."""

    def __init__(self, service: Service) -> None:
        config = service.config
        settings = uvicorn.Config(
            Observer(make_app(service), service),
            http="h11",
            ws="none",
            h11_max_incomplete_event_size=config.h11_max_incomplete_event_size,
            lifespan="off",
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            ssl_ca_certs=config.ssl_ca_certs,
            ssl_cert_reqs=config.ssl_cert_reqs,
        )
        try:
            settings.load()
        except (OSError, ssl.SSLError) as error:
            files = ", ".join(filter(None, (config.ssl_certfile, config.ssl_keyfile, config.ssl_ca_certs)))
            raise ValueError(f"TLS cannot be set up from {files}: {error}") from None
        super().__init__(settings)
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        self.socket = _bind(
            "HTTP", config, config.port, HTTP_PORT,
            lambda port: socket.create_server((config.host.strip("[]"), port), family=family, backlog=_BACKLOG),
        )  # fmt: skip
        self.address = None
        if self.socket:
            # Connections inherit these. asyncio sets the first only on sockets of its own making.
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                # Frees a response that its client never reads, which closing the connection would wait on for good.
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * config.stream_timeout))
            self.address = f"http{'s' * bool(config.ssl_certfile)}://{_address(config, self.socket.getsockname()[1])}"

    async def listen(self) -> None:
        """Serves until `should_exit` is set."""
        if self.socket:
            await self.serve([self.socket])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Keeps uvicorn from handling signals, since `serve` decides when to stop."""
        yield


class GrpcListener:
    """The gRPC server, with health checks and reflection. `address` is None if the default port is taken."""

    def __init__(self, service: Service) -> None:
        config = service.config
        # By default gRPC lets a second server share the port, and splits the calls between them. It also refuses
        # calls that arrive a thousand at a time, which the queue's own limit is for.
        options = {
            "grpc.so_reuseport": 0,
            "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
            "grpc.server.max_pending_requests": config.max_num_queued_reqs + _BACKLOG,
            "grpc.server.max_pending_requests_hard_limit": config.max_num_queued_reqs + _BACKLOG,
        }
        self.server = grpc.aio.server(options=list(options.items()), interceptors=[RequireKey(service)])
        self._checker = health.aio.HealthServicer()
        generate_pb2_grpc.add_GenerateServiceServicer_to_server(GenerateService(service), self.server)
        health_pb2_grpc.add_HealthServicer_to_server(self._checker, self.server)
        reflection.enable_server_reflection([_SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server)

        def add_port(port: int) -> int:
            if config.ssl_certfile:
                return self.server.add_secure_port(_address(config, port), _credentials(config))
            return self.server.add_insecure_port(_address(config, port))

        port = _bind("gRPC", config, config.grpc_port, GRPC_PORT, add_port)
        self.address = port and _address(config, port)

    async def set_health(self, *, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", _SERVICE_NAME):
            await self._checker.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)


def _bind(
    name: str, config: ServerConfig, port: int | None, default: int, bind: Callable[[int], Bound]
) -> Bound | None:
    """Binds a port. A default one that is taken gets only a warning, as the user may want just the other protocol."""
    try:
        return bind(default if port is None else port)
    except (OSError, RuntimeError):
        cause = "the port is in use, or the host is not this one"
        if port is not None:
            raise ValueError(f"cannot listen on {_address(config, port)}: {cause}") from None
        logger.warning("Serving no %s, as it cannot listen on %s: %s.", name, _address(config, default), cause)
        return None


def _address(config: ServerConfig, port: int) -> str:
    return f"[{config.host.strip('[]')}]:{port}" if ":" in config.host else f"{config.host}:{port}"


def _credentials(config: ServerConfig) -> grpc.ServerCredentials:
    def read(file: str | None) -> Any:
        return read_text(Path(file)).encode() if file else None

    pair = read(config.ssl_keyfile or config.ssl_certfile), read(config.ssl_certfile)
    return grpc.ssl_server_credentials([pair], read(config.ssl_ca_certs), bool(config.ssl_cert_reqs))
