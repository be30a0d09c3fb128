"""What all of a server's requests share."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.server.bodies import ChatBody, CompletionBody
from jaxllama.server.calls import Calls
from jaxllama.server.jobs import Job, JobMaker
from jaxllama.server.limits import ServerLimits
from jaxllama.server.logprobs import Speller
from jaxllama.server.metrics import Metrics
from jaxllama.server.refusals import Refusal
from jaxllama.server.replies import ChatReply, Reply, TextReply


class Service:
    """Only the event loop's thread uses it. Slow work goes from there to other threads."""

    def __init__(
        self, engine: LLMEngine, name: str, defaults: Mapping[str, Any], limits: ServerLimits
    ) -> None:
        self.limits = limits
        self.jobs = JobMaker(name, engine.input_processor, defaults)
        self.calls = Calls(engine, name)
        self.metrics = Metrics(engine, lambda: self._open_requests)
        self.out_of_time = asyncio.Event()  # set when a shutdown can wait no longer
        self._speller = Speller(engine.input_processor.need_tokenizer())
        self._open_requests = 0

    @contextlib.contextmanager
    def admission(self) -> Iterator[None]:
        if self._open_requests >= self.limits.max_requests:
            raise Refusal(
                f"The server has {self._open_requests} open requests, which is its "
                "--max_requests. Try again shortly.",
                status=429,
            )
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1

    async def begin_completion(self, data: bytes) -> Reply:
        def read() -> tuple[CompletionBody, Job]:
            body = CompletionBody.parse(data)
            return body, self.jobs.completion(body)

        body, job = await asyncio.to_thread(read)
        scores = []
        if body.echo and body.logprobs is not None:
            scores = await self.calls.score(job.prompts, body.logprobs)
        return await asyncio.to_thread(TextReply, body, job, self.jobs.name, self._speller, scores)

    async def begin_chat(self, data: bytes) -> Reply:
        def read() -> Reply:
            body = ChatBody.parse(data)
            return ChatReply(body, self.jobs.chat(body), self.jobs.name, self._speller)

        return await asyncio.to_thread(read)
