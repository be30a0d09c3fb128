"""A user's hooks and logits processor: checked, and compared by what they compute."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxllama.config import ModelConfig
from jaxllama.errors import SettingError


@dataclasses.dataclass(frozen=True)
class Traced:
    """Equal to another when both lower to the same program.

    Comparing the functions themselves would recompile for every new lambda, and would reuse a
    stale program after a variable that one closes over has changed.
    """

    fingerprint: bytes
    function: Callable[..., Any] = dataclasses.field(compare=False, repr=False)

    def __call__(self, *args: Any) -> jax.Array:
        return self.function(*args)


TracedHooks = tuple[tuple[int, Traced], ...]


def trace_hooks(hooks: Any, config: ModelConfig) -> TracedHooks:
    if hooks is None:
        return ()
    if not isinstance(hooks, Mapping):
        raise SettingError(f"hooks must be a mapping such as {{'blocks.0': fn}}, got {hooks!r}.")
    traced = {}
    for name, function in hooks.items():
        match = re.fullmatch(r"blocks\.(0|[1-9]\d*)", str(name))
        if not match or int(match[1]) >= config.n_layers:
            raise SettingError(
                f"There is no {name!r} to hook. Use 'blocks.0' to 'blocks.{config.n_layers - 1}'."
            )
        stream = jax.ShapeDtypeStruct((2, 3, config.dim), jnp.float32)
        traced[int(match[1])] = _trace(f"The hook on {name}", function, stream)
    return tuple(sorted(traced.items()))


def trace_processor(function: Any, config: ModelConfig, max_seq_len: int) -> Traced | None:
    if function is None:
        return None
    logits = jax.ShapeDtypeStruct((config.vocab_size,), jnp.float32)
    tokens, length = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((max_seq_len,), ()))
    return _trace("logits_processor", function, logits, tokens, length)


def _trace(name: str, function: Any, *args: jax.ShapeDtypeStruct) -> Traced:
    if not callable(function):
        raise SettingError(f"{name} must be a function, got {function!r}.")
    try:
        lowered = jax.jit(lambda *args: function(*args)).lower(*args)  # a new lambda: never cached
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as e:
        raise SettingError(
            f"{name} cannot be traced. Write it with jax.numpy, and branch with jnp.where. "
            f"JAX says: {str(e).splitlines()[0]}"
        ) from e
    if (shape := getattr(lowered.out_info, "shape", None)) != args[0].shape:
        raise SettingError(
            f"{name} must return an array shaped like its input: given {args[0].shape}, "
            f"it returned {shape}."
        )
    text = lowered.as_text()
    if "callback" in text:  # the Python behind a callback is not in the text
        text += str(id(function))
    return Traced(hashlib.blake2b(text.encode(), digest_size=16).digest(), function)
