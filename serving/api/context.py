"""What is known of the request being served apart from its body. Each has its own, in a context variable."""

import re
import uuid
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

MAX_REQUEST_ID = 256
_REQUEST_ID = re.compile(rf"[!-~]{{1,{MAX_REQUEST_ID}}}")
_TRACE_HEADERS = "traceparent", "tracestate"


@dataclass
class RequestContext:
    """A request's id, the size of its body so far, and the trace that it is part of."""

    request_id: str
    body_bytes: int = 0
    trace_headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def begin(cls, headers: Mapping[str, str], body_bytes: int = 0) -> "RequestContext":
        """Makes the current task's context. An id that could not stand in a header or a log line is replaced."""
        given = headers.get("x-request-id", "")
        trace_headers = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        context = cls(given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex, body_bytes, trace_headers)
        current_request.set(context)
        return context


current_request: ContextVar[RequestContext] = ContextVar("current_request")
