"""`generate` on the caller's side: it compiles, joins the batch and reads the results."""

import asyncio
import contextlib
import dataclasses
import operator
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxllama.distributed import hosts
from jaxllama.engine.call import SamplingCall
from jaxllama.engine.input_batch import (
    BatchRow,
    BatchShape,
    build_sampling_metadata,
    build_uncached_batch,
)
from jaxllama.engine.model_runner import ModelRunnerOutput, StepConfig, StepPrograms
from jaxllama.engine.programs import Computation, Snapshot
from jaxllama.engine.request import Request, RequestQueue, Row
from jaxllama.engine.step import decode_uncached
from jaxllama.errors import SettingError
from jaxllama.frontend.forward import check_causal
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.frontend.llm_engine import LLMEngine, with_hook_params
from jaxllama.frontend.output_processor import OutputProcessor
from jaxllama.frontend.outputs import Chunk
from jaxllama.hooks.activation_hooks import CallLengths
from jaxllama.hooks.sites import PATTERN, checked_sites
from jaxllama.hooks.tracing import trace_processor
from jaxllama.sampling.options import PROMPT_OPTIONS, Options
from jaxllama.sampling.sampler import SamplerConfig, top_logprobs_size

Result = TypeVar("Result")
Update = tuple[OutputProcessor, int, bool]  # a row's, with the arguments for its next `chunk`

# Of a call that does not stream. Its rows might all end at once, and are detokenized meanwhile.
_CHUNK_STEPS = 32


