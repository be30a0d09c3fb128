"""Hooks on activations: checks and traces a call's `hooks`, and applies them inside a step.

A hook is traced once, for one token. What it computes is compiled into the step, and its values
are arguments. So a new steering vector compiles nothing, but shares no cached prefix with the old.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array

from jaxllama.config import ModelConfig
from jaxllama.distributed import hosts, sharding
from jaxllama.errors import SettingError
from jaxllama.hooks import tracing
from jaxllama.hooks.hook import Hook
from jaxllama.hooks.plain_functions import CallLengths, treats_rows_alike, treats_tokens_alike
from jaxllama.hooks.tracing import ReentryGuard, calls_python, digest, host_copy, lift, restorer
from jaxllama.model import Transformer
from jaxllama.model.sites import EMBED, INSIDE_BLOCK, NORM, PATTERN, Change, site_shapes
from jaxllama.ops.paged_attention import TokenPositions
from jaxllama.utils.arithmetic import bucket
from jaxllama.utils.checks import brief

# The leaves of every `per_prompt` hook, end to end: one prompt's, or with a first axis over rows.
Params = tuple[Any, ...]

_WIDTHS = (32,)  # the buckets of whole rows
_USE_A_HOOK = (
    " To tell positions apart, use jaxllama.Hook(lambda x, position, params: ..., params)."
)


@dataclasses.dataclass(frozen=True)
class HookFunction:
    """`apply(values, params, x, position)`. All but `values` begin with the axes (batch, seq)."""

    site: str
    fingerprint: bytes
    param_shapes: tuple[jax.ShapeDtypeStruct, ...]  # of one prompt's own
    apply: Callable[..., Array] = dataclasses.field(compare=False, repr=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedHook:
    function: HookFunction = dataclasses.field(metadata={"static": True})
    values: list[Array]  # that all rows share, on every device


BoundHooks = tuple[TracedHook, ...]


@dataclasses.dataclass(frozen=True)
class TracedHooks:
    """A call's hooks. Calls with equal ones can share a step."""

    identity: bytes = b""  # of the functions and their shared values
    bound: BoundHooks = dataclasses.field(default=(), compare=False)
    tables: Params = dataclasses.field(default=(), compare=False)  # with an axis over the prompts
    calls_python: bool = dataclasses.field(default=False, compare=False)
    # Only where a plain function treats positions differently: the hooks for rows of one length.
    for_length: Callable[[int], BoundHooks] | None = dataclasses.field(default=None, compare=False)

    def width(self, length: int) -> int:
        """Of a pass over a whole row. Padding would mislead a function that sees positions."""
        return length if self.for_length else bucket(length, _WIDTHS)

    def for_width(self, width: int) -> BoundHooks:
        return self.for_length(width) if self.for_length else self.bound

    @property
    def param_shapes(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(jax.ShapeDtypeStruct(table.shape[1:], table.dtype) for table in self.tables)

    def params(self, prompt: int) -> Params:
        return tuple(table[prompt] for table in self.tables)

    def salt(self, prompt: int) -> bytes:
        """Prompts can share a prefix only where these are equal."""
        return digest(self.params(prompt)) if self.tables else b""


def site_changes(hooks: BoundHooks, params: Params) -> dict[str, Change]:
    """Inside a program: what the model is to do at each site."""

    def change(hook: TracedHook, own: list[Array], x: Array, places: TokenPositions) -> Array:
        by_token = [leaf[places.row] for leaf in own]
        return hook.function.apply(hook.values, by_token, x, places.position)

    leaves = iter(params)
    return {
        hook.function.site: functools.partial(
            change, hook, list(itertools.islice(leaves, len(hook.function.param_shapes)))
        )
        for hook in hooks
    }


def checked_sites(given: Any, config: ModelConfig, patterns: bool = False) -> tuple[str, ...]:
    """From one name or several. Attention's patterns are refused unless `patterns`."""
    given = given.tolist() if hasattr(given, "tolist") else given
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    known = site_shapes(config)
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise SettingError(f"There is no site {brief(name)}. {_site_advice(name, config)}")
        if name.endswith(PATTERN) and not patterns:
            raise SettingError(
                f"{name!r} cannot be hooked or captured, because attention's kernels never hold "
                "it. Read it with llm.activations, or hook the heads' outputs at "
                f"{name.replace('.pattern', '.heads')!r}."
            )
    return tuple(dict.fromkeys(names))


def _site_advice(name: Any, config: ModelConfig) -> str:
    known = site_shapes(config)
    block, _, part = str(name).partition(".mlp")
    if f"{block}.mlp" in known and part == ".hidden":
        return (
            "That layer is a mixture of experts, which has no one hidden vector. Use "
            f"'{block}.mlp.router' or '{block}.mlp'."
        )
    if f"{block}.mlp" in known and part == ".router":
        return f"That layer is dense, and has no router. Use '{block}.mlp.hidden' or '{block}.mlp'."
    parts = (part for part in INSIDE_BLOCK if any(site.endswith(part) for site in known))
    inside = ", ".join(f"'blocks.N{part}'" for part in parts)
    return (
        f"Use {EMBED!r}, {NORM!r}, 'blocks.0' to 'blocks.{config.n_layers - 1}', or inside a "
        f"block {inside}."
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


def trace_hooks(
    hooks: Any, call: CallLengths, model: Transformer, guard: ReentryGuard
) -> TracedHooks:
    if not isinstance(hooks, Mapping):
        raise SettingError(f"hooks must be a mapping such as {{'blocks.0': fn}}, got {hooks!r}.")
    shapes, names = site_shapes(model.config), sorted(checked_sites(hooks, model.config))
    if not (hooks and call.lengths):
        hosts.agree(hooks=[])
        return TracedHooks()
    prepared, by_length = [], {}
    with guard.tracing():
        for site in (_Site(name, shapes[name]) for name in names):
            hook = hooks[site.name]
            if isinstance(hook, Hook):
                prepared.append(_for_each_token(site, hook, len(call.lengths)))
            elif plain := _plain(site, hook, call):
                prepared.append(plain)
            else:
                by_length[site] = hook
    values = [digest(each.values) for each in prepared]
    hosts.agree(hooks=[names, values, [digest(each.tables) for each in prepared]])
    bound = tuple(_on_devices(model, each) for each in prepared)

    def for_length(length: int) -> BoundHooks:
        with guard.tracing():
            own = [_for_each_row(site, hook, length) for site, hook in by_length.items()]
        return bound + tuple(_on_devices(model, each) for each in own)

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

    jaxpr = tracing.trace_checked(site.hook, one_token, *examples)
    lifted, closure = lift(jaxpr)
    count = len(closure)

    def apply(values: list[Array], own: list[Array], x: Array, position: Array) -> Array:
        def token(own: list[Array], x: Array, position: Array) -> Array:
            return lifted(values[:count], x, position, *values[count:], *own)

        return jax.vmap(jax.vmap(token))(own, x, position)

    if has_callback := calls_python(jaxpr):  # which JAX cannot always make for several tokens
        pairs = [jax.ShapeDtypeStruct((2, *each.shape), each.dtype) for each in examples]
        tracing.trace_checked(site.hook, jax.vmap(one_token), *pairs)
    name = tracing.fingerprint(lifted, closure, *examples)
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


def _plain(site: _Site, function: Any, call: CallLengths) -> _Prepared | None:
    """None if it needs each row whole."""

    @functools.cache
    def trace(batch: int, seq: int) -> ClosedJaxpr:
        example = site.example(batch, seq)
        return tracing.trace_checked(site.hook, function, example, advice=_USE_A_HOOK)

    trace(1, call.lengths[0])  # so that a fault is reported for a shape that its author knows
    if treats_tokens_alike(trace, call):
        if calls_python(trace(1, 1)):
            return _for_each_pass(site, function)
        return _for_each_token(site, Hook(lambda x, *_: function(x[None, None])[0, 0]), 0)
    if not call.whole_rows:
        raise SettingError(
            f"{site.hook} treats some tokens differently from others, but here it would see chunks "
            f"of several rows.{_USE_A_HOOK}"
        )
    if not treats_rows_alike(trace, call):
        raise SettingError(
            f"{site.hook} picks or mixes the rows of its batch, but it sees one prompt at a time. "
            "Use jaxllama.Hook(fn, params, per_prompt=True), with values from llm.activations."
        )
    return None


def _for_each_row(site: _Site, function: Any, length: int) -> _Prepared:
    example = site.example(1, length)
    jaxpr = tracing.trace_checked(site.hook, function, example, advice=_USE_A_HOOK)
    lifted, closure = lift(jaxpr)

    def apply(values: list[Array], own: list[Array], x: Array, position: Array) -> Array:
        return jax.lax.map(lambda row: lifted(values, row[None])[0], x)

    name = tracing.fingerprint(lifted, closure, example)
    return _Prepared(HookFunction(site.name, name, (), apply), closure)


def _for_each_pass(site: _Site, function: Any) -> _Prepared:
    """For a callback, which would take very long if it were made once for each token."""
    whole = tracing.trace(site.hook, function, site.example(1, 1))
    hook = HookFunction(site.name, whole.fingerprint, (), lambda _, __, x, ___: whole(x))
    return _Prepared(hook, calls_python=True)


def _on_devices(model: Transformer, hook: _Prepared) -> TracedHook:
    whole = sharding.placed(model.backend.mesh)
    return TracedHook(hook.function, [sharding.from_host(x, whole) for x in hook.values])
