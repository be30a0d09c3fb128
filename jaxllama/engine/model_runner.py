"""Owns one model's cache on the devices. Turns a plan into arrays, and launches its step."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllama.distributed import sharding
from jaxllama.engine import step
from jaxllama.engine.input_batch import Batch, Piece, pack
from jaxllama.engine.programs import Computation, Program, Programs, Snapshot
from jaxllama.engine.request import Row
from jaxllama.engine.sampling_metadata import FillMasks, LineMaker, Lines
from jaxllama.engine.scheduler import Plan, Segment
from jaxllama.engine.shapes import Shapes, Sizes
from jaxllama.hooks.traced_hooks import Params, TracedHooks, pack_params
from jaxllama.model import PAGE_SIZE, Pool, Transformer, pages_for, pool_allocator
from jaxllama.sampling.sampler import Rules, Sampled

Guesses = Mapping[Row, Sequence[int]]


class Recipe(NamedTuple):
    """What is compiled into a step, beside its shapes."""

    rules: Rules
    hooks: TracedHooks = TracedHooks()
    capture: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class StepPrograms:
    """For one recipe and one version of the weights, by size."""

    forward: Mapping[int, Program]
    sample: Mapping[int, Program]
    param_shapes: Sequence[jax.ShapeDtypeStruct] = ()  # that `forward` takes for each row's hooks

    @property
    def compile_s(self) -> float:
        return sum(program.compile_s for program in (*self.forward.values(), *self.sample.values()))

    @classmethod
    def union(cls, parts: Sequence["StepPrograms"]) -> "StepPrograms":
        forward: dict[int, Program] = {}
        sample: dict[int, Program] = {}
        for part in parts:
            forward |= part.forward
            sample |= part.sample
        return cls(forward, sample, parts[0].param_shapes)


@dataclasses.dataclass(frozen=True)
class Launched:
    """A step that the device may still be working on."""

    plan: Plan
    receipt: jax.Array
    guesses: Guesses = dataclasses.field(default_factory=dict)
    captured: step.Captured = dataclasses.field(default_factory=dict)
    first_sample: Mapping[Row, int] = dataclasses.field(default_factory=dict)  # of rows with any
    sampled: Sampled | None = None
    samplers: Mapping[int, Program] = dataclasses.field(default_factory=dict)  # until then


class ModelRunner:
    """Only the loop's thread launches steps. Any thread may compile them."""

    def __init__(self, model: Transformer, shapes: Shapes) -> None:
        self.shapes = shapes
        self.pool: Pool | None = None
        self._carry: step.Carry | None = None
        self._last_samples: Mapping[Row, int] = {}
        self._replicas, self._most_samples = shapes.capacity.replicas, shapes.every_size.samples[-1]
        self._steps_ahead = shapes.capacity.steps_ahead
        self._widest_decode = shapes.widest_sampling
        self._lines = LineMaker(model)
        self._new_pool = pool_allocator(model.config, model.backend, shapes.capacity.pages)
        self.pool_shape = self._new_pool.eval_shape()

        def array(rows: int, *rest: int, dtype: Any = np.int32) -> Any:
            split = sharding.placed(model.backend.mesh, "batch")
            return jax.ShapeDtypeStruct((self._replicas * rows, *rest), dtype, sharding=split)

        self._carry_shape = step.Carry(
            ids=array(shapes.capacity.pages, PAGE_SIZE),
            states=array(self._most_samples, model.config.dim, dtype=np.float32),
            lengths=array(self._most_samples),
            tables=array(self._most_samples, pages_for(shapes.max_seq_len)),
            tokens=array(self._most_samples),
        )

    def forward_computation(self, tokens: int, recipe: Recipe) -> Computation:
        shape, no_rows = self.shapes.batch(tokens), [()] * self._replicas
        inputs: tuple[Any, ...] = pack(no_rows, shape), recipe.hooks.pack(no_rows, shape.rows)
        zeros = np.zeros(self._replicas, np.int32)
        wanted = zeros.repeat(self._most_samples)
        static: dict[str, Any] = {"capture": recipe.capture}
        function: Callable[..., Any]
        if tokens == 1 and self._steps_ahead > 1:
            function = step.run_ahead
            inputs += self._lines.unused(1), zeros
            static |= {"rules": recipe.rules, "most_steps": self._steps_ahead}
        elif tokens <= self._widest_decode:
            function = step.decode
            inputs += wanted, self._lines.unused(min(tokens, self._most_samples))
            static |= {"rules": recipe.rules}
        else:
            function = step.forward
            inputs += (wanted,)
        state = self.pool_shape, self._carry_shape
        return Computation(function, state, inputs, static, hooks=recipe.hooks.bound)

    def sample_computation(self, samples: int, recipe: Recipe) -> Computation:
        inputs = (self._lines.unused(samples),)
        static = {"rules": recipe.rules}
        return Computation(step.sample, self._carry_shape, inputs, static, head_only=True)

    def compile(
        self, programs: Programs, snapshot: Snapshot, recipe: Recipe, sizes: Sizes
    ) -> StepPrograms:
        """The programs for `sizes`, and any others that earlier calls have left."""
        every = self.shapes.every_size
        forward = {size: self.forward_computation(size, recipe) for size in every.tokens}
        sample = {size: self.sample_computation(size, recipe) for size in sizes.samples}
        wanted = [*(forward[size] for size in sizes.tokens), *sample.values()]
        compiled = iter(programs.compile(snapshot, wanted))
        left = {n: found for n in forward if (found := programs.find(snapshot, forward[n]))}
        return StepPrograms(
            forward=left | {size: next(compiled) for size in sizes.tokens},
            sample={size: next(compiled) for size in sizes.samples},
            param_shapes=recipe.hooks.param_shapes,
        )

    def allocate(self) -> None:
        if self.pool is None:
            self._carry = jax.tree.map(_zeros, self._carry_shape)
            self.pool = self._new_pool()

    def free(self) -> None:
        self.pool, self._carry = None, None
        self.forget_rows()

    def forget_rows(self) -> None:
        self._last_samples = {}

    def launch(self, plan: Plan, programs: StepPrograms, guesses: Guesses) -> Launched:
        """Queues the step without waiting for the one before it.

        One that awaits masks must be finished with `sample`.
        """
        if plan.is_lone and self._steps_ahead > 1:
            return self._run_ahead(plan, programs)
        size = self._size(plan, programs)
        inputs = *self._batch(plan, size, programs, guesses), self._wanted(plan, size)
        sampled_rows = _sampled_rows(plan)
        self._last_samples = {row: i for own in sampled_rows for i, row in enumerate(own)}
        forward, state = programs.forward[size], (self.pool, self._carry)
        if size <= self._widest_decode:
            lines = self._lines.of(sampled_rows, min(size, self._most_samples))
            (self.pool, self._carry), (sampled, captured) = forward(state, *inputs, lines.settings)
            return _with_samples(Launched(plan, sampled.token, guesses, captured), lines, sampled)
        (self.pool, self._carry), (receipt, captured) = forward(state, *inputs)
        launched = Launched(plan, receipt, guesses, captured, samplers=programs.sample)
        return self.sample(launched) if any(sampled_rows) and not plan.awaits_masks else launched

    def sample(self, launched: Launched, fill_masks: FillMasks | None = None) -> Launched:
        """Queues the second half of a step."""
        rows = _sampled_rows(launched.plan)
        size = _smallest(launched.samplers, max(map(len, rows)))
        lines = self._lines.of(rows, size, fill_masks)
        self._carry, sampled = launched.samplers[size](self._carry, lines.settings)
        return _with_samples(launched, lines, sampled)

    def _run_ahead(self, plan: Plan, programs: StepPrograms) -> Launched:
        lines, steps = self._lines.of(_sampled_rows(plan), 1), np.zeros(self._replicas, np.int32)
        for segment in plan.all_segments():
            steps[segment.row.replica] = 1 + segment.extra_steps
        inputs = *self._batch(plan, 1, programs, {}), lines.settings, steps
        state, (sampled, captured) = programs.forward[1]((self.pool, self._carry), *inputs)
        (self.pool, self._carry), self._last_samples = state, dict.fromkeys(lines.first, 0)
        lines = lines._replace(first={row: i * self._steps_ahead for row, i in lines.first.items()})
        return _with_samples(Launched(plan, sampled.token, {}, captured), lines, sampled)

    def _size(self, plan: Plan, programs: StepPrograms) -> int:
        fewest = plan.budget - min(map(plan.room, range(self._replicas)))
        if not all(segment.decoding for segment in plan.all_segments()):
            # On a CPU all these sizes round alike, so a prompt does too, however much is cached.
            fewest = max(fewest, self.shapes.buckets.prefill[0])
        if plan.awaits_masks:
            fewest = max(fewest, self.shapes.fewest_for_masks)
        return _smallest(programs.forward, fewest)

    def _batch(
        self, plan: Plan, size: int, programs: StepPrograms, guesses: Guesses
    ) -> tuple[Batch, Params]:
        shape = self.shapes.batch(size)
        pieces = [[self._piece(s, guesses.get(s.row, ())) for s in own] for own in plan.segments]
        params = [[s.row.hook_params for s in own] for own in plan.segments]
        return pack(pieces, shape), pack_params(programs.param_shapes, params, shape.rows)

    def _wanted(self, plan: Plan, size: int) -> np.ndarray:
        wanted = np.full((self._replicas, self._most_samples), size, np.int32)
        for indices, own in zip(wanted, plan.segments, strict=True):
            found = _sampled_tokens(own)
            indices[: len(found)] = found
        return wanted.ravel()

    def _piece(self, segment: Segment, guesses: Sequence[int]) -> Piece:
        row = segment.row
        tokens = row.tokens[segment.start : segment.start + segment.size]
        if len(tokens) < segment.size:
            tokens.append(step.last_steps_sample(self._last_samples[row]))
        tokens += guesses
        return Piece(tokens, segment.start, row.pages, segment.decoding, row.pages_behind)


def _sampled_rows(plan: Plan) -> list[list[Row]]:
    """For each replica, the row of each token that is drawn."""
    return [[s.row for s in own for _ in range(s.samples)] for own in plan.segments]


def _with_samples(launched: Launched, lines: Lines, sampled: Sampled) -> Launched:
    jax.copy_to_host_async((sampled.token, sampled.logprob))
    return dataclasses.replace(launched, first_sample=lines.first, sampled=sampled, samplers={})


def _sampled_tokens(segments: Sequence[Segment]) -> list[int]:
    """The indices, among one replica's tokens, of those after which a token is drawn."""
    indices: list[int] = []
    end = 0
    for segment in segments:
        end += segment.size + segment.guesses
        indices += range(end - segment.samples, end)
    return indices


def _smallest(sizes: Iterable[int], needed: int) -> int:
    return min(size for size in sizes if size >= needed)


def _zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    return sharding.from_host(np.zeros(like.shape, like.dtype), like.sharding)
