"""Traces a user's hook or logits processor, checks it, and compares it by what it computes."""

import contextlib
import dataclasses
import functools
import hashlib
import re
import secrets
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.extend import core

from jaxllama.errors import Error, SettingError

ENGINE_THREAD = "jaxllama-engine"
_RAISED_IN_TRACING = (
    TypeError,
    ValueError,
    AttributeError,
    LookupError,
    NotImplementedError,
    AssertionError,
)


class ReentryGuard(threading.local):
    """Refuses a call to a model from inside its own step, which would wait for itself."""

    _is_tracing = False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Around anything that runs a user's hook or processor on this thread."""
        before, self._is_tracing = self._is_tracing, True
        try:
            yield
        finally:
            self._is_tracing = before

    def check(self, has_callbacks: bool) -> None:
        if self._is_tracing or (has_callbacks and _is_in_callback()):
            raise SettingError(
                "A hook or logits_processor has called the model, whose step is waiting for it. "
                "Make that call beforehand, and give the hook its result."
            )


def _is_in_callback() -> bool:
    """XLA runs a callback on the engine's thread, or on one of its own, where JAX calls first."""
    *_, (outermost, _) = traceback.walk_stack(None)
    began_in_jax = outermost.f_globals.get("__name__", "").startswith("jax.")
    return began_in_jax or threading.current_thread().name == ENGINE_THREAD


@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """TracedFunction again for each shape, with what it closes over compiled in.

    It equals another when both lower to the same program. Comparing the functions themselves would
    recompile for every new lambda, and would reuse a stale program after a variable that one closes
    over has changed.
    """

    fingerprint: bytes
    name: str = dataclasses.field(compare=False, repr=False)
    function: Callable[..., Any] = dataclasses.field(compare=False, repr=False)
    examples: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(compare=False, repr=False)

    def __call__(self, *args: Any) -> jax.Array:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args]
        traced = trace_checked(self.name, self.function, *shapes)
        return jax.core.eval_jaxpr(traced.jaxpr, jax.device_get(traced.consts), *args)[0]

    def check_unchanged(self) -> None:
        """A stream compiles when first read, and must not file a new program under the old name."""
        text = _lowered_text(self, self.examples)
        if not _has_callback(text) and _digest(text) != self.fingerprint:
            raise SettingError(
                f"{self.name} has changed since its call began. Keep what it closes over fixed "
                "until the stream ends, as in `lambda x, v=v: x + v`."
            )


def trace_processor(function: Any, vocab_size: int, max_seq_len: int) -> TracedFunction:
    logits = jax.ShapeDtypeStruct((vocab_size,), jnp.float32)
    tokens, length = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((max_seq_len,), ()))
    return trace("logits_processor", function, logits, tokens, length)


def trace(name: str, function: Any, *examples: jax.ShapeDtypeStruct) -> TracedFunction:
    unnamed = TracedFunction(b"", name, function, examples)
    return dataclasses.replace(unnamed, fingerprint=fingerprint(unnamed, *examples))


@contextlib.contextmanager
def users_code(problem: str) -> Iterator[None]:
    """Reports what a user's function raises as it is traced, after a sentence that names it."""
    try:
        yield
    except Error:
        raise
    except _RAISED_IN_TRACING as e:
        cause = str(e).partition("\n")[0]
        raise SettingError(f"{problem} {type(e).__name__}: {cause}") from e


def trace_checked(name: str, function: Any, *examples: Any, advice: str = "") -> core.ClosedJaxpr:
    """`function` must give an array shaped like its first argument."""
    if not callable(function):
        raise SettingError(f"{name} must be a function, got {function!r}.")
    shape = examples[0].shape
    problem = (
        f"{name} cannot be traced on an array shaped {shape}. Check its arguments and shapes, "
        f"write it with jax.numpy, and branch with jnp.where.{advice}"
    )
    # It may close over arrays on the mesh, such as the model's weights, which `shard_map` cannot
    # index. So it is traced as if outside, and is later given copies. An inner jit would keep such
    # arrays to itself. JAX has not seen this lambda, so it traces it afresh.
    outside = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with users_code(problem), outside, jax.disable_jit():
        traced, output = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*examples)
    if (returned := getattr(output, "shape", None)) != shape:
        raise SettingError(
            f"{name} must return an array shaped like its input: given {shape}, "
            f"it returned {returned}."
        )
    if any(equation.primitive.name == "shard_map" for equation in all_equations(traced.jaxpr)):
        raise SettingError(
            f"{name} calls a module that runs on the mesh, which cannot be done inside the step. "
            "Call it beforehand and close over the result, or use its weights directly."
        )
    return traced


