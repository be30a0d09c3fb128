"""A call to generate, on its caller's side: it compiles, joins the batch and reads the results."""

import asyncio
import contextlib
import operator
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from typing import NamedTuple, TypeVar

from jaxllama.distributed import hosts
from jaxllama.distributed.progress import progress_bar
from jaxllama.engine import uncached
from jaxllama.engine.call import Call, CallPrograms
from jaxllama.engine.model_runner import Recipe, StepPrograms
from jaxllama.engine.request import Queue, Request, Row
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.frontend.outputs import Chunk
from jaxllama.hooks.traced import Traced
from jaxllama.hooks.traced_hooks import TracedHooks
from jaxllama.sampling.options import PROMPT_OPTIONS
from jaxllama.sampling.sampler import TOP_LOGPROBS, Rules
from jaxllama.utils.arithmetic import bucket

Result = TypeVar("Result")


class CallOptions(NamedTuple):
    """Those that hold for a whole call."""

    use_cache: bool = True
    hooks: TracedHooks = TracedHooks()
    capture: tuple[str, ...] = ()
    processor: Traced | None = None
    progress: bool = False


class Generation:
    """Takes the weights as they are now, and generates as it is iterated, once."""

    def __init__(
        self, engine: LLMEngine, requests: Sequence[Request], options: CallOptions
    ) -> None:
        self._engine, self._requests, self._options = engine, requests, options
        self._turns, reader = engine.turns(), engine.input_processor
        top = max((request.options.top_logprobs for request in requests), default=0)
        rules = Rules(
            n_tokens=reader.n_tokens,
            eos_ids=reader.eos_ids,
            max_seq_len=reader.max_seq_len,
            top_logprobs=min(bucket(top, (TOP_LOGPROBS,)), reader.config.vocab_size),
            full_logprobs=any(request.options.full_logprobs for request in requests),
            processor=options.processor,
        )
        self._recipe = Recipe(rules, options.hooks, options.capture)
        self._batch_key = self._turns.snapshot.version, self._recipe
        self._unfinished = len(requests)
        self._cut = {request.index for request in requests if request.cut_by_context}
        if hosts.count() > 1:
            options_of = operator.attrgetter(*PROMPT_OPTIONS, "use_cache")
            hosts.agree(
                prompts=[request.prompt for request in requests],
                options=[(request.seed, options_of(request.options)) for request in requests],
                capture=options.capture,
                logits_processor=bool(options.processor),
            )

    def chunks(self, streaming: bool = True) -> Generator[Chunk, None, None]:
        """Unless `streaming`, there may be no more than each prompt's last chunk."""
        loop = self._engine.loop
        with self._open() as note:
            if not self._options.use_cache:
                yield from map(note, self._uncached())
            elif self._unfinished:
                call = self._prepare(streaming)
                try:
                    loop.submit(call)
                    while self._unfinished:
                        yield from map(note, loop.wait(call.take_chunks))
                finally:
                    loop.cancel(call)

    async def async_chunks(self, streaming: bool = True) -> AsyncGenerator[Chunk, None]:
        loop = self._engine.loop
        with self._open() as note:
            if not self._options.use_cache:
                chunks = self._uncached()
                while chunk := await _off_the_event_loop(lambda: next(chunks, None)):
                    yield note(chunk)
            elif self._unfinished:
                call = await _off_the_event_loop(lambda: self._prepare(streaming))
                try:
                    loop.submit(call)
                    while self._unfinished:
                        for chunk in await loop.wait_async(call.take_chunks):
                            yield note(chunk)
                finally:
                    loop.cancel(call)

    @property
    def _counts_tokens(self) -> bool:
        """A bar counts prompts, unless there is only one."""
        return self._options.progress and len(self._requests) == 1

    @contextlib.contextmanager
    def _open(self) -> Iterator[Callable[[Chunk], Chunk]]:
        """Gives a function through which every chunk must pass."""
        total, unit = len(self._requests), "prompt"
        if self._counts_tokens:
            total, unit = self._requests[0].end - len(self._requests[0].prompt), "token"

        def note(chunk: Chunk) -> Chunk:
            done = chunk.completion
            advance(len(chunk.tokens) if self._counts_tokens else done is not None)
            self._unfinished -= done is not None
            if done and done.finish_reason == "length" and chunk.index in self._cut:
                self._cut.clear()  # one warning for a call, however many prompts it has
                self._engine.input_processor.warn_of_cut(stacklevel=3)
            return chunk

        open_rows = self._engine.open_rows
        try:
            open_rows[id(self)] = self._batch_key, len(self._requests)
            with progress_bar(self._options.progress, total, unit) as advance:
                yield note
        finally:
            open_rows.pop(id(self), None)

    def _uncached(self) -> Iterator[Chunk]:
        return uncached.generate(
            self._turns, self._requests, self._recipe, self._engine.input_processor
        )

    def _prepare(self, streaming: bool) -> Call:
        """Compiles all that its rows can need, alone or among the rows of the calls now open.

        A later call does the same for the larger batch. So none waits once it has begun.
        """
        engine, snapshot, recipe = self._engine, self._turns.snapshot, self._recipe
        rows = sum(n for key, n in engine.open_rows.copy().values() if key == self._batch_key)
        agreed_rows = hosts.from_first(lambda: max(rows, 1))
        hooks = recipe.hooks
        sizes = engine.shapes.sizes_for(self._requests, agreed_rows, bool(hooks or recipe.capture))
        own = engine.runner.compile(engine.programs, snapshot, recipe, sizes)
        guesser = engine.guesser.compile(recipe, sizes) if engine.guesser else StepPrograms({}, {})
        queue = Queue(
            key=self._batch_key,
            salt=repr((snapshot.version, hooks.identity)).encode(),
            budget=max(own.forward),
        )
        queue.waiting.extend(
            Row(
                request,
                queue,
                hooks.params(request.index),
                hooks.salt(request.index) + request.options.cache_salt.encode(),
            )
            for request in self._requests
        )
        programs = CallPrograms(own, guesser)
        return Call(queue, programs, engine.input_processor, streaming or self._counts_tokens)


async def _off_the_event_loop(work: Callable[[], Result]) -> Result:
    # Several processes must begin their calls in one order, which threads would not keep.
    return work() if hosts.count() > 1 else await asyncio.to_thread(work)
