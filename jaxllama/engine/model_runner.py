"""Owns one model's KV cache on the devices. Turns a scheduled step into arrays, and launches it."""

import collections
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllama.distributed import sharding
from jaxllama.engine import step as functions
from jaxllama.engine.input_batch import (
    BatchShape,
    DraftTokens,
    Draws,
    PersistentBatch,
    build_batch,
    build_sampling_metadata,
)
from jaxllama.engine.programs import Computation, Program, ProgramCache, Snapshot
from jaxllama.engine.request import Row
from jaxllama.engine.scheduler import SchedulerOutput
from jaxllama.engine.shapes import Shapes, Sizes
from jaxllama.hooks.activation_hooks import TracedHooks
from jaxllama.lora.slots import LoraLayout, LoraSlots
from jaxllama.model import PAGE_SIZE, KVCache, Transformer, kv_cache_allocator, pages_for
from jaxllama.model.batched_lora import LoraArrays
from jaxllama.sampling.sampler import (
    LogitAdjustments,
    SamplerConfig,
    SamplerOutput,
    SamplingMetadata,
)

FillBitmasks = Callable[[Row, np.ndarray], None]  # writes a mask for each of a row's samples


class StepConfig(NamedTuple):
    """What is compiled into a step, beside its shapes."""

    sampler: SamplerConfig
    hooks: TracedHooks = TracedHooks()
    capture: tuple[str, ...] = ()
    loras: LoraLayout | None = None


@dataclasses.dataclass(frozen=True)
class StepPrograms:
    """The compiled programs for one `StepConfig` and one version of the weights, by size."""

    forward: Mapping[int, Program] = dataclasses.field(default_factory=dict)
    sample: Mapping[int, Program] = dataclasses.field(default_factory=dict)
    hook_params: Sequence[jax.ShapeDtypeStruct] = ()  # that `forward` takes for each row
    lora_slots: LoraSlots | None = None  # that they run on, if they take named adapters

    @property
    def compile_s(self) -> float:
        return sum(program.compile_s for program in (*self.forward.values(), *self.sample.values()))

    def has(self, sizes: Sizes) -> bool:
        return self.forward.keys() >= {*sizes.tokens} and self.sample.keys() >= {*sizes.samples}

    def __or__(self, other: "StepPrograms") -> "StepPrograms":
        forward, sample = {**self.forward, **other.forward}, {**self.sample, **other.sample}
        return dataclasses.replace(other, forward=forward, sample=sample)


@dataclasses.dataclass
class PendingOutput:
    """A launched step's outputs, which the device may still be working on."""

    wait_on: jax.Array  # any of them, to wait on
    programs: StepPrograms
    draft_tokens: DraftTokens
    draws: Draws
    captured: functions.Activations
    loras: LoraArrays | None
    sampled: SamplerOutput | None = None  # None until the sampler is launched, if it is at all
    first_sample: Mapping[Row, int] = dataclasses.field(default_factory=dict)  # a row's index in it


