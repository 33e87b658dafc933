"""The checks that an HTTP request must pass before its body is parsed."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from meshserve.serving.api.context import current_request
from meshserve.serving.api.keys import INVALID_KEY_MESSAGE
from meshserve.serving.api.openai.errors import ErrorResponse
from meshserve.serving.api.service import Service
from meshserve.serving.config.server import MAX_REQUEST_BYTES

# Probes and scrapers seldom have a key.
OPEN_PATHS = "/health", "/live", "/ping", "/metrics"
_TOO_LARGE = f"the body is larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB"


class Guard:
    """ASGI middleware that checks the API key, and limits the body's size and the time between its parts."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = current_request.get()
        complete = False

        async def receive_within_limits() -> Message:
            nonlocal complete
            if complete:
                return await receive()
            try:
                message = await asyncio.wait_for(receive(), self._service.config.stream_timeout)
            except TimeoutError:
                raise HTTPException(408, "the body has stopped arriving") from None
            context.body_bytes += len(message.get("body", b""))
            complete = not message.get("more_body")
            if context.body_bytes > MAX_REQUEST_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        if refusal := self._refusal(scope):
            await refusal.response_to(scope)(scope, receive, send)
        else:
            await self._app(scope, receive_within_limits, send)

    def _refusal(self, scope: Scope) -> ErrorResponse | None:
        headers = dict(scope["headers"])
        # The second is Anthropic's way.
        offered = headers.get(b"authorization", b""), b"Bearer " + headers.get(b"x-api-key", b"")
        if get_route_path(scope) not in OPEN_PATHS and not any(map(self._service.keys.accepts, offered)):
            return ErrorResponse(401, INVALID_KEY_MESSAGE, code="invalid_api_key")
        if len(scope["headers"]) > (most := self._service.config.h11_max_header_count):
            return ErrorResponse(431, f"the request has more than {most:,} headers")
        return ErrorResponse(413, _TOO_LARGE) if int(headers.get(b"content-length", 0)) > MAX_REQUEST_BYTES else None
