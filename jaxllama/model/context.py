"""The forward context: what a pass gives a block beside its input, and how users' modules get by.

Our modules hand it to each other's `run`. A user's module takes only `x`, so the context is set
aside while one runs, and any module of ours that it calls takes it up again.
"""

import contextvars
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array

from jaxllama.errors import Error, SettingError
from jaxllama.hooks.sites import HookPoints
from jaxllama.hooks.tracing import users_code
from jaxllama.model import own_modules
from jaxllama.model.batched_lora import BatchedLoras
from jaxllama.ops import LayerCache, Ragged, Rotation

_current: contextvars.ContextVar[tuple["ForwardContext", tuple[int, ...], Any] | None]
_current = contextvars.ContextVar("forward_context", default=None)
# Part of `jit`'s key, so that a user's jitted module cannot bring a trace for whole rows to a step.
_is_flat = jax.make_user_context(False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class ForwardContext:
    """By default, that of a module that is called alone, on rows that start at position 0."""

    hooks: HookPoints = dataclasses.field(default_factory=HookPoints)
    rows: Ragged | None = None
    angles: Rotation | None = None  # where layers share them
    loras: BatchedLoras | None = None  # the named adapters, with each token's slot
    # Each call of attention takes the first layer of the cache, and adds it to `filled`. Whole rows
    # have no cache, and add None.
    caches: list[LayerCache] = dataclasses.field(default_factory=list)
    filled: list[Any] = dataclasses.field(default_factory=list)
    # Whether the tokens of several rows lie end to end, so that no user's module may mix them.
    is_flat: bool = dataclasses.field(default=False, metadata={"static": True})
    # Whether a user's module has reshaped the tokens, or begun a JAX transformation, before here.
    is_detached: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def current(cls, x: Array) -> "ForwardContext":
        """For one of our modules that is called with `x`."""
        if (current := _current.get()) is None:
            return cls()
        context, tokens, trace = current
        if x.shape[:-1] == tokens and trace == get_opaque_trace_state():
            return context
        return cls(is_flat=context.is_flat, is_detached=True)

    def take_cache(self) -> LayerCache | None:
        if self.is_flat and self.is_detached:
            raise own_modules.NeedsWholeRows(
                "It calls attention on reshaped tokens, or under a JAX transformation, from where "
                "the KV cache is out of reach. Use logits or generate, which pass whole rows."
            )
        if self.rows is not None and not self.caches:
            raise SettingError(
                "The model now has more attention layers than this KV cache. Make the cache after "
                "the edit."
            )
        return self.caches.pop(0) if self.caches else None

    def call(self, name: str, module: Any, x: Array, features: int | None = None) -> Array:
        """Calls a user's module. Its result has `x`'s shape, unless it has other `features`."""
        is_ids = jnp.issubdtype(x.dtype, jnp.integer)
        x = x if is_ids else x.astype(jnp.float32)
        leading = x.shape if is_ids else x.shape[:-1]
        tokens, shape = leading[:2], x.shape if features is None else (*leading, features)
        what = f"{name} is a {type(module).__name__}"
        module = own_modules.copy_of(module)  # or a change to itself would alter the program's key
        advice = own_modules.shard_advice(module)
        problem = f"It cannot be called with one array shaped {x.shape}.{advice}"
        token = _current.set((self, tokens, get_opaque_trace_state()))
        try:
            with users_code(problem), _is_flat(self.is_flat):
                y = module(x)
        except Error as e:
            raise type(e)(f"{what}. {e.reason}") from e.__cause__
        finally:
            _current.reset(token)
        if (returned := getattr(y, "shape", None)) != shape:
            raise SettingError(
                f"{what} that must return an array shaped {shape}, but it returned "
                f"{returned or f'a {type(y).__name__}'}.{advice}"
            )
        own_modules.check_call(what, module, x, len(tokens), self.is_flat)
        y, positions = y.astype(jnp.float32), self.hooks.positions
        if positions is None or positions.is_real.shape != tokens:
            return y
        # A NaN in padding could spread, and the CPU's kernels skip padding only while it is zero.
        return jnp.where(jnp.expand_dims(positions.is_real, range(len(tokens), y.ndim)), y, 0)