class Generation:
    """Takes the weights and hooks as they are now, and generates as it is iterated, once.

    Options of the whole call come from `options`, and those of each prompt from its request.
    """

    def __init__(self, engine: LLMEngine, prompts: list[Any], options: Options) -> None:
        engine.programs.check_open()
        adapters = engine.adapters
        adapters.check_name(options.adapter_name)
        inputs = dataclasses.replace(engine.input_processor, adapter_defaults=adapters.defaults)
        requests = inputs.requests(prompts, options)
        processor, snapshot = None, engine.programs.snapshot()
        requests = adapters.assign(requests, [r.options.adapter_name for r in requests], snapshot)
        # Calls with no adapter take the same programs, so that they share steps with the others.
        slots = adapters.slots
        self._slots = slots if slots and not snapshot.named_adapter_refusal else None
        capture = () if options.capture is None else _captured_sites(options.capture, snapshot)
        use_cache = options.use_cache and snapshot.cache_layers is not None
        if options.logits_processor is not None:
            with engine.programs.guard.tracing():
                processor = trace_processor(
                    options.logits_processor, inputs.config.vocab_size, inputs.max_seq_len
                )
        longest = max((request.end for request in requests), default=0)
        lengths = CallLengths([len(r.prompt) for r in requests], longest, not use_cache)
        hooks = engine.trace_hooks(options.hooks, lengths, snapshot)
        top = max((request.options.top_logprobs for request in requests), default=0)
        sampler = SamplerConfig(
            n_tokens=inputs.n_tokens,
            eos_ids=inputs.eos_ids,
            max_seq_len=inputs.max_seq_len,
            top_logprobs=top_logprobs_size(top, inputs.config.vocab_size),
            full_logprobs=any(request.options.full_logprobs for request in requests),
            processor=processor,
        )
        self._engine, self._requests = engine, with_hook_params(requests, hooks)
        self._snapshot = snapshot
        loras = self._slots.layout if self._slots else None
        self._config = StepConfig(sampler, hooks, capture, loras)
        self._use_cache, self._progress = use_cache, options.progress
        if hosts.count() > 1:
            options_of = operator.attrgetter(*PROMPT_OPTIONS, "use_cache")
            hosts.agree(
                prompts=[request.prompt for request in requests],
                options=[(request.seed, options_of(request.options)) for request in requests],
                capture=capture,
                logits_processor=bool(processor),
            )

    def chunks(self, streaming: bool = True) -> Generator[Chunk, None, None]:
        """Unless `streaming`, a chunk may have many tokens."""
        with self._open() as report:
            if not self._use_cache:
                yield from map(report, self._uncached_chunks())
            elif self._requests:
                call = self._call(streaming, runs_ahead=not streaming)
                with contextlib.closing(self._engine.outputs(call)) as updates:
                    for processor, end, is_last in updates:
                        yield report(processor.chunk(end, is_last))

    async def async_chunks(self, streaming: bool = True) -> AsyncGenerator[Chunk, None]:
        with self._open() as report:
            if not self._use_cache:
                uncached = self._uncached_chunks()
                while chunk := await _off_the_event_loop(lambda: next(uncached, None)):
                    yield report(chunk)
            elif self._requests:
                # An event loop with hundreds of streams takes several steps to go round them.
                call = await _off_the_event_loop(lambda: self._call(streaming, runs_ahead=True))
                async with contextlib.aclosing(self._engine.async_outputs(call)) as updates:
                    async for processor, end, is_last in updates:
                        yield report(processor.chunk(end, is_last))

    @property
    def _batch_key(self) -> tuple[int, StepConfig]:
        return self._snapshot.version, self._config

    @property
    def _counts_tokens(self) -> bool:
        """A progress bar counts prompts, unless there is only one."""
        return self._progress and len(self._requests) == 1

    @contextlib.contextmanager
    def _open(self) -> Iterator[Callable[[Chunk], Chunk]]:
        """Gives a function that shows progress and warnings for each chunk."""
        requests, engine = self._requests, self._engine
        total, unit = len(requests), "prompt"
        if self._counts_tokens:
            total, unit = requests[0].end - len(requests[0].prompt), "token"
        may_be_cut = {request.index for request in requests if request.cut_by_context}

        def report(chunk: Chunk) -> Chunk:
            done = chunk.completion
            advance(len(chunk.tokens) if self._counts_tokens else done is not None)
            if done and done.finish_reason == "length" and chunk.index in may_be_cut:
                may_be_cut.clear()  # one warning for a call, however many prompts it has
                engine.input_processor.warn_of_cut(stacklevel=3)
            return chunk

        with (
            engine.open_call(self._snapshot, self._batch_key, len(requests)),
            engine.progress_bar(self._progress, total, unit) as advance,
        ):
            yield report

    def _call(self, streaming: bool, runs_ahead: bool) -> "GenerationCall":
        """Compiles all that its rows can need, alone or among the rows of the calls now open.

        A later call does the same for the larger batch. So none waits once it has begun.
        """
        engine, config = self._engine, self._config
        agreed_rows = hosts.from_first(lambda: max(engine.open_rows(self._batch_key), 1))
        minimal = bool(config.hooks.identity or config.capture)
        sizes = engine.shapes.sizes_for(self._requests, agreed_rows, minimal)
        programs = engine.runner.compile(engine.programs, self._snapshot, config, sizes)
        programs = dataclasses.replace(programs, lora_slots=self._slots)
        draft = engine.proposer.compile(config, sizes) if engine.proposer else StepPrograms()
        salt = repr((self._snapshot.version, config.hooks.identity)).encode()
        queue = RequestQueue(self._batch_key, salt, engine.shapes.budget(programs.forward))
        queue.multi_step = 1 in programs.forward
        requests = self._requests
        if config.loras:
            queue.max_loras = config.loras.slots
            # Rows start in order, so one that waits for a slot would hold back all that follow it.
            if len({request.adapter for request in requests} - {None}) > queue.max_loras:
                requests = sorted(requests, key=lambda request: request.adapter_id)
        streaming = streaming or self._counts_tokens
        call = GenerationCall(queue, requests, programs, draft, engine.input_processor, streaming)
        call.runs_ahead = runs_ahead and hosts.count() == 1
        return call

    def _uncached_chunks(self) -> Iterator[Chunk]:
        """`use_cache=False`: a pass over the whole row for each token, as a check on the cache."""
        engine, inputs = self._engine, self._engine.input_processor
        sampler, hooks, capture, _ = self._config
        replicas = engine.shapes.scheduler.replicas  # of which only the first counts
        check_causal(engine, self._snapshot)

        def computation(request: Request, tokens: list[int], matcher: Any = None) -> Computation:
            width = hooks.width(len(tokens))
            loras = request.adapter.slots.layout if request.adapter else None
            shape = BatchShape(width, 1, 0, hooks.param_shapes, bool(loras))
            batch = build_uncached_batch([BatchRow(request, tokens)] * replicas, replicas, shape)
            sampling = build_sampling_metadata(request, replicas, inputs.config.vocab_size)
            if matcher:
                matcher.fill_bitmasks(sampling.adjustments.constrain(slice(None))[:1])
            static = {"config": sampler, "capture": capture}
            batch, bound = batch._replace(sampling=sampling), hooks.for_width(width)
            return Computation(decode_uncached, None, (batch,), static, hooks=bound, loras=loras)

        # Where each length has a program of its own, few may ever be reached.
        ahead = () if hooks.for_length else self._requests
        widths = sorted({hooks.width(n) for r in ahead for n in range(len(r.prompt), r.end)})
        kinds = {bool(request.adapter): request for request in ahead}.values()
        examples = [computation(request, [0] * width) for request in kinds for width in widths]
        compile_s = sum(
            each.compile_s for each in engine.programs.compile(self._snapshot, examples)
        )

        began = time.perf_counter()
        for request in self._requests:
            row, is_last = Row(request, RequestQueue(None, b"", 0)), False
            processor = OutputProcessor(row, inputs, began, compile_s)
            samples = processor.samples
            while not is_last:
                step = computation(request, request.prompt + samples.tokens, samples.matcher)
                _, (sampled, captured) = engine.run(self._snapshot, step, request.adapter)
                is_last = processor.extend(ModelRunnerOutput(sampled, captured, replicas), range(1))
                yield processor.chunk(len(samples.tokens), is_last)


