"""Turns a user's hook into a function and its values, and applies those inside a pass.

What a hook computes is compiled into the program, and its values are arguments. So a new steering
vector compiles nothing.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from jaxllama.errors import SettingError
from jaxllama.hooks import tracing
from jaxllama.hooks.hook import Hook
from jaxllama.hooks.padding import PaddingLast
from jaxllama.hooks.sites import PATTERN, Change, SiteShapes, matching_sites
from jaxllama.hooks.tracing import calls_python, lift, restorer
from jaxllama.ops.paged_attention import TokenPositions
from jaxllama.utils.checks import brief

# The leaves of every `per_prompt` hook, end to end: one prompt's, or with a first axis over rows.
Params = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class HookFunction:
    """`apply(values, params, x, position)`. All but `values` begin with the axes (batch, seq), and
    `params` may have one entry for a whole row."""

    sites: tuple[str, ...]
    fingerprint: bytes
    param_shapes: tuple[jax.ShapeDtypeStruct, ...]  # of one prompt's own
    apply: Callable[..., Array] = dataclasses.field(compare=False, repr=False)
    takes_batch: bool = False  # all of it at once, with its padding where the user put it


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedHook:
    function: HookFunction = dataclasses.field(metadata={"static": True})
    values: list[Any]  # that all rows share, on every device


BoundHooks = tuple[TracedHook, ...]


def site_changes(
    hooks: BoundHooks, params: Params, whole_rows: bool, padding: PaddingLast | None = None
) -> dict[str, Change]:
    """Inside a program: what the model is to do at each site."""

    def change(applied: list[tuple[TracedHook, list]], x: Array, places: TokenPositions) -> Array:
        rows = places.row[:, :1] if whole_rows else places.row
        for hook, own in applied:
            apply = functools.partial(hook.function.apply, hook.values, [p[rows] for p in own])
            if padding and hook.function.takes_batch:
                is_pattern = hook.function.sites[0].endswith(PATTERN)
                x = padding.move(apply(padding.restore(x, is_pattern), None), is_pattern)
            else:
                x = apply(x, places.position)
            x = x.astype(jnp.float32)
        return x

    leaves, by_site = iter(params), dict[str, list[tuple[TracedHook, list]]]()
    for hook in hooks:
        own = list(itertools.islice(leaves, len(hook.function.param_shapes)))
        for site in hook.function.sites:
            by_site.setdefault(site, []).append((hook, own))
    return {site: Partial(change, applied) for site, applied in by_site.items()}


class Site(NamedTuple):
    """A key of `hooks`."""

    name: str
    matches: tuple[str, ...]  # several, for `blocks.*`
    shape: tuple[int, ...]  # of one token's value

    @property
    def hook(self) -> str:
        return f"The hook on {self.name}"

    @property
    def is_pattern(self) -> bool:
        return self.name.endswith(PATTERN)

    def example(self, *leading: int, width: int = 0) -> jax.ShapeDtypeStruct:
        """Only a pattern depends on the `width` of its row."""
        last = [width] if self.is_pattern else []
        return jax.ShapeDtypeStruct((*leading, *self.shape, *last), jnp.float32)

    def rows(self, batch: int, width: int) -> jax.ShapeDtypeStruct:
        return self.example(batch, width, width=width)


def hooked_sites(hooks: Any, known: SiteShapes) -> dict[Site, Any]:
    """In the order in which they apply: `blocks.*` comes before a single layer's."""
    if not isinstance(hooks, Mapping):
        raise SettingError(f"hooks must be a mapping such as {{'blocks.0': fn}}, got {hooks!r}.")
    matches = {name: matching_sites(name, known) for name in hooks}
    return {Site(n, own, known[own[0]]): hooks[n] for n, own in sorted(matches.items())}


class Prepared(NamedTuple):
    """A hook whose values are still on the host, or are tracers."""

    function: HookFunction
    values: Sequence[Any] = ()
    tables: Sequence[Any] = ()
    calls_python: bool = False


