"""The cache that all calls share, and the turns that they take with it."""

import contextlib
import threading
import warnings
from collections.abc import Generator, Iterator

import jax

from jaxllama.decode.options import Options
from jaxllama.decode.pages import Pages
from jaxllama.decode.programs import Programs, Snapshot
from jaxllama.decode.prompts import PromptReader, Request
from jaxllama.decode.results import Chunk
from jaxllama.decode.scheduler import Scheduler
from jaxllama.decode.shapes import bucket
from jaxllama.decode.step import Recipe
from jaxllama.decode.traced import trace_hooks, trace_processor
from jaxllama.model import PAGE_SIZE, Pool, Transformer, new_pool


class Engine:
    """A call holds the lock for one turn, never while its caller has control. So calls from two
    threads, and a call made while a stream is open, take turns."""

    def __init__(
        self, model: Transformer, reader: PromptReader, max_batch_size: int, cache_tokens: int
    ) -> None:
        self.reader, self.max_batch_size = reader, max_batch_size
        self.programs = Programs(model)
        self.n_pages = -(-cache_tokens // PAGE_SIZE)
        self.pages = Pages(self.n_pages)
        self.pool: Pool | None = None  # allocated by the first call that needs it
        self._lock = threading.Lock()
        self._calls: list[Scheduler] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[Snapshot]:
        """The devices, for work that does not touch the shared cache."""
        with self._lock:
            yield self.programs.snapshot()

    def stream(self, requests: list[Request], options: Options) -> Generator[Chunk, None, None]:
        """Checks everything now, and generates as it is iterated."""
        config = self.reader.config
        top = max((request.options.top_logprobs for request in requests), default=0)
        recipe = Recipe(
            n_tokens=self.reader.n_tokens,
            eos_ids=self.reader.eos_ids,
            top_logprobs=top and min(bucket(top), config.vocab_size),
            full_logprobs=any(request.options.full_logprobs for request in requests),
            processor=trace_processor(options.logits_processor, config, self.reader.max_seq_len),
            hooks=trace_hooks(options.hooks, config),
        )
        with self.running() as run:
            return self._chunks(run, requests, recipe, options.use_cache)

    def _chunks(
        self, run: Snapshot, requests: list[Request], recipe: Recipe, cached: bool
    ) -> Generator[Chunk, None, None]:
        call = Scheduler(self, run, requests, recipe, cached)
        cut = {request.index for request in requests if request.cut_by_context}
        try:
            while call.unfinished:
                for chunk in self._turn(call):
                    done = chunk.completion
                    if done and done.finish_reason == "length" and chunk.index in cut:
                        warnings.warn(
                            f"The output was cut short by the context of {self.reader.max_seq_len} "
                            "tokens. Shorten the prompt, or raise max_seq_len if the model allows.",
                            stacklevel=2,
                        )
                    yield chunk
        finally:
            # The garbage collector can run this in the middle of a turn, on any thread. If the
            # lock is taken, the next turn frees the pages.
            call.abandoned = True
            if self._lock.acquire(blocking=False):
                try:
                    self._drop_abandoned()
                finally:
                    self._lock.release()

    def _turn(self, call: Scheduler) -> list[Chunk]:
        with self._lock:
            self.programs.check_open()
            try:
                self._drop_abandoned()
                if call not in self._calls:
                    self._calls.append(call)
                if call.cached and self.pool is None:
                    self.pool = new_pool(self.reader.config, call.backend, self.n_pages)
                call.turn()
            except BaseException:
                # Ctrl-C can strike between any two lines, even with the pool donated and its
                # successor not yet kept. Nothing about the cache can be trusted.
                self._calls = [other for other in self._calls if other is not call]
                self._forget_cache()
                raise
            chunks, call.chunks = call.chunks, []
            return chunks

    def suspend_all(self, spare: Scheduler | None = None) -> None:
        for call in self._calls:
            if call is not spare:
                call.suspend()

    def _drop_abandoned(self) -> None:
        for call in [call for call in self._calls if call.abandoned]:
            self._calls.remove(call)
            call.suspend()

    def _forget_cache(self) -> None:
        self.suspend_all()
        self.pool, self.pages = None, Pages(self.n_pages)

    def close(self) -> None:
        with self._lock:
            jax.block_until_ready(self.pool)
            self._forget_cache()
            self.programs.close()
