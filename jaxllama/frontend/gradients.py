"""`llm.gradients`: the gradient of a metric of each prompt's logits, at some sites.

Each batch of whole rows takes five steps: the layers, the output matrix, the metric's gradient,
the output matrix backwards and the layers backwards. Only the third depends on the metric.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxllama.engine import backward
from jaxllama.engine.input_batch import BatchRow, BatchShape, InputBatch, build_uncached_batch
from jaxllama.engine.programs import Computation, Snapshot
from jaxllama.engine.request import Request
from jaxllama.errors import NumericalError, SettingError, error_context
from jaxllama.frontend import scoring
from jaxllama.frontend.device_memory import make_room, most_room
from jaxllama.frontend.forward import Values, without_padding
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.frontend.metrics import Metric, trace_metrics
from jaxllama.hooks.activation_hooks import TracedHooks
from jaxllama.hooks.hook_functions import BoundHooks
from jaxllama.model import Transformer
from jaxllama.utils.arithmetic import bucket, ceil_div, round_up
from jaxllama.utils.cancellation import check_cancelled

_WIDTHS = (16, 32, 48, 64)  # the buckets of rows
_RESIDUALS_SHARE = 0.25  # of the free memory, past which blocks are checkpointed
_LARGE_BATCH = 1024  # tokens
_RESIDUAL_BYTES = 80  # about what a layer keeps for each feature of a token
_LOGIT_COPIES = 4  # that a metric and its gradient may hold


def gradients(
    engine: LLMEngine, prompts: Sequence[Any], metric: Any, sites: Any, hooks: Any, progress: bool
) -> list[Values]:
    sites = scoring.wanted_sites(engine, sites)
    settings = scoring.PassSettings(hooks, progress)
    call = scoring.CheckedPrompts(engine, prompts, settings, differentiated=True)
    if any(request.adapter for request in call.requests):
        message = "gradients takes no adapter_name. Give the model that adapter with set_adapter."
        raise SettingError(message, field="adapter_name")
    vocab_size, replicas = call.snapshot.model.config.vocab_size, engine.shapes.scheduler.replicas
    with engine.programs.guard.tracing():
        metrics = trace_metrics(metric, list(map(len, call.ids)), vocab_size)
    requests = call.requests
    results: dict[int, Values] = {}
    with engine.progress_bar(progress, len(requests), "prompt") as advance:
        for shape, groups in _batches(engine, requests, call.hooks):
            padding = build_uncached_batch([], replicas, shape)
            runner = _Runner(engine, call.snapshot, call.hooks.for_width(shape.tokens), metrics)
            runner.compile(padding, sites)
            for group in groups:
                rows = [BatchRow(request, request.prompt) for request in group]
                found = runner.run(build_uncached_batch(rows, replicas, shape), group)
                for request, values in zip(group, without_padding(found, group), strict=True):
                    results[request.index] = {site: values[site] for site in sites}
                    with runner.about(request):
                        _check_finite(results[request.index])
                advance(len(group))
    return [results[i] for i in range(len(requests))]


def _batches(
    engine: LLMEngine, requests: list[Request], hooks: TracedHooks
) -> Iterator[tuple[BatchShape, list[list[Request]]]]:
    """Each shape with its batches. A narrower one is compiled only if that saves a batch."""
    replicas, step = engine.shapes.scheduler.replicas, engine.shapes.buckets.prefill[-1]
    budget = _batch_tokens(engine.programs.model, step, requests)

    def own_width(request: Request) -> int:
        return len(request.prompt) if hooks.for_length else bucket(len(request.prompt), _WIDTHS)

    by_width: dict[int, list[Request]] = {}
    ordered, width = sorted(requests, key=lambda request: -len(request.prompt)), 0
    for own, alike in itertools.groupby(ordered, own_width):
        group = list(alike)
        padding = len(group) * (width - own)
        if not width or hooks.for_length or padding > step * replicas:
            width = own
        by_width.setdefault(width, []).extend(group)
    for width, group in by_width.items():
        fewest, needed = max(1, step // width), round_up(ceil_div(len(group), replicas), 4)
        rows = 1 if len(requests) == 1 else max(fewest, min(budget // width, needed))
        batches = [group[i : i + rows * replicas] for i in range(0, len(group), rows * replicas)]
        yield BatchShape(width, rows, 0, hooks.param_shapes), batches


def _batch_tokens(model: Transformer, step: int, requests: list[Request]) -> int:
    """Each batch reads the weights twice, so many prompts take larger ones where memory allows."""
    is_many = sum(len(request.prompt) for request in requests) > 2 * step * model.backend.replicas
    residuals = _LARGE_BATCH * model.n_layers * model.config.dim * _RESIDUAL_BYTES
    fits = residuals < _RESIDUALS_SHARE * most_room(model.backend.mesh)
    return max(step, _LARGE_BATCH) if is_many and fits else step


class _Runner:
    """For a call's batches of one shape."""

    def __init__(
        self, engine: LLMEngine, snapshot: Snapshot, hooks: BoundHooks, metrics: list[Metric]
    ) -> None:
        self._engine, self._snapshot, self._hooks, self._metrics = engine, snapshot, hooks, metrics
        most = max(len(metric.tokens) for metric in metrics)
        size = scoring.FEW_LOGIT_ROWS if most == 1 else scoring.LOGIT_ROWS
        self._block = round_up(size, engine.shapes.scheduler.replicas)
        self._bytes = _LOGIT_COPIES * 4 * max(most, size) * snapshot.model.config.vocab_size

    def about(self, request: Request) -> contextlib.AbstractContextManager[None]:
        return error_context(index=request.index if len(self._metrics) > 1 else None)

    def compile(self, batch: InputBatch, sites: tuple[str, ...]) -> None:
        programs, model = self._engine.programs, self._snapshot.repeated
        programs.has_users_code |= bool(self._hooks)
        room, began = most_room(model.backend.mesh), time.perf_counter()
        with programs.guard.tracing():
            shapes = backward.Shapes.of(model, self._hooks, batch)
            passes = backward.passes(shapes, sites, False)
            if passes.residual_bytes > _RESIDUALS_SHARE * room:
                passes = backward.passes(shapes, sites, True)
        self._passes, is_new = passes, passes.compile(programs.room_for_compiles() > 1)
        programs.compile_s += is_new * (time.perf_counter() - began)
        self._bytes += passes.device_bytes

    def run(self, batch: InputBatch, group: list[Request]) -> Values:
        leaves = self._snapshot.leaves + jax.tree.leaves((self._hooks, batch))
        with make_room(self._snapshot.model.backend.mesh, self._bytes):
            states, residuals = self._launch(self._passes.forward, leaves)
            gradient = self._state_gradients(np.asarray(states), group)
            return jax.device_get(self._launch(self._passes.backward, leaves, residuals, gradient))

    def _launch(self, program: Callable[..., Any], *arguments: Any) -> Any:
        check_cancelled()
        self._engine.programs.check_open()
        return self._engine.loop.run(lambda: jax.block_until_ready(program(*arguments)))

    def _state_gradients(self, states: np.ndarray, group: list[Request]) -> np.ndarray:
        """Of each row's metric, for the last norm's output."""
        metrics = [self._metrics[request.index] for request in group]
        counts = [len(metric.tokens) for metric in metrics]
        read = np.repeat(range(len(group)), counts), np.concat([m.tokens for m in metrics])
        positions = ((None, state, 0) for state in states[read])
        blocks = scoring.compute_logits(self._engine, self._snapshot, positions, self._block)
        logits = np.concat([np.asarray(block)[: len(tags)] for tags, block in blocks])
        for request, metric, own in zip(
            group, metrics, np.split(logits, np.cumsum(counts)[:-1]), strict=True
        ):
            with self.about(request):
                own[:] = metric.gradient(own)
        result, matters = np.zeros_like(states), logits.any(1)
        if matters.any():
            read = read[0][matters], read[1][matters]
            gradient = logits if matters.all() else logits[matters]
            result[read] = self._back_through_head(states[read], gradient)
        return result

    def _back_through_head(self, states: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """`backward.head_backward` for any number of positions."""
        results, count = [], len(states)
        for start in range(0, count, self._block):
            end = min(start + self._block, count)
            padding = (0, start + self._block - end), (0, 0)
            inputs = tuple(np.pad(array[start:end], padding) for array in (states, gradient))
            computation = Computation(backward.head_backward, None, inputs, {}, head_only=True)
            results += [np.asarray(self._engine.run(self._snapshot, computation)[1])[: end - start]]
        return np.concat(results)


def _check_finite(values: Values) -> None:
    for site, gradient in values.items():
        if not np.isfinite(gradient).all():
            raise NumericalError(
                f"The gradient at {site} is NaN or infinite. Load the model in a wider dtype, "
                "and check any changed weights or hooks."
            )
