"""Sends OpenTelemetry a span for each request, with vLLM's name and attributes. No prompt or output is in it."""

import importlib
import os
import time

from meshserve.serving.api.context import RequestContext
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.util import checks

try:
    from opentelemetry import trace
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise ValueError("--otlp-traces-endpoint needs OpenTelemetry's SDK; install meshserve[otel]") from None

_PROTOCOL_VARIABLE = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}
# For the last spans, as the server stops.
_FLUSH_SECONDS = 2


class Tracer:
    """Exports spans in batches, from a thread of the SDK's. A collector that is down loses spans, and no request."""

    def __init__(self, endpoint: str, model: str) -> None:
        checks.one_of(
            f"${_PROTOCOL_VARIABLE}", protocol := os.environ.get(_PROTOCOL_VARIABLE, "grpc"), list(_EXPORTERS)
        )
        module = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}.trace_exporter")
        # As in vLLM, gRPC is in the clear unless the endpoint says https.
        options = {"insecure": not endpoint.startswith("https:")} if protocol == "grpc" else {}
        exporter = module.OTLPSpanExporter(endpoint=endpoint, timeout=_FLUSH_SECONDS, **options)
        resource = Resource.create({} if "OTEL_SERVICE_NAME" in os.environ else {"service.name": "meshserve"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("meshserve")
        self._model = model

    def record(
        self,
        context: RequestContext,
        generations: list[Generation],
        output_tokens: int,
        seconds: float,
        error: BaseException | None,
    ) -> None:
        """Sends the span of a request that has just ended, after so many seconds."""
        attributes = {
            "gen_ai.response.model": self._model,
            "gen_ai.request.id": context.request_id,
            "gen_ai.latency.e2e": seconds,
        }
        if generations:
            attributes |= _attributes_of(generations) | {"gen_ai.usage.completion_tokens": output_tokens}
        span = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract(context.trace_headers),
            trace.SpanKind.SERVER,
            attributes,  # type: ignore[arg-type]
            start_time=time.time_ns() - int(seconds * 1e9),
        )
        if error:
            # Its message may quote the user's text.
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()


def _attributes_of(generations: list[Generation]) -> dict[str, object]:
    """The settings and times are the first sample's."""
    first = generations[0]
    attributes: dict[str, object] = {
        "gen_ai.request.id": first.request_id,
        "gen_ai.request.max_tokens": first.requests[0].max_tokens,
        "gen_ai.request.n": first.params.n,
        "gen_ai.request.temperature": first.params.temperature,
        "gen_ai.request.top_p": first.params.top_p,
        "gen_ai.usage.prompt_tokens": sum(len(each.prompt.token_ids) for each in generations),
    }
    if (stats := first.stats) and stats.first_token_ts:
        attributes |= {
            "gen_ai.latency.time_in_queue": stats.scheduled_ts - stats.queued_ts,
            "gen_ai.latency.time_to_first_token": stats.first_token_latency,
            "gen_ai.latency.time_in_model_prefill": stats.first_token_ts - stats.scheduled_ts,
            "gen_ai.latency.time_in_model_decode": stats.last_token_ts - stats.first_token_ts,
            "gen_ai.latency.time_in_model_inference": stats.last_token_ts - stats.scheduled_ts,
        }
    return attributes
