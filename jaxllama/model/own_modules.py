"""Tells users' modules from ours, and finds what one does that a pass could not honour.

For that, it is traced once more, while ours inside it give stand-ins that treat each token alone
and read no weight. So whatever else the jaxpr does is the user's doing.
"""

import contextvars
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array

from jaxllama.distributed import sharding
from jaxllama.errors import SettingError
from jaxllama.hooks.plain_functions import may_mix_tokens

Kind = TypeVar("Kind")

OUR_CALLS: set[Any] = {None}  # as our classes define them; None is a container's
uses_stand_ins = contextvars.ContextVar("uses_stand_ins", default=False)
_TOKENS = 1009  # a prime, as `may_mix_tokens` needs


class NeedsWholeRows(SettingError):
    """A user's module cannot run on a step's flat tokens."""


def has_own_call(module: Any) -> bool:
    """Whether its `__call__` is a user's: a subclass's, a wrapper's, or one that replaced ours."""
    calls = (vars(kind)["__call__"] for kind in type(module).__mro__ if "__call__" in vars(kind))
    return next(calls, None) not in OUR_CALLS


def is_ours(module: Any, kind: type) -> bool:
    """Whether a pass may use its parts without calling it, as a fused kernel does."""
    return isinstance(module, kind) and not has_own_call(module)


def is_variable(leaf: Any) -> bool:
    return isinstance(leaf, nnx.Variable)


def all_modules(node: Any) -> Iterator[Any]:
    """Many times as fast as `nnx.iter_modules`, which also gives their paths."""
    if nnx.Module in type(node).__mro__:
        yield node
        node = vars(node)
    if type(node) in (list, tuple, dict):
        for child in node.values() if type(node) is dict else node:
            yield from all_modules(child)


def copy_of(module: Kind) -> Kind:
    """New modules and variables over the same arrays.

    The lists, dicts and sets among their attributes are new too. Those are part of a program's key,
    which would otherwise change along with them, and find the program for their old contents.
    """
    copy = jax.tree.map(lambda leaf: leaf, module)
    for each in list(all_modules(copy)):
        vars(each).update(_with_new_containers(vars(each)))
    return copy


def _with_new_containers(value: Any) -> Any:
    if type(value) is dict:
        return {key: _with_new_containers(item) for key, item in value.items()}
    if type(value) in (list, set, tuple):
        return type(value)(map(_with_new_containers, value))
    return value


def own_calls(module: Any) -> Iterator[tuple[str, Any]]:
    """The users' modules in it, with their paths. It may be one itself."""
    if any(map(has_own_call, all_modules(module))):
        for path, each in nnx.iter_modules(module):
            if has_own_call(each):
                yield ".".join(map(str, path)), each


def find(module: Any, kind: type[Kind]) -> Kind | None:
    """The module itself, or else one of that kind that it wraps."""
    if isinstance(module, kind):
        return module
    inside = nnx.iter_modules(module) if isinstance(module, nnx.Module) else ()
    return next((each for _, each in inside if isinstance(each, kind)), None)


def refuse_own_call(module: Any, name: str, advice: str) -> None:
    """For a module whose parts a pass is about to use, and which it has no way to call."""
    if has_own_call(module):
        raise SettingError(
            f"{name} is a {type(module).__name__} with its own __call__, which this pass would "
            f"not run. {advice}"
        )


def check_arrays(module: Any) -> None:
    """A function in a module's place would reach JAX as if it were a weight."""
    if any(map(callable, jax.tree.leaves(module))):
        path, leaf = next(p for p in jax.tree.leaves_with_path(module) if callable(p[1]))
        raise SettingError(
            f"{jax.tree_util.keystr(path, simple=True, separator='.')} is a "
            f"{type(leaf).__name__}, and no Flax NNX module. Put it in one, such as nnx.Sequential."
        )


def check_call(what: str, module: Any, x: Array, token_axes: int, is_flat: bool) -> None:
    """Inside `shard_map`, for a module that has just been called with `x`."""
    split = _split_leaves(module)
    if any(split):
        traced = _trace(module, x)
        is_read = dce_jaxpr(traced.jaxpr, [True])[1]
        if any(read and is_split for read, is_split in zip(is_read, split, strict=False)):
            raise SettingError(f"{what} that reads a weight itself.{shard_advice(module)}")
    if is_flat and _mixes_tokens(module, x, token_axes):
        raise NeedsWholeRows(
            f"{what} that mixes tokens or tells their positions apart, but here it would see "
            "chunks of several rows. Use logits or generate, which pass it whole rows."
        )


def shard_advice(module: Any) -> str:
    if not any(_split_leaves(module)):
        return ""
    return (
        " On this mesh, a device holds only a shard of each of our matrices. Call the layer that "
        "has the weight, as with super().__call__(x), or use a mesh without 'tensor'."
    )


def _split_leaves(module: Any) -> list[bool]:
    """For each array in it, whether a device has only a part."""
    is_split = jax.lax.axis_size(sharding.RULES["heads"]) > 1
    return [
        is_split and any(sharding.RULES[axis] for axis in getattr(variable, "axes", ()))
        for variable in jax.tree.leaves(module, is_leaf=is_variable)
        for _ in jax.tree.leaves(variable)
    ]


def _mixes_tokens(module: Any, x: Array, token_axes: int) -> bool:
    """Along a row, or between rows."""
    for axis in range(token_axes):
        tokens = (_TOKENS if i == axis else 1 for i in range(token_axes))
        try:
            traced = _trace(module, jax.ShapeDtypeStruct((*tokens, *x.shape[token_axes:]), x.dtype))
        except (TypeError, ValueError, LookupError, AssertionError):  # it fits only some shapes
            return True
        if may_mix_tokens(traced, _TOKENS):
            return True
    return False


def _trace(module: Any, x: Any) -> ClosedJaxpr:
    token = uses_stand_ins.set(True)
    try:
        with jax.disable_jit():  # or a user's jitted module would keep the stand-ins
            return jax.make_jaxpr(lambda module, x: module(x))(module, x)
    finally:
        uses_stand_ins.reset(token)
