"""What `/metrics` gives Prometheus."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from despina.models.engine import Statistics

# nginx's status for a client that left before its answer.
DISCONNECTED = 499
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
# Each has the field of `Statistics` that it shows.
_GAUGES = {
    "running_sequences": ("running", "Sequences that share the steps"),
    "waiting_sequences": ("waiting", "Sequences that wait for a place or for pages"),
    "cache_pages": ("pages", "Pages of the KV cache"),
    "cache_free_pages": ("free_pages", "Pages that no sequence holds"),
    "cache_page_tokens": ("page_size", "Tokens in a page"),
}
_COUNTERS = {
    "steps": ("steps", "Steps of the engine"),
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts"),
    "cached_tokens": ("cached_tokens", "Tokens of prompts that were found in the cache"),
    "generated_tokens": ("generated_tokens", "Tokens of answers"),
    "preemptions": ("preemptions", "Times that a sequence gave up its pages, to be computed again"),
}


class Metrics:
    def __init__(self, statistics: Callable[[], Statistics]) -> None:
        self._statistics = statistics
        self.registry = registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        self.requests = prometheus_client.Counter(
            "despina_requests", "Requests that have ended", ["route", "status"], registry=registry
        )
        self.first_token = prometheus_client.Histogram(
            "despina_first_token_seconds", "From a request to its first token", buckets=_SECONDS, registry=registry
        )
        self.duration = prometheus_client.Histogram(
            "despina_request_seconds", "From a request to the end of its answer", buckets=_SECONDS, registry=registry
        )

    def collect(self) -> Iterator[Metric]:
        statistics = self._statistics()
        for family, table in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS):
            for name, (field, meaning) in table.items():
                yield family(f"despina_{name}", meaning, value=getattr(statistics, field))


class Observer:
    """Follows one request."""

    def __init__(self, metrics: Metrics, route: str) -> None:
        self._metrics, self._route = metrics, route
        self._start, self._is_answered = time.perf_counter(), False

    def answered(self) -> None:
        if not self._is_answered:
            self._is_answered = True
            self._metrics.first_token.observe(time.perf_counter() - self._start)

    def ended(self, status: int) -> None:
        self._metrics.requests.labels(self._route, status).inc()
        if status == 200:
            self._metrics.duration.observe(time.perf_counter() - self._start)
