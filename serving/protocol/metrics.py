"""The kinds of metric, in the shapes that vLLM's `get_metrics` returns."""

from dataclasses import dataclass


@dataclass
class Metric:
    """One series, by its Prometheus name and labels."""

    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    """A total since the engine started."""

    value: int


@dataclass
class Vector(Metric):
    """A total for each position."""

    values: list[int]


@dataclass
class Gauge(Metric):
    """A present value."""

    value: float


@dataclass
class Histogram(Metric):
    """A distribution. `buckets` counts the values up to each bound."""

    count: int
    sum: float
    buckets: dict[str, int]
