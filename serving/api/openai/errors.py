"""Error responses, in OpenAI's shape or Anthropic's."""

import json
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import get_route_path
from starlette.types import Scope

from meshserve.serving.api.service import QueueFull
from meshserve.serving.protocol.engine_messages import EngineError
from meshserve.serving.protocol.errors import CONTEXT_LENGTH_EXCEEDED, NotFound, RequestError

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
ANTHROPIC_PATH = "/v1/messages"
_ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ErrorResponse(NamedTuple):
    """An error as the client gets it: a status, and the fields of OpenAI's error body."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "ErrorResponse":
        match error:
            case RequestValidationError():
                return cls.of(_validation_error(error.errors()[0]))
            case ValidationError():
                # Of a request that was translated into a chat completion's.
                detail = error.errors()[0]
                return cls.of(_validation_error({**detail, "loc": ("body", *detail["loc"])}))
            case HTTPException():
                return cls(error.status_code, error.detail)
            case ValueError():
                cause = RequestError.of(error)
                return cls(404 if isinstance(cause, NotFound) else 400, str(cause), cause.param, cause.code)
            case QueueFull():
                return cls(429, str(error))
            case EngineError():
                return cls(503, str(error))
        logger.error("A request failed.", exc_info=error)
        return cls(500, f"the server failed with {type(error).__name__}; its log has the details")

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status) or self.body["error"]["type"]
        # Its clients look for these words.
        message = "prompt is too long: " * (self.code == CONTEXT_LENGTH_EXCEEDED) + self.message
        return {"type": "error", "error": {"type": kind, "message": message}}

    def response_to(self, scope: Scope) -> Response:
        body = self.anthropic_body if get_route_path(scope).startswith(ANTHROPIC_PATH) else self.body
        return json_response(body, self.status, _HEADERS.get(self.status))


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # In ASCII, since a request can bring a lone surrogate, which UTF-8 cannot hold.
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")


def _validation_error(detail: Mapping[str, Any]) -> RequestError:
    path = [str(part) for part in detail["loc"][1:]]
    if detail["type"] == "json_invalid":
        return RequestError(f"the body is not valid JSON: {detail['ctx']['error']}, at character {path[0]}")
    if not path:
        return RequestError("the body must be a JSON object, sent with Content-Type: application/json")
    return RequestError(f"{'.'.join(path)[:200]}: {detail['msg']}", path[0])