def fingerprint(
    function: Callable[..., Any], *examples: Any, differentiable: bool = False
) -> bytes:
    examples = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), examples)
    text = _lowered_text(function, examples)
    if differentiable:
        # `stop_gradient` and a custom rule show only in the backward pass, if it can have one.
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            text += _lowered_text(functools.partial(_gradients, function), examples)
    # What Python will do in a callback is not in the text, so such a function is like no other.
    return secrets.token_bytes(16) if _has_callback(text) else _digest(text)


def _gradients(function: Callable[..., Any], *arguments: Any) -> list[jax.Array]:
    y, backward = jax.vjp(function, *arguments)
    return [x for x in jax.tree.leaves(backward(y)) if x.dtype != jax.dtypes.float0]


def _lowered_text(function: Callable[..., Any], examples: tuple[Any, ...]) -> str:
    return jax.jit(lambda *args: function(*args), keep_unused=True).lower(*examples).as_text()


def _has_callback(text: str) -> bool:
    return re.search(r"custom_call @\w*callback", text) is not None


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


class Lifted(NamedTuple):
    function: Callable[..., Any]  # takes `values`, and then the original's arguments
    values: list[Any]


def lift(traced: core.ClosedJaxpr, copy: Callable[[Any], Any] | None = None) -> Lifted:
    """Turns the values that a function closes over into arguments, so new ones compile nothing.

    Plain numbers count too: in `x + 2.0 * vector`, both do.
    """
    variables, values = list(traced.jaxpr.constvars), list(traced.consts)

    def variable_for(operand: Any) -> Any:
        if not isinstance(operand, core.Literal):
            return operand
        variables.append(core.Var(operand.aval))
        values.append(np.asarray(operand.val, operand.aval.dtype))  # type: ignore[attr-defined]
        return variables[-1]

    equations = [
        equation.replace(invars=list(map(variable_for, equation.invars)))
        for equation in traced.eqns
    ]
    jaxpr = traced.jaxpr.replace(constvars=variables, eqns=equations)
    restore = restorer(values)

    def function(values: Sequence[jax.Array], *arguments: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(jaxpr, restore(values), *arguments)[0]

    return Lifted(function, list(map(copy or host_copy, values)))


def host_copy(value: Any) -> np.ndarray:
    """In the dtype that JAX would give it. A random key becomes its integers."""
    if isinstance(value, jax.core.Tracer):
        raise SettingError(
            "This call runs on the engine, so its hooks cannot be under jit, grad or vmap. Use "
            "llm.model(tokens, hooks=...) there, or llm.gradients."
        )
    array = np.asarray(jax.random.key_data(value) if _is_key(value) else value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def as_argument(value: Any) -> Any:
    """`host_copy`, but a tracer stays one."""
    if not isinstance(value, jax.core.Tracer):
        return host_copy(value)
    return jax.random.key_data(value) if _is_key(value) else value


def restorer(originals: Sequence[Any]) -> Callable[[Sequence[jax.Array]], list[jax.Array]]:
    """Undoes `host_copy` inside a program."""
    wraps = [
        functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(value))
        if _is_key(value)
        else None
        for value in originals
    ]
    return lambda copies: [w(x) if w else x for w, x in zip(wraps, copies, strict=True)]


def all_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Those in its branches, loops and calls too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                yield from all_equations(inner)  # type: ignore[arg-type]


def calls_python(traced: core.ClosedJaxpr) -> bool:
    names = (equation.primitive.name for equation in all_equations(traced.jaxpr))
    return any(name.endswith("callback") or name == "debug_print" for name in names)


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def digest(arrays: Sequence[np.ndarray]) -> bytes:
    total = xxhash.xxh3_128()
    for array in arrays:
        total.update(f"{array.dtype}{array.shape}".encode())
        total.update(np.ravel(array).view(np.uint8).data)
    return total.digest()
