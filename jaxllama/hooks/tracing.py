"""Checks and traces a call's hooks."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array

from jaxllama.distributed import hosts, sharding
from jaxllama.errors import SettingError
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.hooks import traced
from jaxllama.hooks.hook import Hook
from jaxllama.hooks.lifting import calls_python, host_copy, lift, restorer
from jaxllama.hooks.positions import Extent, treats_rows_alike, treats_tokens_alike
from jaxllama.hooks.site_names import checked_sites
from jaxllama.hooks.traced_hooks import Bound, HookFunction, TracedHook, TracedHooks, digest
from jaxllama.model.sites import site_shapes
from jaxllama.utils.checks import brief

_USE_A_HOOK = (
    " To tell positions apart, use jaxllama.Hook(lambda x, position, params: ..., params)."
)


class _Site(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of one token's value

    @property
    def hook(self) -> str:
        return f"The hook on {self.name}"

    def example(self, *leading: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*leading, *self.shape), jnp.float32)


class _Prepared(NamedTuple):
    """A hook whose values are still on the host."""

    function: HookFunction
    values: Sequence[np.ndarray] = ()
    tables: Sequence[np.ndarray] = ()
    calls_python: bool = False


def trace_hooks(engine: LLMEngine, hooks: Any, extent: Extent) -> TracedHooks:
    if hooks is not None and not isinstance(hooks, Mapping):
        raise SettingError(f"hooks must be a mapping such as {{'blocks.0': fn}}, got {hooks!r}.")
    shapes = site_shapes(engine.input_processor.config) if hooks else {}
    names = sorted(checked_sites(hooks, engine.input_processor.config)) if hooks else []
    if not (hooks and extent.lengths):
        hosts.agree(hooks=[])
        return TracedHooks()
    prepared, by_length = [], {}
    with engine.programs.guard.tracing():
        for site in (_Site(name, shapes[name]) for name in names):
            hook = hooks[site.name]
            if isinstance(hook, Hook):
                prepared.append(_for_each_token(site, hook, len(extent.lengths)))
            elif plain := _plain(site, hook, extent):
                prepared.append(plain)
            else:
                by_length[site] = hook
    values = [digest(each.values) for each in prepared]
    hosts.agree(hooks=[names, values, [digest(each.tables) for each in prepared]])
    bound = tuple(_on_devices(engine, each) for each in prepared)

    def for_length(length: int) -> Bound:
        with engine.programs.guard.tracing():
            own = [_for_each_row(site, hook, length) for site, hook in by_length.items()]
        return bound + tuple(_on_devices(engine, each) for each in own)

    return TracedHooks(
        identity=repr((names, values, [each.function for each in prepared])).encode(),
        bound=bound,
        tables=tuple(table for each in prepared for table in each.tables),
        calls_python=any(each.calls_python for each in prepared),
        for_length=functools.lru_cache(maxsize=1)(for_length) if by_length else None,
    )


def _for_each_token(site: _Site, hook: Hook, prompts: int) -> _Prepared:
    leaves, tree = jax.tree.flatten(hook.params)
    params = [_checked_param(site, leaf, prompts if hook.per_prompt else None) for leaf in leaves]
    restore, skipped = restorer(leaves), 1 if hook.per_prompt else 0
    shapes = tuple(jax.ShapeDtypeStruct(each.shape[skipped:], each.dtype) for each in params)
    examples = site.example(), jax.ShapeDtypeStruct((), jnp.int32), *shapes

    def one_token(x: Array, position: Array, *params: Array) -> Any:
        return hook.fn(x, position, jax.tree.unflatten(tree, restore(params)))

    jaxpr = traced.trace_checked(site.hook, one_token, *examples)
    lifted, closure = lift(jaxpr)
    count = len(closure)

    def apply(values: list[Array], own: list[Array], x: Array, position: Array) -> Array:
        def token(own: list[Array], x: Array, position: Array) -> Array:
            return lifted(values[:count], x, position, *values[count:], *own)

        return jax.vmap(jax.vmap(token))(own, x, position)

    if has_callback := calls_python(jaxpr):  # which JAX cannot always make for several tokens
        pairs = [jax.ShapeDtypeStruct((2, *each.shape), each.dtype) for each in examples]
        traced.trace_checked(site.hook, jax.vmap(one_token), *pairs)
    name = traced.fingerprint(lifted, closure, *examples)
    function = HookFunction(site.name, name, shapes if hook.per_prompt else (), apply)
    values, tables = (closure, params) if hook.per_prompt else (closure + params, [])
    return _Prepared(function, values, tables, has_callback)


def _checked_param(site: _Site, leaf: Any, prompts: int | None) -> np.ndarray:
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
    copy = host_copy(leaf)
    if not isinstance(leaf, jax.Array) and copy.dtype.kind in "iu" and np.any(copy != leaf):
        raise SettingError(f"{site.hook} has {brief(leaf)} among its params, past 32-bit integers.")
    return copy


def _plain(site: _Site, function: Any, extent: Extent) -> _Prepared | None:
    """None if it needs each row whole."""

    @functools.cache
    def trace(batch: int, seq: int) -> ClosedJaxpr:
        example = site.example(batch, seq)
        return traced.trace_checked(site.hook, function, example, advice=_USE_A_HOOK)

    trace(1, extent.lengths[0])  # so that a fault is reported for a shape that its author knows
    if treats_tokens_alike(trace, extent):
        if calls_python(trace(1, 1)):
            return _for_each_pass(site, function)
        return _for_each_token(site, Hook(lambda x, *_: function(x[None, None])[0, 0]), 0)
    if not extent.whole_rows:
        raise SettingError(
            f"{site.hook} treats some tokens differently from others, but here it would see pieces "
            f"of several rows.{_USE_A_HOOK}"
        )
    if not treats_rows_alike(trace, extent):
        raise SettingError(
            f"{site.hook} picks or mixes the rows of its batch, but it sees one prompt at a time. "
            "Use jaxllama.Hook(fn, params, per_prompt=True), with values from llm.activations."
        )
    return None


def _for_each_row(site: _Site, function: Any, length: int) -> _Prepared:
    example = site.example(1, length)
    jaxpr = traced.trace_checked(site.hook, function, example, advice=_USE_A_HOOK)
    lifted, closure = lift(jaxpr)

    def apply(values: list[Array], own: list[Array], x: Array, position: Array) -> Array:
        return jax.lax.map(lambda row: lifted(values, row[None])[0], x)

    name = traced.fingerprint(lifted, closure, example)
    return _Prepared(HookFunction(site.name, name, (), apply), closure)


def _for_each_pass(site: _Site, function: Any) -> _Prepared:
    """For a callback, which would take very long if it were made once for each token."""
    whole = traced.trace(site.hook, function, site.example(1, 1))
    hook = HookFunction(site.name, whole.fingerprint, (), lambda _, __, x, ___: whole(x))
    return _Prepared(hook, calls_python=True)


def _on_devices(engine: LLMEngine, hook: _Prepared) -> TracedHook:
    whole = sharding.placed(engine.programs.model.backend.mesh)
    return TracedHook(hook.function, [sharding.from_host(x, whole) for x in hook.values])
