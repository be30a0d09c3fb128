"""The `metric` of `llm.gradients`: checks it, and differentiates it apart from the model.

Most metrics read a few logits, as `logits[-1, a] - logits[-1, b]` does. So the slices that one
takes become its arguments. Only those tokens' logits are then computed, and one program serves
every `a`, `b` and length. Its values are arguments too, as a hook's are.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, Float

from jaxllama.distributed import hosts
from jaxllama.errors import Error, NumericalError, SettingError, error_context
from jaxllama.hooks import tracing
from jaxllama.utils.checks import brief

MetricFunction = Callable[[Array], Any]
Slices = list[tuple[slice, slice]]  # of tokens, and of the vocabulary

_EXAMPLE = "such as `lambda logits: logits[-1, 7] - logits[-1, 9]`"


@dataclasses.dataclass(frozen=True)
class _Derivative:
    """`function(values, *slices)` gives the metric and each slice's gradient."""

    fingerprint: bytes
    function: Callable[..., Any] = dataclasses.field(compare=False)


@functools.partial(jax.jit, static_argnums=0)
def _run(derivative: _Derivative, values: list[Array], parts: list[Array]) -> Any:
    return derivative.function(values, *parts)


@dataclasses.dataclass(frozen=True)
class Metric:
    """Traced for one length of prompt."""

    derivative: _Derivative
    values: list[np.ndarray]  # that it closes over
    tokens: np.ndarray  # the positions whose logits it reads
    slices: Slices  # of the logits of `tokens`

    def gradient(self, logits: Float[np.ndarray, "tokens vocab"]) -> np.ndarray:
        parts = [logits[where] for where in self.slices]
        value, found = jax.device_get(_run(self.derivative, self.values, parts))
        if not all(np.isfinite(x).all() for x in (value, *found)):
            if not all(np.isfinite(x).all() for x in parts):
                raise NumericalError(
                    "The logits are NaN or infinite. Load the model in a wider dtype, and check "
                    "any changed weights or hooks."
                )
            raise NumericalError(
                "The metric or its gradient is NaN or infinite. Look for a "
                "logarithm, root or division at 0, or an index out of range."
            )
        total = np.zeros(logits.shape, np.float32)
        for where, part in zip(self.slices, found, strict=True):
            total[where] += part
        return total


def trace_metrics(metric: Any, lengths: Sequence[int], vocab_size: int) -> list[Metric]:
    """One for each prompt, from one function or from one for each."""
    is_several = isinstance(metric, Sequence | Iterator) and not isinstance(metric, str)
    functions = list(metric) if is_several else [metric] * len(lengths)
    if len(functions) != len(lengths):
        raise SettingError(
            f"There are {len(lengths)} prompts and {len(functions)} metrics. Give one metric, or "
            "one for each prompt."
        )
    traced: dict[tuple[int, int], Metric] = {}
    derivatives: dict[object, _Derivative] = {}
    for index, (function, length) in enumerate(zip(functions, lengths, strict=True)):
        with error_context(field="metric", index=index if len(lengths) > 1 else None):
            if (key := (id(function), length)) not in traced:
                traced[key] = _trace(function, (length, vocab_size), derivatives)
    hosts.agree(metric=[(repr(m.slices), tracing.digest(m.values)) for m in traced.values()])
    return [traced[id(f), length] for f, length in zip(functions, lengths, strict=True)]


def _trace(function: Any, shape: tuple[int, int], derivatives: dict[object, _Derivative]) -> Metric:
    traced = _checked(function, shape)
    if any(reader.primitive.name == "dynamic_slice" for reader in _readers(traced)):
        with jax.ensure_compile_time_eval():  # which works out its indices
            traced = _checked(function, shape)
    jaxpr, slices = _of_slices(traced, shape)
    lifted, values = tracing.lift(jaxpr)

    # Lowering takes far longer than tracing. With no inner jaxpr, the text says all that it does.
    is_flat = len(list(tracing.all_equations(jaxpr.jaxpr))) == len(jaxpr.eqns)
    text = str(jaxpr.jaxpr) if is_flat and not tracing.calls_python(jaxpr) else object()
    if text not in derivatives:
        derivatives[text] = _differentiate(lifted, values, jaxpr.in_avals)
    is_read = np.zeros(shape[0], bool)
    for rows, _ in slices:
        is_read[rows.start : rows.stop] = True
    if not is_read.any():
        raise SettingError(f"metric reads only an empty slice of the logits, shaped {shape}.")
    place = np.cumulative_sum(is_read, include_initial=True).tolist()
    slices = [(slice(place[r.start], place[r.stop], r.step), columns) for r, columns in slices]
    return Metric(derivatives[text], values, np.flatnonzero(is_read), slices)


