"""Prometheus metrics, under vLLM's names so that dashboards and autoscalers carry over."""

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import prometheus_client as prometheus

from meshserve.serving.protocol.engine_messages import EngineLoad, StepReport, TokenRequest

_SECONDS = tuple(round(digit * 10.0**power, 4) for power in range(-3, 4) for digit in (1, 1.5, 2.5, 4, 6))


@dataclass(slots=True)
class _SampleTimes:
    arrived: float
    prompt_tokens: int
    first_token: float = 0
    last_token: float = 0
    tokens: int = 0


class Metrics:
    """A server's counters, gauges and histograms. Times are those of single samples, from their request's arrival."""

    def __init__(self, model_name: str) -> None:
        self._registry = prometheus.CollectorRegistry()
        self._model_name = model_name
        prometheus.ProcessCollector(registry=self._registry)
        self._times: dict[int, _SampleTimes] = {}
        self._load = EngineLoad()
        self.num_pages = 1

        def declare(kind: Any, name: str, description: str, *labels: str) -> Any:
            options = {"buckets": _SECONDS} if kind is prometheus.Histogram else {}
            metric = kind(f"vllm:{name}", description, ["model_name", *labels], registry=self._registry, **options)
            return metric if labels else metric.labels(model_name)

        gauge = prometheus.Gauge
        counter = prometheus.Counter
        histogram = prometheus.Histogram
        declare(gauge, "num_requests_running", "Samples in the batch.").set_function(lambda: self._load.running)
        declare(gauge, "num_requests_waiting", "Samples in the queue.").set_function(lambda: self._load.waiting)
        usage = declare(gauge, "kv_cache_usage_perc", "Fraction of the KV cache that running samples hold.")
        usage.set_function(lambda: self._load.pages_in_use / self.num_pages)
        replicas = gauge(
            "meshserve:replicas_serving", "Replicas that are ready.", ["model_name"], registry=self._registry
        )
        self.replicas = replicas.labels(model_name)
        self._prompt_tokens = declare(counter, "prompt_tokens", "Tokens in prompts.")
        self._generated = declare(counter, "generation_tokens", "Tokens generated.")
        self._queries = declare(counter, "prefix_cache_queries", "Prompt tokens looked for in the prefix cache.")
        self._hits = declare(counter, "prefix_cache_hits", "Prompt tokens found there.")
        # By the fields of `EngineLoad` that they follow.
        self._totals = {
            "preemptions": declare(counter, "num_preemptions", "Samples that gave up their pages."),
            "drafts": declare(counter, "spec_decode_num_drafts", "Drafts that were verified."),
            "draft_tokens": declare(counter, "spec_decode_num_draft_tokens", "Tokens in them."),
            "accepted_tokens": declare(counter, "spec_decode_num_accepted_tokens", "Those that were accepted."),
        }
        self._by_position = declare(
            counter, "spec_decode_num_accepted_tokens_per_pos", "The same by position in the draft.", "position"
        )
        self._finishes = declare(counter, "request_success", "Samples that have ended.", "finished_reason")
        self.rejections = declare(counter, "admission_rejections", "Requests refused because the queue was full.")
        self._to_first = declare(histogram, "time_to_first_token_seconds", "Time to the first token.")
        self._between = declare(histogram, "inter_token_latency_seconds", "Time from one token to the next.")
        self._per_token = declare(histogram, "request_time_per_output_token_seconds", "Its mean over a sample.")
        self._whole = declare(histogram, "e2e_request_latency_seconds", "Time to the last token.")

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def start(self, requests: Iterable[TokenRequest], arrived: float) -> None:
        """Starts to time the samples of a request."""
        self._times.update({request.id: _SampleTimes(arrived, len(request.prompt)) for request in requests})

    def step(self, report: StepReport) -> None:
        """Counts a step's tokens, and takes in the engine's load."""
        for name, total in self._totals.items():
            total.inc(getattr(report.load, name) - getattr(self._load, name))
        if report.load.accepted_by_position != self._load.accepted_by_position:
            counts = itertools.zip_longest(
                report.load.accepted_by_position, self._load.accepted_by_position, fillvalue=0
            )
            for position, (count, before) in enumerate(counts):
                self._by_position.labels(self._model_name, position).inc(count - before)
        self._load = report.load
        now = time.monotonic()
        generated = 0
        for update in report.all_updates():
            if times := self._times.get(update.request_id):
                if times.tokens:
                    self._between.observe(now - times.last_token)
                else:
                    times.first_token = now
                    self._to_first.observe(now - times.arrived)
                    self._prompt_tokens.inc(times.prompt_tokens)
                    self._queries.inc(times.prompt_tokens)
                    self._hits.inc(update.cached_tokens)
                times.last_token = now
                times.tokens += 1
                generated += update.pooled is None
        self._generated.inc(generated)

    def finish(self, request_id: int, reason: str) -> None:
        """Records the end of a sample, unless that has been done."""
        if times := self._times.pop(request_id, None):
            self._finishes.labels(self._model_name, reason).inc()
            if reason != "abort":
                self._whole.observe(times.last_token - times.arrived)
            if times.tokens > 1:
                self._per_token.observe((times.last_token - times.first_token) / (times.tokens - 1))
