"""The server's metrics for Prometheus: the engine's, and those of the process and of HTTP."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import prometheus_client as prometheus
from prometheus_client.registry import Collector

from meshserve.serving.frontend.metrics import DESCRIPTIONS, Metrics
from meshserve.serving.protocol.metrics import Counter, Gauge, Histogram, Metric, Vector

_KINDS = {Counter: "counter", Vector: "counter", Gauge: "gauge", Histogram: "histogram"}


class Exporter(Collector):
    """Renders /metrics."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._created = time.time()
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)
        self.replicas = self._gauge("meshserve:replicas_serving", "Replicas that are ready.", metrics.labels)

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