def for_each_token(
    site: Site, hook: Hook, prompts: int, width: int = 0, differentiable: bool = False
) -> Prepared:
    leaves, tree = jax.tree.flatten(hook.params)
    copy = tracing.as_argument if differentiable else tracing.host_copy
    params = [_checked_param(site, x, prompts if hook.per_prompt else None, copy) for x in leaves]
    restore, skipped = restorer(leaves), 1 if hook.per_prompt else 0
    shapes = tuple(jax.ShapeDtypeStruct(each.shape[skipped:], each.dtype) for each in params)
    examples = site.example(width=width), jax.ShapeDtypeStruct((), jnp.int32), *shapes

    def one_token(x: Array, position: Array, *params: Array) -> Any:
        return hook.fn(x, position, jax.tree.unflatten(tree, restore(params)))

    jaxpr = tracing.trace_checked(site.hook, one_token, *examples)
    lifted, closure = lift(jaxpr, copy)
    count = len(closure)

    def apply(values: list[Array], own: list[Array], x: Array, position: Array) -> Array:
        def token(own: list[Array], x: Array, position: Array) -> Array:
            return lifted(values[:count], x, position, *values[count:], *own)

        if all(each.shape[1] == 1 for each in own):  # which need no copy for each token
            own = [each[:, 0] for each in own]
            return jax.vmap(jax.vmap(token, (None, 0, 0)))(own, x, position)
        return jax.vmap(jax.vmap(token))(own, x, position)

    if has_callback := calls_python(jaxpr):  # which JAX cannot always make for several tokens
        pairs = [jax.ShapeDtypeStruct((2, *each.shape), each.dtype) for each in examples]
        tracing.trace_checked(site.hook, jax.vmap(one_token), *pairs)
    name = tracing.fingerprint(lifted, closure, *examples, differentiable=differentiable)
    function = HookFunction(site.matches, name, shapes if hook.per_prompt else (), apply)
    values, tables = (closure, params) if hook.per_prompt else (closure + params, [])
    return Prepared(function, values, tables, has_callback)


def _checked_param(site: Site, leaf: Any, prompts: int | None, copy: Callable[[Any], Any]) -> Any:
    if not isinstance(leaf, jax.Array) and np.asarray(leaf).dtype.kind in "OSU":
        raise SettingError(
            f"{site.hook} has {brief(leaf)} among its params, which must be arrays or numbers. "
            "Let its function close over anything else."
        )
    if prompts is not None and np.shape(leaf)[:1] != (prompts,):
        raise SettingError(
            f"{site.hook} is per_prompt, so each of its params must be an array with a first axis "
            f"of {prompts}, the number of prompts. One is shaped {np.shape(leaf)}."
        )
    value = copy(leaf)
    if not isinstance(leaf, jax.Array) and value.dtype.kind in "iu" and np.any(value != leaf):
        raise SettingError(f"{site.hook} has {brief(leaf)} among its params, past 32-bit integers.")
    return value


def trace_differentiable(
    hooks: Any, known: SiteShapes, batch: int, width: int
) -> tuple[BoundHooks, Params]:
    """For `model(tokens)`. The values may be the tracers of a user's `jit`, `grad` or `vmap`."""
    prepared = [
        for_each_token(site, hook, batch, width, differentiable=True)
        if isinstance(hook, Hook)
        else _for_the_batch(site, hook, batch, width)
        for site, hook in hooked_sites(hooks, known).items()
    ]
    bound = tuple(TracedHook(each.function, list(each.values)) for each in prepared)
    return bound, tuple(table for each in prepared for table in each.tables)


def _for_the_batch(site: Site, function: Any, batch: int, width: int) -> Prepared:
    example = site.rows(batch, width)
    lifted, closure = lift(tracing.trace_checked(site.hook, function, example), tracing.as_argument)
    name = tracing.fingerprint(lifted, closure, example, differentiable=True)

    def apply(values: list[Array], own: list[Array], x: Array, position: Array) -> Array:
        return lifted(values, x)

    return Prepared(HookFunction(site.matches, name, (), apply, takes_batch=True), closure)
