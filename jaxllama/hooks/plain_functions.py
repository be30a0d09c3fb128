"""Finds out whether a plain hook, `fn(x)` on `(batch, tokens, ...)`, treats every token alike.

One that does can run on a step's flat tokens. One that picks or mixes positions, as
`x.at[:, 3].set(v)` does, would give a wrong result there without a word, so it needs whole rows.

No simpler rule tells them apart. Refusing all in `generate` would break `lambda x: x + vector`.
Running each on sample values would compile for every length, and would feed made-up values to its
callbacks. So we read its jaxpr, traced for a prime number of tokens: no other size is a multiple of
that, so an array's size tells whether it has something for each token. Most hooks are cleared by
their operations alone. Only the rest are run on random values, whole and token by token.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxllama.errors import SettingError
from jaxllama.hooks.tracing import all_equations, calls_python, digest, lift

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


class CallLengths(NamedTuple):
    """The sizes at which a call will run its hooks."""

    lengths: Sequence[int]  # of its prompts
    longest: int  # that a row can become
    whole_rows: bool  # whether it can show a plain function each row whole
    differentiated: bool = False  # so that equal results do not show that two traces are alike

    @property
    def tried_rows(self) -> int:
        return min(max(len(self.lengths), 2), _MOST_TRIED)


def treats_tokens_alike(trace: Trace, call: CallLengths) -> bool:
    count = next(filter(_is_prime, itertools.count(max(call.longest + 1, 1000))))
    # Python's side of a hook may look for its prompt's length.
    own = {(1, n) for n in (call.lengths[0], min(call.lengths), max(call.lengths))}
    try:
        traces = [
            _without_effects(trace(*shape)) for shape in ((1, count), (count, 1), (1, 1), *own)
        ]
        equations = [equation for traced in traces for equation in all_equations(traced.jaxpr)]
        if any(_updates_a_part(equation, count) for equation in equations):
            return False
        is_plain = not any(_may_tell_apart(equation, count) for equation in equations)
        if is_plain and len(set(map(_outline, traces))) == 1:
            return True
        shapes = (2, call.longest), (call.tried_rows, min(call.longest, _MOST_TRIED)), *own
        can_try = not (call.differentiated or calls_python(traces[0]))
        return can_try and all(_acts_in_parts(trace, s, 1) for s in shapes)
    except SettingError:  # it fits only some shapes
        return False


def may_mix_tokens(traced: ClosedJaxpr, count: int) -> bool:
    """By its operations alone, for a function that is traced on a prime `count` of tokens."""
    equations = all_equations(_without_effects(traced).jaxpr)
    return any(_updates_a_part(each, count) or _may_tell_apart(each, count) for each in equations)


def treats_rows_alike(trace: Trace, call: CallLengths) -> bool:
    length = call.lengths[0]
    traced = _without_effects(trace(1, length))
    is_random = any(
        equation.primitive.name == "random_bits" for equation in all_equations(traced.jaxpr)
    )
    if len(call.lengths) == 1 or is_random or calls_python(traced):
        return True
    try:
        return _acts_in_parts(trace, (call.tried_rows, length), length)
    except SettingError:  # it is written for one row
        return True


def _acts_in_parts(trace: Trace, shape: tuple[int, int], length: int) -> bool:
    """Whether it gives the same for the whole as for each run of `length` tokens in it."""
    traced = trace(*shape)
    (whole, values), (part, own) = (lift(_without_effects(t)) for t in (traced, trace(1, length)))
    x = np.random.default_rng(0).standard_normal(_shape(traced.jaxpr.invars[0]), np.float32)
    joined = jax.vmap(lambda run: part(own, run))(x.reshape(-1, 1, length, *x.shape[2:]))
    expected = np.asarray(whole(values, x), np.float32)
    return np.allclose(np.asarray(joined, np.float32).reshape(x.shape), expected, 1e-4, 1e-5, True)


def _outline(traced: ClosedJaxpr) -> frozenset[str | bytes]:
    """Differs between two shapes if Python's side of the hook has looked at them."""
    operations = {equation.primitive.name for equation in all_equations(traced.jaxpr)} - _RESHAPING
    return frozenset(operations | {digest([value.ravel()]) for value in lift(traced).values})


def _updates_a_part(equation: JaxprEqn, count: int) -> bool:
    """A run could miss this, because an index past the end changes nothing."""
    name = equation.primitive.name
    if not (name.startswith("scatter") or name == "dynamic_update_slice"):
        return False
    update = equation.invars[2 if name.startswith("scatter") else 1]
    return _per_token(equation.invars[0], count) and not _per_token(update, count)


def _may_tell_apart(equation: JaxprEqn, count: int) -> bool:
    name = equation.primitive.name
    if name in _ALONG_AN_AXIS:
        axes, shape = equation.params[_ALONG_AN_AXIS[name]], _shape(equation.outvars[0])
        if any(shape[axis] % count == 0 for axis in (axes if isinstance(axes, tuple) else [axes])):
            return True
    if not any(_per_token(each, count) for each in equation.invars):
        makes_tokens = any(_per_token(output, count) for output in equation.outvars)
        return makes_tokens and name not in ("broadcast_in_dim", "iota")
    return name.startswith(_OVER_NEIGHBOURS) or not all(
        _per_token(output, count) and not _per_token(output, count**2)
        for output in equation.outvars
    )


def _per_token(variable: Any, count: int) -> bool:
    size = math.prod(_shape(variable))
    return size > 0 and size % count == 0


def _shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def _is_prime(n: int) -> bool:
    return all(n % divisor for divisor in range(2, math.isqrt(n) + 1))


def _without_effects(traced: ClosedJaxpr) -> ClosedJaxpr:
    """Only the equations that its result depends on, and so none that just print or record."""
    needed, equations = set(map(id, traced.jaxpr.outvars)), []
    for equation in reversed(traced.eqns):
        if needed.intersection(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            equations.append(equation)
    return ClosedJaxpr(traced.jaxpr.replace(eqns=equations[::-1]), traced.consts)
