"""Finds out whether a plain hook treats every token alike, and every row.

It is traced for a prime number of tokens. No other size is a multiple of that, so an array's size
tells whether it has something for each token. Most hooks are cleared by their operations alone. The
rest are run on random values, whole and in parts.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxllama.errors import SettingError
from jaxllama.hooks.lifting import all_steps, calls_python, lift, without_effects
from jaxllama.hooks.traced_hooks import digest

Trace = Callable[[int, int], ClosedJaxpr]  # traces the hook for `(batch, seq)`

_MOST_TRIED = 64  # rows that it is run on, and tokens in each of so many
# Operations that work along an axis and keep it, by the parameter that names the axis.
_ALONG_AN_AXIS = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    **dict.fromkeys(("concatenate", "iota", "sort"), "dimension"),
    "rev": "dimensions",
}
_OVER_NEIGHBOURS = ("conv_general_dilated", "reduce_window")
# JAX adds and leaves out these around axes of size one.
_RESHAPING = {"broadcast_in_dim", "reduce_sum", "reshape", "slice", "squeeze", "transpose"}


class Extent(NamedTuple):
    """What a call gives its hooks."""

    lengths: Sequence[int]  # of its prompts
    longest: int  # that a row can become
    whole_rows: bool  # whether it can show a plain function each row whole

    @property
    def tried_rows(self) -> int:
        return min(max(len(self.lengths), 2), _MOST_TRIED)


def treats_tokens_alike(trace: Trace, extent: Extent) -> bool:
    count = next(filter(_is_prime, itertools.count(max(extent.longest + 1, 1000))))
    # Python's side of a hook may look for its prompt's length.
    own = {(1, n) for n in (extent.lengths[0], min(extent.lengths), max(extent.lengths))}
    try:
        traces = [
            without_effects(trace(*shape)) for shape in ((1, count), (count, 1), (1, 1), *own)
        ]
        steps = [step for traced in traces for step in all_steps(traced.jaxpr)]
        if any(_updates_a_part(step, count) for step in steps):
            return False
        is_plain = not any(_may_tell_apart(step, count) for step in steps)
        if is_plain and len(set(map(_outline, traces))) == 1:
            return True
        shapes = (2, extent.longest), (extent.tried_rows, min(extent.longest, _MOST_TRIED)), *own
        return not calls_python(traces[0]) and all(_acts_in_parts(trace, s, 1) for s in shapes)
    except SettingError:  # it fits only some shapes
        return False


def treats_rows_alike(trace: Trace, extent: Extent) -> bool:
    length = extent.lengths[0]
    traced = without_effects(trace(1, length))
    is_random = any(step.primitive.name == "random_bits" for step in all_steps(traced.jaxpr))
    if len(extent.lengths) == 1 or is_random or calls_python(traced):
        return True
    try:
        return _acts_in_parts(trace, (extent.tried_rows, length), length)
    except SettingError:  # it is written for one row
        return True


def _acts_in_parts(trace: Trace, shape: tuple[int, int], length: int) -> bool:
    """Whether it gives the same for the whole as for each run of `length` tokens in it."""
    traced = trace(*shape)
    (whole, values), (part, own) = (lift(without_effects(t)) for t in (traced, trace(1, length)))
    x = np.random.default_rng(0).standard_normal(_shape(traced.jaxpr.invars[0]), np.float32)
    joined = jax.vmap(lambda run: part(own, run))(x.reshape(-1, 1, length, *x.shape[2:]))
    expected = np.asarray(whole(values, x), np.float32)
    return np.allclose(np.asarray(joined, np.float32).reshape(x.shape), expected, 1e-4, 1e-5, True)


def _outline(traced: ClosedJaxpr) -> frozenset[str | bytes]:
    """Differs between two shapes if Python's side of the hook has looked at them."""
    operations = {step.primitive.name for step in all_steps(traced.jaxpr)} - _RESHAPING
    return frozenset(operations | {digest([value.ravel()]) for value in lift(traced).values})


def _updates_a_part(step: JaxprEqn, count: int) -> bool:
    """A run could miss this, because an index past the end changes nothing."""
    name = step.primitive.name
    if not (name.startswith("scatter") or name == "dynamic_update_slice"):
        return False
    update = step.invars[2 if name.startswith("scatter") else 1]
    return _per_token(step.invars[0], count) and not _per_token(update, count)


def _may_tell_apart(step: JaxprEqn, count: int) -> bool:
    name = step.primitive.name
    if name in _ALONG_AN_AXIS:
        axes, shape = step.params[_ALONG_AN_AXIS[name]], _shape(step.outvars[0])
        if any(shape[axis] % count == 0 for axis in (axes if isinstance(axes, tuple) else [axes])):
            return True
    if not any(_per_token(each, count) for each in step.invars):
        makes_tokens = any(_per_token(output, count) for output in step.outvars)
        return makes_tokens and name not in ("broadcast_in_dim", "iota")
    return name.startswith(_OVER_NEIGHBOURS) or not all(
        _per_token(output, count) and not _per_token(output, count**2) for output in step.outvars
    )


def _per_token(variable: Any, count: int) -> bool:
    size = math.prod(_shape(variable))
    return size > 0 and size % count == 0


def _shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def _is_prime(n: int) -> bool:
    return all(n % divisor for divisor in range(2, math.isqrt(n) + 1))
