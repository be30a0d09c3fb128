"""One request for text, from its body to its reply's end. However it ends, its rows are freed."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, NoReturn, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from jaxllama.distributed import hosts
from jaxllama.errors import ClosedError, Error, NumericalError
from jaxllama.frontend.outputs import Chunk
from jaxllama.server import encoding
from jaxllama.server.refusals import Refusal
from jaxllama.server.replies import Reply
from jaxllama.server.service import Service
from jaxllama.utils.cancellation import cancel_scope

Result = TypeVar("Result")
Begin = Callable[[bytes], Awaitable[Reply]]

_CLIENT_LEFT = 499  # nginx's status for it, which only the metrics show
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_log = logging.getLogger(__name__)


class Endpoint:
    """An ASGI application, because Starlette's endpoints run on after their client has left."""

    def __init__(self, service: Service, begin: Begin) -> None:
        self._service, self._begin = service, begin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = await _Exchange(self._service, Request(scope, receive), send).run(self._begin)
        self._service.metrics.requests.labels(scope["path"], status).inc()


class _Exchange:
    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self._service, self._request, self._send = service, request, send
        self._limits, self._metrics = service.limits, service.metrics
        self._began = time.perf_counter()
        self._has_tokens = self._has_status = self._is_streaming = False

    async def run(self, begin: Begin) -> int:
        """Gives the status that it ended with."""
        # A call that other processes have been told of must be made in this one too.
        scope = cancel_scope() if hosts.count() == 1 else contextlib.nullcontext()
        try:
            with self._service.admission(), scope:
                data = await _first_of(self._read_body(), self._shutdown())
                await _first_of(self._answer(begin, data), self._shutdown(), self._departure())
        except ClientDisconnect:
            return _CLIENT_LEFT
        except Exception as e:
            refusal = e if isinstance(e, Refusal) else _failure(e)
            await self._refuse(refusal)
            return refusal.status
        self._metrics.duration.observe(time.perf_counter() - self._began)
        return 200

    async def _read_body(self) -> bytes:
        # A web page can make its visitor's browser post other types to a server on their machine.
        if not self._request.headers.get("content-type", "").lower().startswith("application/json"):
            raise Refusal("Send JSON, with the header Content-Type: application/json.", status=415)
        data, most, patience = (
            bytearray(),
            self._limits.max_body_bytes,
            self._limits.stall_timeout_s,
        )
        try:
            async with asyncio.timeout(patience):
                async for piece in self._request.stream():
                    data += piece
                    if len(data) > most:
                        message = f"The body is over --max_body_bytes={most}. Send less at once."
                        raise Refusal(message, status=413)
        except TimeoutError:
            message = f"The body did not arrive within {patience:g} s. Send it again."
            raise Refusal(message, status=408) from None
        return bytes(data)

    async def _answer(self, begin: Begin, data: bytes) -> None:
        reply = await begin(data)
        reply.job.options["cache_salt"] = self._client()
        if reply.job.options["max_gen_len"] != 0:
            await self._generate(reply)
        usage = reply.usage()
        self._metrics.prompt_tokens.inc(usage["prompt_tokens"])
        self._metrics.cached_tokens.inc(usage["prompt_tokens_details"]["cached_tokens"])
        if reply.streams:
            await self._open_stream(reply)
            await self._write(encoding.events(reply.last_events()) + encoding.DONE, more=False)
        else:
            await self._start(_JSON_HEADERS, encoding.whole_in_pieces(reply))
            await self._write(b"", more=False)

    def _client(self) -> str:
        """If clients shared cached prefixes, each could test what the others had sent."""
        address = self._request.client and self._request.client.host
        key = self._request.headers.get("authorization")
        return hashlib.sha256(repr((address, key)).encode()).hexdigest()

    async def _generate(self, reply: Reply) -> None:
        try:
            async with self._service.calls.stream(reply.job) as stream:
                async for chunks in stream:
                    self._count(chunks)
                    reply.done |= {c.index: c.completion for c in chunks if c.completion}
                    if reply.streams:
                        await self._open_stream(reply)
                        await self._write(encoding.events(reply.events(chunks)))
        except (ClosedError, NumericalError):
            raise
        except Error as e:
            raise reply.job.blame(e) from None

    def _count(self, chunks: list[Chunk]) -> None:
        self._metrics.generated_tokens.inc(sum(len(chunk.tokens) for chunk in chunks))
        if not self._has_tokens:
            self._has_tokens = True
            self._metrics.first_token.observe(time.perf_counter() - self._began)

    async def _open_stream(self, reply: Reply) -> None:
        """Not before the first token, so that an error until then still has its status."""
        if not self._is_streaming:
            self._is_streaming = True
            await self._start(_STREAM_HEADERS, encoding.opening_in_pieces(reply))

    async def _start(self, headers: list[tuple[bytes, bytes]], pieces: Iterator[bytes]) -> None:
        """Each piece is made off the event loop, and only once the client has taken the last."""
        piece = await asyncio.to_thread(next, pieces, b"")
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._has_status = True
        await self._write(piece)
        while len(piece) >= encoding.PIECE_BYTES:
            await self._write(piece := await asyncio.to_thread(next, pieces, b""))

    async def _write(self, data: bytes, more: bool = True) -> None:
        if more and not data:
            return
        try:
            async with asyncio.timeout(self._limits.stall_timeout_s):
                await self._send({"type": "http.response.body", "body": data, "more_body": more})
        except TimeoutError:
            raise ClientDisconnect from None

    async def _refuse(self, refusal: Refusal) -> None:
        """A whole reply that has begun is left unfinished, which its client sees as an error."""
        if not self._has_status:
            await refusal.response()(self._request.scope, self._request.receive, self._send)
        elif self._is_streaming:
            with contextlib.suppress(ClientDisconnect):
                await self._write(encoding.events([refusal.as_json()]), more=False)

    async def _departure(self) -> NoReturn:
        await self._request.receive()  # after the body, the only message is that it has left
        raise ClientDisconnect

    async def _shutdown(self) -> NoReturn:
        await self._service.out_of_time.wait()
        raise Refusal("The server shut down before this request ended. Send it again.", status=503)


async def _first_of(*works: Coroutine[Any, Any, Result]) -> Result:
    """What the first to end gives or raises. The others are cancelled."""
    tasks = list(map(asyncio.create_task, works))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()


def _failure(error: Exception) -> Refusal:
    _log.error("A request failed.", exc_info=error)
    cause = str(error) if isinstance(error, Error) else "The server failed. Its log has the cause."
    return Refusal(cause, status=500)
