"""Parts a user's function into what it computes and the values that it closes over.

The values are then a program's arguments, so that new ones compile nothing.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core


class Lifted(NamedTuple):
    function: Callable[..., Any]  # takes `values`, and then the original's arguments
    values: list[np.ndarray]


def lift(traced: core.ClosedJaxpr) -> Lifted:
    """Plain numbers count as values too: in `x + 2.0 * vector`, both do."""
    variables, values = list(traced.jaxpr.constvars), list(traced.consts)

    def variable_for(operand: Any) -> Any:
        if not isinstance(operand, core.Literal):
            return operand
        variables.append(core.Var(operand.aval))
        values.append(np.asarray(operand.val, operand.aval.dtype))  # type: ignore[attr-defined]
        return variables[-1]

    steps = [step.replace(invars=list(map(variable_for, step.invars))) for step in traced.eqns]
    jaxpr = traced.jaxpr.replace(constvars=variables, eqns=steps)
    restore = restorer(values)

    def function(values: Sequence[jax.Array], *arguments: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(jaxpr, restore(values), *arguments)[0]

    return Lifted(function, list(map(host_copy, values)))


def host_copy(value: Any) -> np.ndarray:
    """In the dtype that JAX would give it. A random key becomes its integers."""
    array = np.asarray(jax.random.key_data(value) if _is_key(value) else value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def restorer(originals: Sequence[Any]) -> Callable[[Sequence[jax.Array]], list[jax.Array]]:
    """Undoes `host_copy` inside a program."""
    wraps = [
        functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(value))
        if _is_key(value)
        else None
        for value in originals
    ]
    return lambda copies: [w(x) if w else x for w, x in zip(wraps, copies, strict=True)]


def all_steps(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Those in its branches, loops and calls too."""
    for step in jaxpr.eqns:
        yield step
        for inner in jax.tree.leaves(step.params):
            if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                yield from all_steps(inner)  # type: ignore[arg-type]


def calls_python(traced: core.ClosedJaxpr) -> bool:
    names = (step.primitive.name for step in all_steps(traced.jaxpr))
    return any(name.endswith("callback") or name == "debug_print" for name in names)


def without_effects(traced: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Only the steps that its result depends on, and so none that just print or record."""
    needed, steps = set(map(id, traced.jaxpr.outvars)), []
    for step in reversed(traced.eqns):
        if needed.intersection(map(id, step.outvars)):
            needed.update(map(id, step.invars))
            steps.append(step)
    return core.ClosedJaxpr(traced.jaxpr.replace(eqns=steps[::-1]), traced.consts)


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
