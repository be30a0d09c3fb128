"""The routes, and the key that guards them."""

import hashlib
import hmac
import os
import time

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxllama.server.exchange import Endpoint
from jaxllama.server.refusals import Refusal
from jaxllama.server.service import Service

_USAGE = "POST /v1/completions or /v1/chat/completions, or GET /v1/models, /health or /metrics"


def make_app(service: Service, api_key: str | None) -> ASGIApp:
    card = {
        "id": service.jobs.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "jaxllama",
        "max_model_len": service.jobs.reader.max_seq_len,
    }

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        service.jobs.check_name(request.path_params["name"])
        return JSONResponse(card)

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        text = prometheus.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    routes = [
        Route("/v1/completions", Endpoint(service, service.begin_completion), methods=["POST"]),
        Route("/v1/chat/completions", Endpoint(service, service.begin_chat), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refuse, Refusal: _refuse})
    return app if api_key is None else _Guard(app, api_key)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(f"{error.detail}. Use {_USAGE}.", status=error.status_code)
    assert isinstance(error, Refusal)
    return error.response()


class _Guard:
    """Only /health needs no key."""

    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app, self._digest = app, _digest(os.fsencode(api_key))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        has_key = hmac.compare_digest(_digest(key), self._digest) and scheme.lower() == b"bearer"
        if has_key or scope["path"] == "/health":
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send the header Authorization: Bearer KEY."
        await Refusal(message, status=401, code="invalid_api_key").response()(scope, receive, send)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the time to compare them does not even tell the key's."""
    return hashlib.sha256(key).digest()
