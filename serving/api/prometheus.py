"""The server's metrics for Prometheus: the engine's, and those of the process and of HTTP."""

import http
import time
from collections.abc import Iterator, Mapping
from typing import Any

import prometheus_client as prometheus
from prometheus_client.registry import Collector

from meshserve.model.adapters.adapter import Adapter
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.frontend.metrics import DESCRIPTIONS, Metrics
from meshserve.serving.protocol.engine_messages import EngineInfo
from meshserve.serving.protocol.metrics import Counter, Gauge, Histogram, Metric, Vector

_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 1.5, 2.5, 5, 10, 30, 60, 120, 300
_KINDS = {Counter: "counter", Vector: "counter", Gauge: "gauge", Histogram: "histogram"}


class Exporter(Collector):
    """Renders /metrics."""

    def __init__(self, metrics: Metrics, adapters: Mapping[str, Adapter]) -> None:
        """`adapters` are the server's, by name, and may change."""
        self._metrics = metrics
        self._adapters = adapters
        self._max_loras = 0
        self._created = time.time()
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)
        self.replicas = self._gauge("meshserve:replicas_serving", "Replicas that are ready.", metrics.labels)
        # As prometheus-fastapi-instrumentator names them, which is what vLLM has.
        own: dict[str, Any] = {"registry": self._registry}
        self._requests = prometheus.Counter("http_requests", "Requests.", ["method", "status", "handler"], **own)
        self._seconds = prometheus.Histogram(
            "http_request_duration_seconds", "Their times.", ["method", "handler"], buckets=(0.1, 0.5, 1), **own
        )
        self._fine_seconds = prometheus.Histogram(
            "http_request_duration_highr_seconds", "The same in more buckets.", buckets=_SECONDS, **own
        )
        self._sizes = [
            prometheus.Summary(f"http_{kind}_size_bytes", f"The bodies of {kind}s.", ["handler"], **own)
            for kind in ("request", "response")
        ]

    def describe_engine(self, config: EngineConfig, info: EngineInfo) -> None:
        self._max_loras = config.max_loras * config.enable_lora
        settings = {
            "block_size": info.page_size,
            "cache_dtype": config.kv_cache_dtype,
            "enable_prefix_caching": config.enable_prefix_caching,
            "gpu_memory_utilization": config.gpu_memory_utilization,
            "kv_offloading_size": config.kv_offloading_size,
            "num_cpu_blocks": info.host_pages,
            "num_gpu_blocks": info.num_pages,
        }
        self._gauge("vllm:cache_config_info", "The KV cache's settings, as labels.", settings).set(1)

    def count_http(self, method: str, route: str, status: int, seconds: float, sizes: tuple[int, int]) -> None:
        """`sizes` are those of the request's body and the response's."""
        method = method if method in http.HTTPMethod.__members__ else "other"
        self._requests.labels(method, f"{status // 100}xx", route).inc()
        self._seconds.labels(method, route).observe(seconds)
        self._fine_seconds.observe(seconds)
        for summary, size in zip(self._sizes, sizes, strict=True):
            summary.labels(route).observe(size)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[prometheus.Metric]:
        families: dict[str, prometheus.Metric] = {}
        for metric in self._metrics.read():
            if metric.name not in families:
                description = DESCRIPTIONS[metric.name.removeprefix("vllm:")]
                families[metric.name] = prometheus.Metric(metric.name, description, _KINDS[type(metric)])
            for suffix, labels, value in self._samples(metric):
                families[metric.name].add_sample(metric.name + suffix, metric.labels | labels, value)
        yield from families.values()
        if self._max_loras:
            yield self._lora_requests()

    def _lora_requests(self) -> prometheus.Metric:
        """The adapters in use, as labels. Its value is the time, by which gateways find the newest series."""
        samples = self._metrics.samples.values()
        labels = {"max_lora": str(self._max_loras)}
        for state, is_running in {"running": True, "waiting": False}.items():
            digests = {
                it.request.adapter.digest
                for it in samples
                if it.request.adapter and bool(it.stats.scheduled_ts) == is_running
            }
            labels[f"{state}_lora_adapters"] = ",".join(
                name for name, it in self._adapters.items() if it.digest in digests
            )
        family = prometheus.Metric("vllm:lora_requests_info", "The adapters of running and waiting samples.", "gauge")
        family.add_sample(family.name, labels, time.time())
        return family

    def _samples(self, metric: Metric) -> Iterator[tuple[str, dict[str, str], float]]:
        match metric:
            case Gauge():
                yield "", {}, metric.value
            case Vector():
                yield from (("_total", {"position": str(at)}, total) for at, total in enumerate(metric.values))
            case Counter():
                yield from [("_total", {}, metric.value), ("_created", {}, self._created)]
            case Histogram():
                yield from (("_bucket", {"le": bound}, total) for bound, total in metric.buckets.items())
                yield from [("_count", {}, metric.count), ("_sum", {}, metric.sum), ("_created", {}, self._created)]

    def _gauge(self, name: str, description: str, labels: Mapping[str, Any]) -> prometheus.Gauge:
        return prometheus.Gauge(name, description, list(labels), registry=self._registry).labels(**labels)
