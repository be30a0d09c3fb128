"""A forward and a backward pass over whole rows, for the gradients at sites.

The backward pass takes any gradient of the last norm's output, so neither depends on the metric.

XLA compiles each call of a block again. So where many blocks are alike, one of each kind is a
segment of its own, whose programs the host launches for each.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllama.distributed import hosts
from jaxllama.engine.input_batch import InputBatch
from jaxllama.engine.residuals import Residuals
from jaxllama.engine.segments import Segment, Span, as_partial_sum, sum_in_replica
from jaxllama.hooks import tracing
from jaxllama.hooks.hook_functions import BoundHooks, Site, TracedHook
from jaxllama.hooks.sites import EMBED, NORM, SiteShapes, layer_of
from jaxllama.model import Transformer
from jaxllama.model.own_modules import own_calls
from jaxllama.utils.display import announce

FEWEST_ALIKE = 16  # blocks that repay the fixed cost of compiling a further segment


class Shapes(NamedTuple):
    """Of `(model, hooks, batch)`, whose leaves both passes take first."""

    tree: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, model: Transformer, hooks: BoundHooks, batch: InputBatch) -> "Shapes":
        known = model.site_shapes() if hooks else {}
        hooks = tuple(_with_gradient(hook, known, batch.tokens.shape[1]) for hook in hooks)
        leaves, tree = jax.tree.flatten((model, hooks, batch))
        return cls(tree, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))


def _with_gradient(hook: TracedHook, known: SiteShapes, width: int) -> TracedHook:
    """The engine tells hooks apart by their results alone, which `stop_gradient` leaves alike."""
    name = hook.function.sites[0]
    own = [jax.ShapeDtypeStruct((1, 1, *p.shape), p.dtype) for p in hook.function.param_shapes]
    x = Site(name, (name,), known[name]).rows(1, width)
    examples = hook.values, own, x, jax.ShapeDtypeStruct((1, width), jnp.int32)
    fingerprint = tracing.fingerprint(hook.function.apply, *examples, differentiable=True)
    return TracedHook(dataclasses.replace(hook.function, fingerprint=fingerprint), hook.values)


class Passes:
    """The segments of a model, in order. Each call takes the leaves that `Shapes` describes."""

    def __init__(self, shapes: Shapes, sites: tuple[str, ...], checkpointed: bool) -> None:
        model, hooks, _ = jax.tree.unflatten(shapes.tree, shapes.leaves)
        known, x = model.site_shapes(), None
        numbered, *shared = jax.tree.unflatten(shapes.tree, range(len(shapes.leaves)))
        head, blocks = numbered.head(), list(numbered.blocks)
        by_kind: dict[Hashable, Segment] = {}
        self._chain: list[_Link] = []
        for span, kind in _spans(model, hooks, sites):
            places, tree = jax.tree.flatten((head, blocks[span.blocks], *shared))
            own = {site: known[site] for site in sites if span.has(site)}
            if kind not in by_kind:
                leaves = [shapes.leaves[i] for i in places]
                by_kind[kind] = Segment(span, tree, leaves, own, x, checkpointed)
            x = by_kind[kind].output
            self._chain.append(_Link(by_kind[kind], places, list(own)))
        self.segments = list(by_kind.values())
        self.residual_bytes = sum(link.segment.residual_bytes for link in self._chain)

    def compile(self, side_by_side: bool) -> bool:
        """Whether anything was left to compile."""
        segments = [segment for segment in self.segments if not segment.compiled]
        if segments:
            announce(f"Compiling {sum(len(segment.traced) for segment in segments)} programs...")
            with ThreadPoolExecutor(2 if side_by_side and hosts.count() == 1 else 1) as pool:
                started = [[pool.submit(t.lower().compile) for t in s.traced] for s in segments]
                for segment, own in zip(segments, started, strict=True):
                    segment.compiled = [each.result() for each in own]
        return bool(segments)

    @functools.cached_property
    def device_bytes(self) -> int:
        """That the two passes take on a device, beside the weights."""
        needs: Any = [p.memory_analysis() for link in self._chain for p in link.segment.compiled]
        outputs = sum(each.output_size_in_bytes for each in needs)
        return outputs + max(each.temp_size_in_bytes for each in needs)

    def forward(self, leaves: list[Any]) -> tuple[Array, list[Residuals]]:
        """The last norm's output, and each segment's residuals."""
        x: Any = None
        residuals = []
        for segment, places, _ in self._chain:
            x, kept = launch(segment.compiled[0], x, [leaves[i] for i in places])
            residuals.append(kept)
        return x, residuals

    def backward(self, leaves: list[Any], residuals: list[Residuals], gradient: Any) -> Any:
        """`{site: gradient}`, from that of the last norm's output. It empties `residuals`."""
        found: dict[str, Array] = {}
        for segment, places, sites in reversed(self._chain):
            if len(segment.compiled) == 1:  # no site is left
                break
            own = [leaves[i] for i in places]
            gradient, at_sites = launch(segment.compiled[1], gradient, own, residuals.pop())
            found |= zip(sites, at_sites, strict=True)
        return found


class _Link(NamedTuple):
    segment: Segment
    places: list[int]  # of its leaves among the model's
    sites: list[str]  # its own, in the order of the segment's


def launch(program: Callable[..., Any], x: Any, *others: Any) -> Any:
    """It stays just one program ahead, since XLA's CPU devices deadlock on dozens."""
    outputs = program(x, *others)
    jax.block_until_ready(x)
    return outputs


def _spans(
    model: Transformer, hooks: BoundHooks, sites: tuple[str, ...]
) -> list[tuple[Span, Hashable]]:
    """The whole pass in order. Spans of one kind can share their programs."""
    count, hooked = model.n_layers, {layer_of(s) for hook in hooks for s in hook.function.sites}
    layers = {site: {EMBED: -1, NORM: count}.get(site, layer_of(site)) or 0 for site in sites}
    first = min(layers.values())

    def kind_of(j: int) -> Hashable:
        if j in hooked or any(own_calls(block := model.blocks[j])):
            return j
        leaves, tree = jax.tree.flatten(block)
        parts = tuple(tuple(site.split(".")[2:]) for site in sites if layers[site] == j)
        return tree, tuple(leaves), j >= first, parts

    # With stages, the blocks are inside the pipeline's loop.
    kinds = [kind_of(j) for j in range(count) if model.backend.mesh.shape["stage"] == 1]
    repeated = {kind: n for kind, n in collections.Counter(kinds).items() if n > 1}
    spans, start = list[tuple[Span, Hashable]](), 0
    for j, kind in enumerate(kinds if sum(repeated.values()) >= FEWEST_ALIKE else []):
        if kind in repeated:
            if not spans or start < j:
                spans.append((others := Span(start, j, first < start, embeds=not spans), others))
            spans.append((Span(j, j + 1, first <= j), kind))
            start = j + 1
    last = Span(start, count, first < start, embeds=not spans, ends=True)
    return [*spans, (last, last)]


# Like `jax.jit`'s cache, it serves every model of one structure, and holds no weights.
passes = functools.lru_cache(maxsize=16)(Passes)


def head_backward(
    model: Transformer,
    state: None,
    x: Float[Array, "positions dim"],
    gradient: Float[Array, "positions vocab"],
) -> tuple[None, Float[Array, "positions dim"]]:
    """From the gradient of the logits to that of the last norm's output."""
    _, backward = jax.vjp(model.with_reverse_mode().compute_logits, x)
    return None, sum_in_replica(backward(as_partial_sum(gradient))[0])
