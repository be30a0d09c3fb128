"""Carries a request from its body to its reply's end. However it ends, its rows are freed."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Coroutine, Iterator
from typing import Any, NoReturn, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from jaxllama import Chunk
from jaxllama.distributed import hosts
from jaxllama.errors import ClosedError, Error, NumericalError
from jaxllama.server import encoding
from jaxllama.server.api_error import APIError
from jaxllama.server.body import Body
from jaxllama.server.dispatch import Job
from jaxllama.server.fields import json_object
from jaxllama.server.reply import Reply
from jaxllama.server.service import Service
from jaxllama.utils.cancellation import cancel_scope

Result = TypeVar("Result")

_CLIENT_LEFT = 499  # nginx's status for it, which only the metrics show
_JSON = "application/json"
_JSON_HEADERS = [(b"content-type", _JSON.encode())]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_log = logging.getLogger(__name__)


class Endpoint:
    """An ASGI application, because Starlette's endpoints run on after their client has left."""

    def __init__(self, service: Service, path: str, kind: type[Body]) -> None:
        self._service, self._path, self._kind = service, path, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = await _Exchange(self._service, Request(scope, receive), send).run(self._kind)
        self._service.metrics.requests.labels(self._path, status).inc()


class _Exchange:
    """One HTTP request and its response."""

    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self._service, self._request, self._send = service, request, send
        self._limits, self._metrics = service.limits, service.metrics
        self._began = time.perf_counter()
        self._has_tokens = self._has_status = False
        self._streamed: Reply | None = None  # once its stream has begun

    async def run(self, kind: type[Body]) -> int:
        """Gives the status that it ended with."""
        # A call that other processes have been told of must be made in this one too.
        scope = cancel_scope() if hosts.count() == 1 else contextlib.nullcontext()
        try:
            with self._service.admission(), scope:
                data = await _first_of(self._read_body(), self._shutdown())
                await _first_of(self._answer(kind, data), self._shutdown(), self._disconnect())
        except ClientDisconnect:
            return _CLIENT_LEFT
        except Exception as e:
            error = e if isinstance(e, APIError) else _failure(e)
            await self._send_error(error)
            return error.status
        self._metrics.duration.observe(time.perf_counter() - self._began)
        return 200

    async def _read_body(self) -> bytes:
        # A web page can make its visitor's browser post other types to a server on their machine.
        is_json = self._request.headers.get("content-type", "").lower().startswith(_JSON)
        if self._request.method == "POST" and not is_json:
            raise APIError("Send JSON, with the header Content-Type: application/json.", status=415)
        most, timeout_s = self._limits.max_body_bytes, self._limits.stall_timeout_s
        data = bytearray()
        try:
            async with asyncio.timeout(timeout_s):
                async for block in self._request.stream():
                    data += block
                    if len(data) > most:
                        message = f"The body is over --max_body_bytes={most}. Send less at once."
                        raise APIError(message, status=413)
        except TimeoutError:
            message = f"The body did not arrive within {timeout_s:g} s. Send it again."
            raise APIError(message, status=408) from None
        return bytes(data)

    def _parse(self, kind: type[Body], data: bytes) -> Body:
        request = self._request
        if request.method == "POST":
            return kind.checked(json_object(data))
        return kind.checked({**request.query_params, **request.path_params})

    async def _answer(self, kind: type[Body], data: bytes) -> None:
        body = await asyncio.to_thread(self._parse, kind, data)
        context = self._service.context(self._request, body.model)
        try:
            reply = await body.reply(context)
            if job := reply.job:
                job.options.update(cache_salt=context.cache_salt, adapter_name=context.adapter_name)
                await self._generate(reply, job)
        except (ClosedError, NumericalError):
            raise
        except Error as e:
            raise body.refusal(e) from None
        usage = reply.usage()
        self._metrics.prompt_tokens.inc(usage.prompt)
        self._metrics.cached_tokens.inc(usage.cached)
        if reply.streams:
            await self._open_stream(reply, None)
            ending = encoding.encode_events(reply.last_events()) + reply.last_line
            await self._write(ending, more=False)
        else:
            await self._start(_JSON_HEADERS, encoding.encode_whole(reply.whole))
            await self._write(b"", more=False)

    async def _generate(self, reply: Reply, job: Job) -> None:
        try:
            async with self._service.dispatcher.stream(job) as stream:
                async for chunks in stream:
                    self._count(chunks)
                    reply.done |= {c.index: c.completion for c in chunks if c.completion}
                    if reply.streams:
                        await self._open_stream(reply, chunks[0])
                        await self._write(encoding.encode_events(reply.events(chunks)))
        except Error as e:  # which counts each choice as a prompt
            e.index = None if e.index is None or len(job.prompts) == 1 else e.index // job.n
            raise

    def _count(self, chunks: list[Chunk]) -> None:
        self._metrics.generated_tokens.inc(sum(len(chunk.tokens) for chunk in chunks))
        if not self._has_tokens:
            self._has_tokens = True
            self._metrics.first_token.observe(time.perf_counter() - self._began)

    async def _open_stream(self, reply: Reply, first: Chunk | None) -> None:
        """Not before the first token, so that an error until then still has its status."""
        if self._streamed is None:
            self._streamed = reply
            first_events = functools.partial(reply.first_events, first)
            await self._start(_STREAM_HEADERS, encoding.encode_opening(first_events))

    async def _start(self, headers: list[tuple[bytes, bytes]], blocks: Iterator[bytes]) -> None:
        """Each block is made off the event loop, and only once the client has taken the last."""
        block = await asyncio.to_thread(next, blocks, b"")
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._has_status = True
        await self._write(block)
        while len(block) >= encoding.BLOCK_BYTES:
            await self._write(block := await asyncio.to_thread(next, blocks, b""))

    async def _write(self, data: bytes, more: bool = True) -> None:
        if more and not data:
            return
        try:
            async with asyncio.timeout(self._limits.stall_timeout_s):
                await self._send({"type": "http.response.body", "body": data, "more_body": more})
        except TimeoutError:
            raise ClientDisconnect from None

    async def _send_error(self, error: APIError) -> None:
        """A whole reply that has begun is left unfinished, which its client sees as an error."""
        if not self._has_status:
            request = self._request
            await error.response(request)(request.scope, request.receive, self._send)
        elif self._streamed:
            events = self._streamed.error_events(error)
            with contextlib.suppress(ClientDisconnect):
                await self._write(encoding.encode_events(events), more=False)

    async def _disconnect(self) -> NoReturn:
        await self._request.receive()  # after the body, the only message is that it has left
        raise ClientDisconnect

    async def _shutdown(self) -> NoReturn:
        await self._service.out_of_time.wait()
        raise APIError("The server shut down before this request ended. Send it again.", status=503)


async def _first_of(*works: Coroutine[Any, Any, Result]) -> Result:
    """What the first to end gives or raises. The others are cancelled."""
    tasks = list(map(asyncio.create_task, works))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()


def _failure(error: Exception) -> APIError:
    _log.error("A request failed.", exc_info=error)
    cause = str(error) if isinstance(error, Error) else "The server failed. Its log has the cause."
    return APIError(cause, status=500)
