"""A user's hook or logits processor: traced, checked, and compared by what it computes."""

import dataclasses
import hashlib
import re
import secrets
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from jaxllama.config import ModelConfig
from jaxllama.errors import Error, SettingError
from jaxllama.hooks.lifting import all_steps


@dataclasses.dataclass(frozen=True)
class Traced:
    """Traced again for each shape, with what it closes over compiled in.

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


def trace_processor(function: Any, config: ModelConfig, max_seq_len: int) -> Traced | None:
    if function is None:
        return None
    logits = jax.ShapeDtypeStruct((config.vocab_size,), jnp.float32)
    tokens, length = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((max_seq_len,), ()))
    return trace("logits_processor", function, logits, tokens, length)


def trace(name: str, function: Any, *examples: jax.ShapeDtypeStruct) -> Traced:
    unnamed = Traced(b"", name, function, examples)
    return dataclasses.replace(unnamed, fingerprint=fingerprint(unnamed, *examples))


def trace_checked(name: str, function: Any, *examples: Any, advice: str = "") -> ClosedJaxpr:
    """`function` must give an array shaped like its first argument."""
    if not callable(function):
        raise SettingError(f"{name} must be a function, got {function!r}.")
    shape = examples[0].shape
    try:
        # It may close over arrays on the mesh, such as the model's weights, which `shard_map`
        # cannot index. So it is traced as if outside, and is later given copies. An inner jit would
        # keep such arrays to itself. JAX has not seen this lambda, so it traces it afresh.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), jax.disable_jit():
            traced, output = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*examples)
    except Error:
        raise
    except (TypeError, ValueError, AttributeError, LookupError, NotImplementedError) as e:
        cause = str(e).partition("\n")[0]
        raise SettingError(
            f"{name} cannot be traced on an array shaped {shape}. Check its arguments and shapes, "
            f"write it with jax.numpy, and branch with jnp.where.{advice} "
            f"{type(e).__name__}: {cause}"
        ) from e
    if (returned := getattr(output, "shape", None)) != shape:
        raise SettingError(
            f"{name} must return an array shaped like its input: given {shape}, "
            f"it returned {returned}."
        )
    if any(step.primitive.name == "shard_map" for step in all_steps(traced.jaxpr)):
        raise SettingError(
            f"{name} calls a module that runs on the mesh, which cannot be done inside the step. "
            "Call it beforehand and close over the result, or use its weights directly."
        )
    return traced


def fingerprint(function: Callable[..., Any], *examples: Any) -> bytes:
    text = _lowered_text(function, examples)
    # What Python will do in a callback is not in the text, so such a function is like no other.
    return secrets.token_bytes(16) if _has_callback(text) else _digest(text)


def _lowered_text(function: Callable[..., Any], examples: tuple[Any, ...]) -> str:
    return jax.jit(lambda *args: function(*args), keep_unused=True).lower(*examples).as_text()


def _has_callback(text: str) -> bool:
    return re.search(r"custom_call @\w*callback", text) is not None


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