def _differentiate(lifted: Callable[..., Array], values: list[Any], parts: Any) -> _Derivative:
    def derivative(values: list[Array], *parts: Array) -> Any:
        return jax.value_and_grad(lambda parts: lifted(values, *parts))(parts)

    try:
        _check_has_gradient(lambda parts: lifted(values, *parts), parts)
        return _Derivative(tracing.fingerprint(derivative, values, *parts), derivative)
    except Error:
        raise
    except (TypeError, ValueError, NotImplementedError) as e:
        cause = str(e).partition("\n")[0]
        raise SettingError(f"metric cannot be differentiated. {type(e).__name__}: {cause}") from e


def _checked(function: Any, shape: tuple[int, int]) -> core.ClosedJaxpr:
    if not callable(function):
        raise SettingError(f"metric must be a function {_EXAMPLE}, got {brief(function)}.")
    problem = (
        f"metric cannot be traced on logits shaped {shape}. Write it with jax.numpy, and branch "
        "with jnp.where."
    )
    # JAX has not seen this lambda, so it traces it afresh. An inner jit would not.
    with tracing.users_code(problem), jax.disable_jit():
        trace = jax.make_jaxpr(lambda logits: function(logits), return_shape=True)
        traced, result = trace(jax.ShapeDtypeStruct(shape, jnp.float32))
    if getattr(result, "shape", None) != ():
        returned = getattr(result, "shape", f"a {type(result).__name__}")
        raise SettingError(
            f"metric must return a scalar, but given logits shaped {shape} it returned {returned}. "
            f"Sum it, or use one {_EXAMPLE}."
        )
    if not jnp.issubdtype(result.dtype, jnp.floating):
        raise SettingError(
            f"metric cannot be differentiated, because it returns {result.dtype}. Return a float."
        )
    return traced


def _check_has_gradient(function: Callable[..., Array], parts: Sequence[Any]) -> None:
    def gradients(parts: list[Array], change: Array) -> Any:
        value, backward = jax.vjp(function, parts)
        return backward(change.astype(value.dtype))

    examples = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in parts]
    jaxpr = jax.make_jaxpr(gradients)(examples, np.float32(1)).jaxpr
    reached = {id(jaxpr.invars[-1])}
    for equation in jaxpr.eqns:
        if reached.intersection(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    if reached.isdisjoint(map(id, jaxpr.outvars)):
        raise SettingError(
            "metric cannot be differentiated: it reads the logits only through steps such as "
            f"argmax or a comparison, or not at all. Use a smooth one, {_EXAMPLE}."
        )


def _readers(traced: core.ClosedJaxpr) -> list[core.JaxprEqn]:
    return [e for e in traced.eqns if any(x is traced.jaxpr.invars[0] for x in e.invars)]


def _of_slices(traced: core.ClosedJaxpr, shape: tuple[int, int]) -> tuple[core.ClosedJaxpr, Slices]:
    """The same function of its slices of the logits, if it reads them in no other way."""
    readers = _readers(traced)
    slices: Any = [_slice_of(equation, traced, shape) for equation in readers]
    if None in slices:
        return traced, [(slice(0, shape[0]), slice(0, shape[1]))]
    removed = set(map(id, readers))
    jaxpr = traced.jaxpr.replace(
        invars=[equation.outvars[0] for equation in readers],
        eqns=[equation for equation in traced.eqns if id(equation) not in removed],
        debug_info=traced.jaxpr.debug_info._replace(arg_names=None),
    )
    return core.ClosedJaxpr(jaxpr, traced.consts), slices


def _slice_of(
    reader: core.JaxprEqn, traced: core.ClosedJaxpr, shape: tuple[int, int]
) -> tuple[slice, ...] | None:
    """None if it is no slice, or if its place depends on the logits."""
    name, given = reader.primitive.name, reader.params
    if name == "slice":
        strides = given["strides"] or (1, 1)
        return tuple(map(slice, given["start_indices"], given["limit_indices"], strides))
    known = dict(zip(map(id, traced.jaxpr.constvars), traced.consts, strict=True))
    starts: Any = [
        x.val if isinstance(x, core.Literal) else known.get(id(x)) for x in reader.invars[1:]
    ]
    if name != "dynamic_slice" or any(start is None for start in starts):
        return None
    found = tuple(
        slice(int(i), int(i) + n) for i, n in zip(starts, given["slice_sizes"], strict=True)
    )
    for part, size, what in zip(found, shape, ("position", "the token id"), strict=True):
        if part.start < 0 or part.stop > size:  # JAX would take the nearest
            index = part.start - size if part.start < 0 else part.stop - 1
            raise SettingError(f"metric reads {what} {index}, but the logits are shaped {shape}.")
    return found
