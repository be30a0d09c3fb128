"""The server's routes and the key that guards them, run by uvicorn until a signal stops it."""

import asyncio
import contextlib
import gc
import hashlib
import hmac
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import prometheus_client as prometheus
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxllama.distributed import hosts
from jaxllama.server.api_error import APIError
from jaxllama.server.body import Body
from jaxllama.server.exchange import Endpoint
from jaxllama.server.routes.chat_completions import ChatCompletionRequest
from jaxllama.server.routes.completions import CompletionRequest
from jaxllama.server.routes.embeddings import EmbeddingRequest
from jaxllama.server.routes.messages import CountRequest, MessagesRequest
from jaxllama.server.routes.responses import DeleteRequest, ResponsesRequest, RetrieveRequest
from jaxllama.server.routes.tokens import DetokenizeRequest, TokenizeRequest
from jaxllama.server.service import Service, given_keys

_ENDPOINTS: list[tuple[str, str, type[Body]]] = [
    ("POST", "/v1/chat/completions", ChatCompletionRequest),
    ("POST", "/v1/completions", CompletionRequest),
    ("POST", "/v1/responses", ResponsesRequest),
    ("GET", "/v1/responses/{response_id}", RetrieveRequest),
    ("DELETE", "/v1/responses/{response_id}", DeleteRequest),
    ("POST", "/v1/messages", MessagesRequest),
    ("POST", "/v1/messages/count_tokens", CountRequest),
    ("POST", "/v1/embeddings", EmbeddingRequest),
    ("POST", "/tokenize", TokenizeRequest),
    ("POST", "/detokenize", DetokenizeRequest),
]
_USAGE = ", ".join(f"{method} {path}" for method, path, _ in _ENDPOINTS) + " or GET /v1/models"
_SEND_ERRORS_S = 2  # for the errors of unfinished requests to be sent
_EXIT_S = 10  # after the shutdown's timeout, when the process ends whatever it is doing
# Longer than clients and proxies keep an idle connection. Were the server to close it first, a
# request that was already on its way would be lost.
_KEEP_ALIVE_S = 620
# The engine's thread releases the GIL many times in a step. Beside a thread that reads a
# large request, it waits this long each time to get it back.
_SWITCH_INTERVAL_S = 0.0002

_log = logging.getLogger(__name__)


def make_app(service: Service, api_key: str | None, cors_origins: Sequence[str] = ()) -> ASGIApp:
    started = int(time.time())

    def card(name: str) -> dict[str, Any]:
        """With OpenAI's keys, vLLM's and Anthropic's."""
        base, context = service.names[0], service.llm.max_seq_len
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "jaxllama",
            "max_model_len": context,
            "parent": None if name == base else base,
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started)),
            "lifecycle": "active",
            "max_input_tokens": context,
        }

    async def models(request: Request) -> Response:
        cards = list(map(card, service.names))
        return JSONResponse({"object": "list", "data": cards, "has_more": False})

    async def model(request: Request) -> Response:
        service.check_name(name := request.path_params["name"])
        return JSONResponse(card(name))

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        text = prometheus.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    routes = [
        *(Route(path, Endpoint(service, path, kind), methods=[m]) for m, path, kind in _ENDPOINTS),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    app: ASGIApp = Starlette(
        routes=routes,
        exception_handlers={HTTPException: _error_response, APIError: _error_response},
    )
    if api_key is not None:
        app = _requiring_key(app, api_key)
    if cors_origins:  # outermost, because a browser's preflight has no key
        app = CORSMiddleware(
            app,
            allow_origins=cors_origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("Retry-After",),
        )
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = APIError(f"{error.detail}. Use {_USAGE}.", status=error.status_code)
    assert isinstance(error, APIError)
    return error.response(request)


def _requiring_key(app: ASGIApp, api_key: str) -> ASGIApp:
    """Only /health needs no key."""
    wanted = _digest(api_key)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        has_key = any(hmac.compare_digest(_digest(key), wanted) for key in given_keys(request))
        if has_key or scope["path"] == "/health":
            await app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send Authorization: Bearer KEY, or x-api-key."
        refusal = APIError(message, status=401, code="invalid_api_key")
        await refusal.response(request)(scope, receive, send)

    return guarded


def _digest(key: str) -> bytes:
    """Digests have one length, so the time to compare them does not even tell the key's."""
    return hashlib.sha256(key.encode()).digest()


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own would die of the signal before the other processes have been let go."""
        yield


def run(service: Service, app: ASGIApp, listener: socket.socket, ready: Callable[[], None]) -> None:
    """Serves requests. SIGTERM lets the open ones finish, and Ctrl-C does not."""
    _prepare(service)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    # Each idle connection is an open file, and the usual soft limit is 1,024.
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    grace_s = service.limits.shutdown_timeout_s
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=int(grace_s) + 1 + _SEND_ERRORS_S,
    )
    server = _Server(config)

    def stop(within_s: float) -> None:
        server.should_exit = True
        asyncio.get_running_loop().call_later(within_s, service.out_of_time.set)
        _exit_after(within_s + _EXIT_S)

    async def serve() -> None:
        loop = asyncio.get_running_loop()
        # No request waits for another's thread, nor for one whose client has just left.
        loop.set_default_executor(ThreadPoolExecutor(2 * service.max_requests + 8))
        loop.add_signal_handler(signal.SIGTERM, stop, grace_s)
        if hosts.count() == 1:  # otherwise Ctrl-C ends every process at once
            loop.add_signal_handler(signal.SIGINT, stop, 0)
        ready()
        await server.serve([listener])
        await service.dispatcher.close()

    asyncio.run(serve())


def follow(service: Service) -> None:
    """In any process but the first, which alone decides when to stop."""
    # A scheduler signals every process, and open requests need them all to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _prepare(service)
    asyncio.run(service.dispatcher.follow())


def _prepare(service: Service) -> None:
    # The client learns of it from finish_reason.
    warnings.filterwarnings("ignore", "The output was cut short")
    service.dispatcher.warm()
    # A full collection would otherwise go through all that JAX has made, while every stream waits.
    gc.collect()
    gc.freeze()


def _exit_after(seconds: float) -> None:
    """A thread that compiles or scores cannot be stopped, and an ordinary exit waits for it."""

    def leave() -> None:
        _log.error("The shutdown has run out of time, so the server exits with work unfinished.")
        os._exit(1)

    timer = threading.Timer(seconds, leave)
    timer.daemon = True
    timer.start()
