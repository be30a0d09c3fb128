"""The `hooks` of a call to the engine: checks and traces them, and puts their values on the mesh.

A new steering vector compiles nothing, but shares no cached prefix with the old.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import Mesh
from jaxtyping import Array

from jaxllama.distributed import hosts, sharding
from jaxllama.errors import SettingError
from jaxllama.hooks import tracing
from jaxllama.hooks.hook import Hook
from jaxllama.hooks.hook_functions import (
    BoundHooks,
    HookFunction,
    Params,
    Prepared,
    Site,
    TracedHook,
    for_each_token,
    hooked_sites,
)
from jaxllama.hooks.plain_functions import CallLengths, treats_rows_alike, treats_tokens_alike
from jaxllama.hooks.sites import SiteShapes
from jaxllama.hooks.tracing import ReentryGuard, calls_python, digest, lift
from jaxllama.utils.arithmetic import bucket

_WIDTHS = (32,)  # the buckets of whole rows
_USE_A_HOOK = (
    " To tell positions apart, use jaxllama.Hook(lambda x, position, params: ..., params)."
)


@dataclasses.dataclass(frozen=True)
class TracedHooks:
    """A call's hooks. Calls with equal ones can share a step."""

    identity: bytes = b""  # of the functions and their shared values
    bound: BoundHooks = dataclasses.field(default=(), compare=False)
    tables: Params = dataclasses.field(default=(), compare=False)  # with an axis over the prompts
    calls_python: bool = dataclasses.field(default=False, compare=False)
    # The hooks for rows of one length, if one changes a pattern or is a plain function that treats
    # positions differently.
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


def trace_hooks(
    hooks: Any, call: CallLengths, known: SiteShapes, mesh: Mesh, guard: ReentryGuard
) -> TracedHooks:
    sites, prompts = hooked_sites(hooks, known), len(call.lengths)
    if not (sites and prompts):
        hosts.agree(hooks=[])
        return TracedHooks()

    def for_row(site: Site, length: int) -> Prepared:
        if isinstance(hook := sites[site], Hook):
            return for_each_token(site, hook, prompts, length)
        return _for_each_row(site, hook, length)

    prepared, by_length = {}, set()
    with guard.tracing():
        for site, hook in sites.items():
            if site.is_pattern and not call.whole_rows:
                raise SettingError(
                    f"{site.hook} needs each row whole, because attention's kernels never hold a "
                    "pattern. Use llm.activations, logits, score or use_cache=False, or hook "
                    f"{site.name.replace('.pattern', '.heads')!r}."
                )
            if isinstance(hook, Hook):
                own = None if site.is_pattern else for_each_token(site, hook, prompts)
            else:
                own = _plain(site, hook, call)
            if own is None:
                by_length.add(site)
            prepared[site] = own or for_row(site, call.lengths[0])
    names, every = [site.name for site in sites], prepared.values()
    values = [digest(each.values) for each in every]
    hosts.agree(hooks=[names, values, [digest(each.tables) for each in every]])
    bound = {site: _on_devices(mesh, each) for site, each in prepared.items()}

    def for_length(length: int) -> BoundHooks:
        with guard.tracing():
            own = {site: for_row(site, length) for site in by_length}
        return tuple((bound | {site: _on_devices(mesh, own[site]) for site in own}).values())

    return TracedHooks(
        identity=repr((names, values, [each.function for each in every])).encode(),
        bound=tuple(bound.values()),
        tables=tuple(table for each in every for table in each.tables),
        calls_python=any(each.calls_python for each in every),
        for_length=functools.lru_cache(maxsize=1)(for_length) if by_length else None,
    )


def _plain(site: Site, function: Any, call: CallLengths) -> Prepared | None:
    """None if it needs each row whole."""

    @functools.cache
    def trace(batch: int, seq: int) -> ClosedJaxpr:
        example = site.rows(batch, seq)
        return tracing.trace_checked(site.hook, function, example, advice=_USE_A_HOOK)

    trace(1, call.lengths[0])  # so that a fault is reported for a shape that its author knows
    if not site.is_pattern and treats_tokens_alike(trace, call):
        if calls_python(trace(1, 1)):
            return _for_each_pass(site, function)
        return for_each_token(site, Hook(lambda x, *_: function(x[None, None])[0, 0]), 0)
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


def _for_each_row(site: Site, function: Any, length: int) -> Prepared:
    example = site.rows(1, length)
    jaxpr = tracing.trace_checked(site.hook, function, example, advice=_USE_A_HOOK)
    lifted, closure = lift(jaxpr)

    def apply(values: list[Array], own: list[Array], x: Array, position: Array) -> Array:
        return jax.lax.map(lambda row: lifted(values, row[None])[0], x)

    name = tracing.fingerprint(lifted, closure, example)
    return Prepared(HookFunction(site.matches, name, (), apply), closure)


def _for_each_pass(site: Site, function: Any) -> Prepared:
    """For a callback, which would take very long if it were made once for each token."""
    whole = tracing.trace(site.hook, function, site.rows(1, 1))
    hook = HookFunction(site.matches, whole.fingerprint, (), lambda _, __, x, ___: whole(x))
    return Prepared(hook, calls_python=True)


def _on_devices(mesh: Mesh, hook: Prepared) -> TracedHook:
    whole = sharding.placed(mesh)
    return TracedHook(hook.function, [sharding.from_host(x, whole) for x in hook.values])
