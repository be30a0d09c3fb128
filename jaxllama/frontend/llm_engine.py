"""The engine as its callers see it: one for a model's life, shared by every thread and task."""

import contextlib
import contextvars
import dataclasses
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from jaxllama.distributed import hosts
from jaxllama.engine.call import Call
from jaxllama.engine.core import EngineCore
from jaxllama.engine.loop import EngineLoop
from jaxllama.engine.model_runner import ModelRunner
from jaxllama.engine.programs import Computation, ProgramCache, Snapshot
from jaxllama.engine.request import Request
from jaxllama.engine.shapes import Shapes
from jaxllama.engine.speculation import DraftModelProposer, NgramProposer, Proposer
from jaxllama.errors import SettingError
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.frontend.named_adapters import NamedAdapters
from jaxllama.hooks.activation_hooks import CallLengths, TracedHooks, trace_hooks
from jaxllama.lora.slots import LoraLayout, NamedAdapter
from jaxllama.model import PAGE_SIZE, Transformer, pages_for
from jaxllama.ops import memory
from jaxllama.utils.cancellation import check_cancelled

Output = TypeVar("Output")


class Stats(NamedTuple):
    running_rows: int
    cache_pages: int
    cache_pages_held: int
    compile_s: float  # that calls have waited for programs to compile, or load from JAX's cache


