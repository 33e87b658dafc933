"""Gives each HTTP request its id, and afterwards its line in the access log and its place in the metrics."""

import time

from starlette.datastructures import Headers
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from meshserve.serving.api.context import RequestContext
from meshserve.serving.api.openai.guard import OPEN_PATHS
from meshserve.serving.api.service import Service

# nginx's status for a client that left before the end of its response.
_DISCONNECTED = 499


class Observer:
    """ASGI middleware. It must be outermost, to see every refusal and every error."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        context = RequestContext.begin(Headers(scope=scope))
        started = time.monotonic()
        status = _DISCONNECTED
        sent_bytes = 0
        is_complete = False

        async def observed_send(message: Message) -> None:
            nonlocal status, sent_bytes, is_complete
            if "status" in message:
                status = message["status"]
                if service.config.enable_request_id_headers:
                    message["headers"] = [*message.get("headers", ()), (b"x-request-id", context.request_id.encode())]
            sent_bytes += len(message.get("body", b""))
            is_complete = "status" not in message and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, observed_send)
        finally:
            # Probes and scrapes would be most of both.
            if (path := get_route_path(scope)) not in OPEN_PATHS:
                status = status if is_complete else _DISCONNECTED
                seconds = time.monotonic() - started
                route = getattr(scope.get("route"), "path", "none")
                client = (scope.get("client") or ["-"])[0]
                service.exporter.count_http(scope["method"], route, status, seconds, (context.body_bytes, sent_bytes))
                service.log.access(client, scope["method"], path, status, seconds, context.request_id)