class GenerationCall(SamplingCall[Update]):
    """The engine's thread hands each row's tokens to its `OutputProcessor` through this."""

    def __init__(
        self,
        queue: RequestQueue,
        requests: Sequence[Request],
        programs: StepPrograms,
        draft_programs: StepPrograms,
        input_processor: InputProcessor,
        streaming: bool,
    ) -> None:
        super().__init__(queue, requests)
        self.programs, self.draft_programs = programs, draft_programs
        self._inputs, self._streaming = input_processor, streaming
        self._processors: dict[Row, OutputProcessor] = {}
        self._began, self._steps = time.perf_counter(), 1

    def end_step(self) -> None:
        super().end_step()
        self._steps += 1

    def take_outputs(self) -> tuple[list[Update], bool] | None:
        """A reader that the engine has run ahead of catches up, with one chunk for each row."""
        if self.runs_ahead and len(self.unread) > 1:
            self.unread = list({update[0]: update for update in self.unread}.values())
        return super().take_outputs()

    def start_row(self, row: Row) -> None:
        if row not in self._processors:
            compile_s = self.programs.compile_s + self.draft_programs.compile_s
            self._processors[row] = OutputProcessor(row, self._inputs, self._began, compile_s)

    def fill_bitmasks(self, row: Row, draft_tokens: Sequence[int], masks: np.ndarray) -> None:
        matcher = self._processors[row].samples.matcher
        assert matcher is not None
        matcher.fill_bitmasks(masks, draft_tokens)

    def process_samples(self, row: Row, output: ModelRunnerOutput, indices: range) -> bool:
        processor = self._processors[row]
        if processor.can_be_slow:
            with self.timing_host_work():
                is_last = processor.extend(output, indices)
            if matcher := processor.samples.matcher:
                row.masked_from = row.prompt_length + matcher.masked_from
        else:
            is_last = processor.extend(output, indices)
        if is_last or self._streaming or self._steps % _CHUNK_STEPS == 0:
            self.unread.append((processor, len(processor.samples.tokens), is_last))
        if is_last:
            del self._processors[row]
        return is_last


def _captured_sites(given: Any, snapshot: Snapshot) -> tuple[str, ...]:
    sites = checked_sites(given, snapshot.site_shapes)
    if patterns := [site for site in sites if site.endswith(PATTERN)]:
        raise SettingError(
            f"{patterns[0]!r} cannot be captured while generating, because attention's kernels "
            "never hold it. Read it with llm.activations."
        )
    return sites


async def _off_the_event_loop(work: Callable[[], Result]) -> Result:
    # Several processes must begin their calls in one order, which threads would not keep.
    return work() if hosts.count() > 1 else await asyncio.to_thread(work)