class LLMEngine:
    def __init__(
        self,
        model: Transformer,
        input_processor: InputProcessor,
        *,
        max_batch_size: int,
        cache_tokens: int,
        max_loras: int,
        draft: Transformer | NgramProposer | None,
        base_sampling: dict[str, Any],
    ) -> None:
        self.input_processor = input_processor
        self.stated_sampling = input_processor.defaults.stated
        self.base_sampling = base_sampling  # what is stated without any adapter
        self.programs = ProgramCache(model)
        self.adapters = NamedAdapters(LoraLayout(model.config, model.backend, max_loras))
        self.shapes = Shapes.of(
            model,
            max_seq_len=input_processor.max_seq_len,
            max_batch_size=max_batch_size,
            cache_tokens=cache_tokens,
            speculative=draft is not None,
        )
        self.runner = ModelRunner(model, self.shapes)
        self.proposer: Proposer | None = (
            DraftModelProposer(draft, model, self.shapes)
            if isinstance(draft, Transformer)
            else draft
        )
        self._open_calls: dict[object, tuple[Hashable, int]] = {}  # each one's batch key and rows
        self._resizing = threading.Lock()
        core = EngineCore(self.runner, self.proposer, model.backend.extra_token_cost)
        self.loop = EngineLoop(core)
        # The loop does not refer to the engine, so dropping a model ends its thread. So does exit.
        self._stop_loop = weakref.finalize(self, self.loop.stop)

    def __str__(self) -> str:
        config, backend = self.input_processor.config, self.programs.model.backend
        mesh = ",".join(f"{axis}={size}" for axis, size in backend.mesh.shape.items())
        device = backend.mesh.local_devices[0].device_kind
        return f"{config.n_params:,} parameters in {backend.dtype} on the mesh {mesh} ({device})"

    @contextlib.contextmanager
    def open_call(
        self, snapshot: Snapshot, batch_key: Hashable = None, rows: int = 0
    ) -> Iterator[None]:
        """Around a call that uses the KV cache, from before it compiles for that cache's size."""
        if (snapshot.cache_layers or 0) > self.runner.cache_layers:
            self._add_cache_layers(snapshot.cache_layers or 0)
        name = object()
        try:
            # A resize that begins after this sees the call, so only one under way is waited for.
            # Holding its lock here would let Ctrl-C leave it held.
            self._open_calls[name] = batch_key, rows
            while self._resizing.locked():
                time.sleep(0.001)
            yield
        finally:
            self._open_calls.pop(name, None)  # with no lock: the garbage collector may get here

    @property
    def is_idle(self) -> bool:
        return not self._open_calls

    def open_rows(self, batch_key: Hashable) -> int:
        """Of the open calls that would share steps, whose programs must fit them all."""
        return sum(rows for key, rows in self._open_calls.copy().values() if key == batch_key)

    def free_cache(self) -> bool:
        """Frees the KV cache until a step needs it again. False, and nothing, if a call is open."""
        return self._replace_cache(self.runner, self.proposer)

    def resize_cache(self, cache_tokens: int, layers: int = 0) -> bool:
        """`free_cache`, with a new size that steps are compiled for again.

        Requests that are already checked must still fit it.
        """
        shapes = self.shapes.with_cache_tokens(cache_tokens)
        proposer = self.proposer and self.proposer.with_shapes(shapes)
        runner = ModelRunner(self.programs.model, shapes, max(layers, self.runner.cache_layers))
        return self._replace_cache(runner, proposer)

    def _add_cache_layers(self, layers: int) -> None:
        """For a model whose edits have it call attention more often."""
        config = self.shapes.scheduler
        pages = config.pages
        if memory.is_gpu(self.programs.model.backend.mesh):  # where it must keep to its memory
            fitting = pages * self.runner.cache_layers // layers
            pages = max(fitting, min(pages, pages_for(self.shapes.max_seq_len)))
        self.resize_cache(pages * PAGE_SIZE * config.replicas, layers)
        if self.runner.cache_layers < layers:  # or another thread has just done it
            raise SettingError(
                f"The model now has {layers} layers of attention, and its KV cache cannot grow "
                "while another call is open. Finish or close that call first."
            )

    def _replace_cache(self, runner: ModelRunner, proposer: Proposer | None) -> bool:
        self.programs.check_open()
        with self._resizing:
            if not all(hosts.gather(self.is_idle)):
                return False
            core = self.loop.core
            if is_idle := self.loop.run(lambda: core.free_idle_cache(runner, proposer)):
                self.shapes, self.runner, self.proposer = runner.shapes, runner, proposer
            return is_idle

    def outputs(self, call: Call[Output]) -> Generator[Output, None, None]:
        """Gives the call to the scheduler, and its outputs as they come. Closing it aborts it."""
        is_done, context = not call.unfinished, contextvars.copy_context()

        def poll() -> tuple[list[Output], bool] | None:
            context.run(check_cancelled)  # after every step, on the engine's thread
            return call.take_outputs()

        try:
            if not is_done:
                self.loop.submit(call)
            while not is_done:
                outputs, is_done = self.loop.wait(poll)
                yield from outputs
        finally:
            self.loop.cancel(call)

    async def async_outputs(self, call: Call[Output]) -> AsyncGenerator[Output, None]:
        is_done = False
        try:
            self.loop.submit(call)
            while not is_done:
                outputs, is_done = await self.loop.wait_async(call.take_outputs)
                for output in outputs:
                    yield output
        finally:
            self.loop.cancel(call)

    def ordered_outputs(self, call: Call[tuple[int, Output]]) -> Iterator[Output]:
        """For a call that numbers its outputs from 0, and whose requests finish in any order."""
        ready: dict[int, Output] = {}
        wanted = 0
        for number, output in self.outputs(call):
            ready[number] = output
            while wanted in ready:
                yield ready.pop(wanted)
                wanted += 1

    def run(
        self, snapshot: Snapshot, computation: Computation, adapter: NamedAdapter | None = None
    ) -> tuple[Any, Any]:
        """Runs a program that needs no KV cache between two steps, for its state and outputs.

        `adapter` is that of all its rows.
        """
        check_cancelled()
        (program,) = self.programs.compile(snapshot, [computation])

        def launch() -> tuple[Any, Any]:
            loras = adapter.slots.activate([adapter]) if adapter else None
            outputs = program(computation.state, *computation.inputs, loras=loras)
            return jax.block_until_ready(outputs)

        return self.loop.run(launch)

    def trace_hooks(self, hooks: Any, lengths: CallLengths, snapshot: Snapshot) -> TracedHooks:
        if hooks is None:
            hosts.agree(hooks=[])
            return TracedHooks()
        return trace_hooks(
            hooks, lengths, snapshot.site_shapes, snapshot.model.backend.mesh, self.programs.guard
        )

    @contextlib.contextmanager
    def progress_bar(self, shown: bool, total: int, unit: str) -> Iterator[Callable[[int], Any]]:
        """Gives the function that advances it. Only the first process shows it."""
        if not shown or hosts.index() > 0:
            yield lambda _: None
            return
        from tqdm import tqdm

        with tqdm(total=total, unit=unit) as bar:
            yield bar.update

    def stats(self) -> Stats:
        """It reads only lengths, which is safe beside the engine's thread."""
        scheduler = self.loop.core.scheduler
        pages = scheduler.config.pages * scheduler.config.replicas
        free = sum(pool.num_free for pool in scheduler.kv_cache_manager.block_pools)
        return Stats(len(scheduler.running), pages, pages - free, self.programs.compile_s)

    def close(self) -> None:
        self._stop_loop()
        self.adapters = NamedAdapters(self.adapters.layout)
        self.programs.close()
        if isinstance(self.proposer, DraftModelProposer):
            self.proposer.programs.close()


def with_hook_params(requests: Sequence[Request], hooks: TracedHooks) -> list[Request]:
    """Gives each request its own part of the `per_prompt` hooks' parameters."""
    if not hooks.tables:
        return list(requests)
    return [
        dataclasses.replace(r, hook_params=hooks.params(r.index), salt=r.salt + hooks.salt(r.index))
        for r in requests
    ]