class ModelRunnerOutput:
    """A step's samples on the host. Making it waits for them. Few rows want the larger parts."""

    def __init__(self, sampled: SamplerOutput, captured: Mapping[str, Any], replicas: int) -> None:
        self._sampled, self._replicas = sampled, replicas
        self.captured = {site: np.asarray(values) for site, values in captured.items()}
        self.tokens: list[int] = np.asarray(sampled.token).tolist()
        self.logprobs: list[float] = np.asarray(sampled.logprob).tolist()
        self.arrived_at = time.perf_counter()

    @functools.cached_property
    def top(self) -> list[np.ndarray]:
        """The best tokens' log-probabilities, and their ids."""
        return [np.asarray(part) for part in self._sampled.top or ()]

    @functools.cached_property
    def full(self) -> np.ndarray:
        return np.asarray(self._sampled.full)

    def activations(self, index: int) -> dict[str, np.ndarray]:
        """A replica may have captured more positions than it sampled."""
        replica, own = divmod(index, len(self.tokens) // self._replicas)
        return {
            site: values[replica * len(values) // self._replicas + own].copy()
            for site, values in self.captured.items()
        }


class ModelRunner:
    """Only the engine's thread launches steps. Any thread may compile them."""

    def __init__(self, model: Transformer, shapes: Shapes, cache_layers: int = 0) -> None:
        self.shapes = shapes
        self.kv_cache: KVCache | None = None  # the KV cache, once a step has needed it
        self._carry: functions.Carry | None = None
        self._no_adjustments: dict[int, LogitAdjustments] = {}  # on the devices, by size
        self._mesh, self._vocab_size = model.backend.mesh, model.config.vocab_size
        self._replicas, self._multi_steps = shapes.scheduler.replicas, shapes.scheduler.multi_steps
        self._most_samples = shapes.every_size.samples[-1]
        rows, pages = shapes.scheduler.max_rows, pages_for(shapes.max_seq_len)
        self._batch = PersistentBatch(rows, pages, self._most_samples, self._vocab_size)
        self._new_kv_cache = kv_cache_allocator(
            model.config, model.backend, shapes.scheduler.pages, cache_layers
        )
        self.kv_cache_shape = self._new_kv_cache.eval_shape()
        self.cache_layers = len(self.kv_cache_shape)

        def array(rows: int, *rest: int, dtype: Any = np.int32) -> Any:
            split = sharding.placed(self._mesh, "batch")
            return jax.ShapeDtypeStruct((self._replicas * rows, *rest), dtype, sharding=split)

        self._carry_shape = functions.Carry(
            ids=array(shapes.scheduler.pages, PAGE_SIZE),
            states=array(self._most_samples, model.config.dim, dtype=np.float32),
            lengths=array(self._most_samples),
            tables=array(self._most_samples, pages),
            tokens=array(self._most_samples),
            adapter_ids=array(self._most_samples),
        )

    def execute_model(
        self, step: SchedulerOutput, programs: StepPrograms, draft_tokens: DraftTokens
    ) -> PendingOutput:
        """Launches the step, without waiting for the one before it.

        One that needs bitmasks must be finished with `sample_tokens`.
        """
        self._allocate()
        is_multi_step = step.is_single_decode and self._multi_steps > 1 and 1 in programs.forward
        size = 1 if is_multi_step else self.shapes.size_of(step, programs.forward)
        loras = programs.lora_slots.activate(step.adapters) if programs.lora_slots else None
        shape = self._batch_shape(size, programs.hook_params, bool(loras))
        batch, draws = self._batch.prepare(step, shape, draft_tokens)

        inputs: tuple[Any, ...]
        if is_multi_step:
            sampling, first_sample = self._sampling_metadata(draws, 1)
            first_sample = {row: i * self._multi_steps for row, i in first_sample.items()}
            steps = [sum(1 + s.extra_steps for s in own) for own in step.by_replica]
            batch = batch._replace(logits_indices=None, sampling=sampling)
            inputs = batch, np.array(steps, np.int32)
        else:
            sampling, first_sample = None, {}
            if size in self.shapes.fused:
                sampling, first_sample = self._sampling_metadata(draws, size)
            inputs = (batch._replace(sampling=sampling),)
        state = self.kv_cache, self._carry
        state, (output, captured) = programs.forward[size](state, *inputs, loras=loras)
        self.kv_cache, self._carry = state

        wait_on = output.token if sampling else output
        pending = PendingOutput(wait_on, programs, draft_tokens, draws, captured, loras)
        if sampling:
            _start_transfer(pending, output, first_sample)
        elif any(draws.rows) and not step.needs_bitmasks:
            self.sample_tokens(pending)
        return pending

    def sample_tokens(self, pending: PendingOutput, fill: FillBitmasks | None = None) -> None:
        """Launches the second half of a step: logits, and the sampler."""
        needed = max(map(len, pending.draws.rows))
        size = min(size for size in pending.programs.sample if size >= needed)
        sampling, first_sample = self._sampling_metadata(pending.draws, size, fill)
        program = pending.programs.sample[size]
        self._carry, sampled = program(self._carry, sampling, loras=pending.loras)
        _start_transfer(pending, sampled, first_sample)

    def execute_on_cache(
        self, program: Program, *inputs: Any, loras: LoraArrays | None = None
    ) -> Any:
        """Launches a step that samples nothing, and whose only state is the KV cache."""
        self._allocate()
        self.kv_cache, outputs = program(self.kv_cache, *inputs, loras=loras)
        return outputs

    def free(self) -> None:
        self.kv_cache, self._carry = None, None
        self.forget_rows()

    def forget_rows(self) -> None:
        self._batch.keep_only([])

    def compile(
        self, cache: ProgramCache, snapshot: Snapshot, config: StepConfig, sizes: Sizes
    ) -> StepPrograms:
        """The programs for `sizes`, and any others that earlier calls have left."""
        # Each of a server's requests asks this, and looking every size up takes milliseconds.
        is_plain = not (config.hooks.identity or config.capture or config.sampler.processor)
        known = snapshot.plain_programs.get((self.shapes, config)) if is_plain else None
        if known and known.has(sizes):
            return known
        every = self.shapes.every_size
        forward = {size: self.forward_computation(size, config) for size in every.tokens}
        sample = {size: self.sample_computation(size, config) for size in every.samples}
        wanted = [*map(forward.__getitem__, sizes.tokens), *map(sample.__getitem__, sizes.samples)]
        compiled = cache.compile(snapshot, wanted)

        def found(computations: Mapping[int, Computation]) -> dict[int, Program]:
            return {n: p for n, each in computations.items() if (p := cache.find(snapshot, each))}

        left = StepPrograms(found(forward), found(sample), config.hooks.param_shapes)
        if is_plain:
            snapshot.plain_programs[self.shapes, config] = left
        own = iter(compiled)
        return left | StepPrograms(
            {size: next(own) for size in sizes.tokens},
            {size: next(own) for size in sizes.samples},
            left.hook_params,
        )

    def forward_computation(self, tokens: int, config: StepConfig) -> Computation:
        """What `execute_model` launches for this many tokens, with inputs that are all padding."""
        no_rows, hooks = [()] * self._replicas, config.hooks
        batch = build_batch(
            no_rows, self._batch_shape(tokens, hooks.param_shapes, bool(config.loras))
        )
        state, static = (self.kv_cache_shape, self._carry_shape), {"capture": config.capture}
        sampled: dict[str, Any] = {**static, "config": config.sampler}
        computation = functools.partial(
            Computation, state=state, hooks=hooks.bound, loras=config.loras
        )
        if tokens == 1 and self._multi_steps > 1:
            steps = np.zeros(self._replicas, np.int32)
            inputs = batch._replace(sampling=self._unused_metadata(1)), steps
            sampled["most_steps"] = self._multi_steps
            return computation(functions.multi_step_decode, inputs=inputs, static=sampled)
        no_indices: Any = np.zeros(self._replicas * self._most_samples, np.int32)
        batch = batch._replace(logits_indices=no_indices)
        if tokens in self.shapes.fused:
            batch = batch._replace(sampling=self._unused_metadata(tokens))
            return computation(functions.decode, inputs=(batch,), static=sampled)
        return computation(functions.forward, inputs=(batch,), static=static)

    def sample_computation(self, samples: int, config: StepConfig) -> Computation:
        inputs, static = (self._unused_metadata(samples),), {"config": config.sampler}
        return Computation(
            functions.sample, self._carry_shape, inputs, static, head_only=True, loras=config.loras
        )

    def _allocate(self) -> None:
        if self.kv_cache is None:
            self._carry = jax.tree.map(
                lambda like: sharding.from_host(np.zeros(like.shape, like.dtype), like.sharding),
                self._carry_shape,
            )
            self.kv_cache = self._new_kv_cache()

    def _batch_shape(self, tokens: int, hook_params: Sequence[Any], adapters: bool) -> BatchShape:
        rows = min(tokens, self.shapes.scheduler.rows_per_replica)
        return BatchShape(tokens, rows, pages_for(self.shapes.max_seq_len), hook_params, adapters)

    def _sampling_metadata(
        self, draws: Draws, size: int, fill: FillBitmasks | None = None
    ) -> tuple[SamplingMetadata, dict[Row, int]]:
        """For up to `size` samples in each replica, and the index of each row's first."""
        size = min(size, self._most_samples)
        if size not in self._no_adjustments:
            place = functools.partial(sharding.from_host, target=sharding.placed(self._mesh))
            self._no_adjustments[size] = jax.tree.map(
                place, self._unused_metadata(size).adjustments
            )
        zeros = self._no_adjustments[size]
        metadata = self._batch.sampling_metadata(draws, size, zeros, needs_bitmasks=bool(fill))
        first_sample: dict[Row, int] = {}
        for replica, own in enumerate(draws.rows):
            places = range(replica * size, replica * size + len(own))
            first_sample.update(zip(reversed(own), reversed(places), strict=True))
        if fill:
            for row, count in collections.Counter(itertools.chain(*draws.rows)).items():
                if row.needs_bitmask:
                    first = first_sample[row]
                    fill(row, metadata.adjustments.constrain(slice(first, first + count)))
        return metadata, first_sample

    def _unused_metadata(self, size: int) -> SamplingMetadata:
        count = self._replicas * min(size, self._most_samples)
        return build_sampling_metadata(None, count, self._vocab_size)


def _start_transfer(
    pending: PendingOutput, sampled: SamplerOutput, first_sample: Mapping[Row, int]
) -> None:
    jax.copy_to_host_async((sampled.token, sampled.logprob))
    pending.sampled, pending.first_sample = sampled, first_sample
