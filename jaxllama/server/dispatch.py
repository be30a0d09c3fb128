"""The server's calls to the model. With several processes, all make them in process 0's order."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from typing import Any, Literal, NamedTuple, TypeVar

from jaxllama import Chunk
from jaxllama.distributed import hosts
from jaxllama.llm import LLM

Result = TypeVar("Result")
Method = Literal["score", "embed"]

_READ_AHEAD = 64  # chunks, after which a client that does not read has its rows paused
_READ_TOGETHER = 16  # prompts. With several processes, other calls begin between such groups.


class Job(NamedTuple):
    """A call of `astream`. It is JSON, so that other processes can be told of it."""

    prompts: list[Any]  # each is run `n` times
    n: int
    options: dict[str, Any]


class Stream:
    """A task reads the chunks, so that a call begins when it is made and can end at any time."""

    def __init__(self, chunks: AsyncGenerator[Chunk, None]) -> None:
        self._unread: asyncio.Queue[Chunk | Exception | None] = asyncio.Queue(_READ_AHEAD)
        self.task = asyncio.create_task(self._read(chunks))

    async def __aiter__(self) -> AsyncIterator[list[Chunk]]:
        """Yields all the chunks that have arrived together, so that one write sends them."""
        while True:
            items = [await self._unread.get()]
            items += [self._unread.get_nowait() for _ in range(self._unread.qsize())]
            if chunks := [item for item in items if isinstance(item, Chunk)]:
                yield chunks
            if isinstance(items[-1], Exception):
                raise items[-1]
            if items[-1] is None:
                return

    async def _read(self, chunks: AsyncGenerator[Chunk, None]) -> None:
        try:
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    await self._unread.put(chunk)
        except Exception as e:
            await self._unread.put(e)
        else:
            await self._unread.put(None)


class Dispatcher:
    """Process 0 uses `stream`, `each` and at last `close`. The others only `follow`."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._in_order = asyncio.Lock() if hosts.count() > 1 else contextlib.nullcontext()
        self._tasks: set[asyncio.Future[Any]] = set()

    def warm(self) -> None:
        """A full batch brings the programs for every smaller one. Every process must call this."""
        generate = functools.partial(self._llm.generate, seed=0, ignore_generation_config=True)
        batch: list[dict[str, Any]] = [{"prompt": [0]}] * max(self._llm.max_batch_size, 2)
        batch += [{"prompt": [0], "adapter_name": name} for name in self._llm.adapter_names[:1]]
        generate(batch, max_gen_len=2, ignore_eos=True)
        if self._llm.eos_ids:  # the first constraint reads the vocabulary
            generate([0], regex=".*", max_gen_len=1)

    @contextlib.asynccontextmanager
    async def stream(self, job: Job) -> AsyncIterator[Stream]:
        """Leaving the block frees the job's rows."""
        beginning = self._track(self._lead_stream(job))
        try:
            yield await _even_if_cancelled(beginning)
        finally:
            beginning.add_done_callback(_end_stream)

    async def each(self, method: Method, rows: list[list[int]], **options: Any) -> list[Any]:
        """What that method of `LLM` gives for each row."""
        results: list[Any] = []
        for start in range(0, len(rows), _READ_TOGETHER):
            work = self._lead(method, rows[start : start + _READ_TOGETHER], options)
            results.extend(await _even_if_cancelled(self._track(work)))
        return results

    async def close(self) -> None:
        """Lets the other processes go, once every call has ended."""
        await self._wait_for_calls()
        await _broadcast(None)
        # The others' streams end only when this process's engine tells them of the last
        # cancellations, so it must outlive them.
        await asyncio.to_thread(hosts.gather, None)

    async def follow(self) -> None:
        """Makes process 0's calls until it closes. That process reports their errors."""
        while message := await _broadcast(None):
            with contextlib.suppress(Exception):
                match message:
                    case ["stream", job]:
                        self._track(_discard(await self._begin(Job(*job))))
                    case [method, rows, options]:
                        await self._call(method, rows, options)
        await self._wait_for_calls()
        await asyncio.to_thread(hosts.gather, None)

    async def _lead_stream(self, job: Job) -> Stream:
        async with self._in_order:
            await _broadcast(["stream", job])
            return await self._begin(job)

    async def _lead(self, method: Method, rows: list[list[int]], options: dict[str, Any]) -> Any:
        async with self._in_order:
            await _broadcast([method, rows, options])
            return await self._call(method, rows, options)

    async def _begin(self, job: Job) -> Stream:
        prompts = [p for p in job.prompts for _ in range(job.n)]
        # `astream` tokenizes, renders the template and checks the schema before it returns.
        stream = Stream(await asyncio.to_thread(self._llm.astream, prompts, **job.options))
        self._track(stream.task)
        if hosts.count() > 1:  # where a stream joins the batch before it first suspends
            await asyncio.sleep(0)
        return stream

    async def _call(self, method: Method, rows: list[list[int]], options: dict[str, Any]) -> Any:
        return await asyncio.to_thread(getattr(self._llm, method), rows, **options)

    async def _wait_for_calls(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _track(self, work: Awaitable[Result]) -> asyncio.Future[Result]:
        """Runs it as a task, unless it is one, and holds on to that until it ends."""
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)
        return task


async def _broadcast(message: Any) -> Any:
    """Returns process 0's `message` in every process."""
    if hosts.count() == 1:
        return message
    return await asyncio.to_thread(hosts.from_first, lambda: message)


def _even_if_cancelled(call: asyncio.Future[Result]) -> asyncio.Future[Result]:
    """A call that other processes have been told of must be made in this one too."""
    return asyncio.shield(call) if hosts.count() > 1 else call


def _end_stream(beginning: asyncio.Future[Stream]) -> None:
    if not beginning.cancelled() and beginning.exception() is None:
        beginning.result().task.cancel()


async def _discard(stream: Stream) -> None:
    """The engine steps only while somebody reads."""
    with contextlib.suppress(Exception):
        async for _ in stream:
            pass
