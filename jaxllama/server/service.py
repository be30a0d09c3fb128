"""What all requests share: the model and its names, admission, kept responses and metrics."""

import asyncio
import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import prometheus_client as prometheus
from starlette.requests import HTTPConnection

from jaxllama.llm import LLM
from jaxllama.server.api_error import APIError
from jaxllama.server.dispatch import Dispatcher
from jaxllama.server.listening import ServerLimits
from jaxllama.server.logprobs import LogprobsFormatter
from jaxllama.server.store import ResponseStore
from jaxllama.utils.checks import brief

Metric = TypeVar("Metric")

OPENAI_SAMPLING = {"temperature": 1.0, "top_p": 1.0}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    """What /metrics reports."""

    def __init__(
        self, llm: LLM, open_requests: Callable[[], int], stored_bytes: Callable[[], int]
    ) -> None:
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

        stats = llm.stats
        gauge("open_requests", "Requests that run or wait.").set_function(open_requests)
        gauge("stored_bytes", "Of the responses that are kept.").set_function(stored_bytes)
        gauge("running_rows", "Rows that hold pages.").set_function(lambda: stats().running_rows)
        gauge("cache_pages", "Pages of the cache.").set(stats().cache_pages)
        gauge("cache_pages_held", "Pages in use.").set_function(lambda: stats().cache_pages_held)
        gauge("compile_seconds", "Time spent compiling.").set_function(lambda: stats().compile_s)


class Service:
    """It is used on the event loop, and gives slow work to threads."""

    def __init__(
        self, llm: LLM, name: str, defaults: Mapping[str, Any], limits: ServerLimits
    ) -> None:
        """`defaults` are for what neither a request nor generation_config.json states."""
        assert llm.tokenizer is not None
        self.llm, self.tokenizer, self.limits, self.defaults = llm, llm.tokenizer, limits, defaults
        self.names = (name, *llm.adapter_names)  # of its models
        self.max_requests = limits.max_requests or max(256, 4 * llm.max_batch_size)
        self.dispatcher = Dispatcher(llm)
        self.store = ResponseStore(limits.max_stored_bytes, limits.store_timeout_s)
        self.formatter = LogprobsFormatter(llm.tokenizer)
        self.metrics = Metrics(llm, lambda: self._open_requests, lambda: self.store.n_bytes)
        self.out_of_time = asyncio.Event()  # set when a shutdown can wait no longer
        self._open_requests = 0

    def check_name(self, name: str) -> None:
        if name not in self.names:
            names = " or ".join(map(repr, self.names))
            message = f"There is no model {brief(name)} here. Use {names}."
            raise APIError(message, "model", 404, "model_not_found")

    def context(self, request: HTTPConnection, model: str | None) -> "Context":
        self.check_name(model := self.names[0] if model is None else model)
        keys, address = sorted(given_keys(request)), request.client and request.client.host
        adapter_name = None if model == self.names[0] else model
        return Context(self, model, adapter_name, _digest(keys), _digest([address, keys]))

    @contextlib.contextmanager
    def admission(self) -> Iterator[None]:
        if self._open_requests >= self.max_requests:
            raise APIError(
                f"The server has {self._open_requests} open requests, which is its "
                "--max_requests. Try again shortly.",
                status=429,
            )
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1


class Context(NamedTuple):
    """What a route is given beside a request's fields."""

    service: Service
    model: str
    adapter_name: str | None
    owner: str  # of kept responses: whoever has the same key
    cache_salt: str  # if clients shared cached prefixes, each could test what the others had sent


def given_keys(request: HTTPConnection) -> set[str]:
    """From OpenAI's header and Anthropic's. A client may fill both."""
    bearer = re.sub("(?i)^bearer ", "", request.headers.get("authorization", ""))
    return {bearer, request.headers.get("x-api-key", "")} - {""}


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
