"""What /metrics reports."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import prometheus_client as prometheus

from jaxllama.frontend.llm_engine import LLMEngine

Metric = TypeVar("Metric")

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    def __init__(self, engine: LLMEngine, open_requests: Callable[[], int]) -> None:
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)

        def maker(kind: Callable[..., Metric], **options: Any) -> Callable[..., Metric]:
            return functools.partial(kind, namespace="jaxllama", registry=self.registry, **options)

        counter, gauge = maker(prometheus.Counter), maker(prometheus.Gauge)
        histogram = maker(prometheus.Histogram, buckets=_SECONDS)
        self.requests = counter("requests", "Requests that have ended.", ["path", "status"])
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts that were answered.")
        self.cached_tokens = counter("cached_tokens", "Those of them that the cache held.")
        self.generated_tokens = counter("generated_tokens", "Tokens that were generated.")
        self.first_token = histogram("first_token_seconds", "From arrival to the first token.")
        self.duration = histogram("request_seconds", "From arrival to the reply's end.")

        # Only lengths are read, which is safe beside the engine's thread.
        scheduler = engine.loop.core.scheduler
        pages = scheduler.capacity.pages * scheduler.capacity.replicas
        gauge("open_requests", "Requests that run or wait.").set_function(open_requests)
        gauge("running_rows", "Rows that hold pages.").set_function(lambda: len(scheduler.running))
        gauge("cache_pages", "Pages of the cache.").set(pages)
        gauge("cache_pages_held", "Pages that rows or scoring hold.").set_function(
            lambda: pages - sum(own.available for own in scheduler.pages)
        )
        gauge("compile_seconds", "Time spent compiling or loading programs.").set_function(
            lambda: engine.programs.compile_s
        )
