"""`model(tokens)` and `model.token_logprobs`: passes over a user's rows, with padding and hooks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllama.distributed import hosts
from jaxllama.errors import PromptError
from jaxllama.hooks.hook_functions import BoundHooks, Params, site_changes, trace_differentiable
from jaxllama.hooks.padding import PaddingLast
from jaxllama.hooks.sites import NORM, PATTERN
from jaxllama.model.decoder import Activations, Decoder, Rows
from jaxllama.model.module import map_over_rows
from jaxllama.model.own_modules import check_arrays, copy_of
from jaxllama.model.stack import PassOptions
from jaxllama.utils.arithmetic import ceil_div

LOGIT_ROWS = 256  # at a time: Llama 3's logits for 2,048 tokens and their gradient take 2 GB


def logits(
    model: Decoder, tokens: Any, hooks: Any, sites: tuple[str, ...]
) -> tuple[Array, Activations]:
    return _call(_logits, model, _checked_rows(tokens, shortest=1), hooks, sites)


def token_logprobs(model: Decoder, tokens: Any, hooks: Any) -> Float[Array, "batch seq-1"]:
    model.refuse_own_call()
    return _call(_token_logprobs, model, _checked_rows(tokens, shortest=2), hooks, ())


def _call(
    function: Callable[..., Any], model: Decoder, tokens: Rows, hooks: Any, sites: tuple[str, ...]
) -> Any:
    check_arrays(model)
    traced: tuple[BoundHooks, Params] = (), ()
    if hooks is not None:
        traced = trace_differentiable(hooks, model.site_shapes(), *tokens.shape)
    return _on_rows(function, sites, copy_of(model), tokens, *traced)


@dataclasses.dataclass(frozen=True)
class _WholeRows:
    """Inside `shard_map`: a user's rows, with their hooks."""

    tokens: Rows  # with their padding last
    padding: PaddingLast
    options: PassOptions


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_rows(
    function: Callable[[Decoder, _WholeRows], Any],
    sites: tuple[str, ...],
    model: Decoder,
    tokens: Rows,
    hooks: BoundHooks,
    tables: Params,
) -> Any:
    divides = not any(hook.function.takes_batch for hook in hooks)

    def local(model: Decoder, rows: tuple[Rows, Params], hooks: BoundHooks) -> Any:
        padding = PaddingLast.of(rows[0])
        changes = site_changes(hooks, rows[1], whole_rows=True, padding=padding)
        options = PassOptions((*sites, NORM), changes, divides_rows=divides)
        return function(model, _WholeRows(padding.move(rows[0]), padding, options))

    return map_over_rows(local, model, (tokens, tables), hooks, divide=divides)


def _logits(model: Decoder, rows: _WholeRows) -> tuple[Array, Activations]:
    found, _ = model.run(rows.tokens, rows.options)
    is_real = rows.padding.restore(rows.tokens) >= 0

    def masked(x: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_real, range(2, x.ndim)), x, 0)

    *sites, _ = rows.options.sites
    values = {s: masked(rows.padding.restore(found[s], s.endswith(PATTERN))) for s in sites}
    return masked(model.compute_logits(rows.padding.restore(found[NORM]))), values


def _token_logprobs(model: Decoder, rows: _WholeRows) -> Float[Array, "batch seq-1"]:
    targets, options = rows.tokens[:, 1:], rows.options._replace(checkpointed=True)
    # The last token decides nothing, unless a hook sees the whole row.
    fed = rows.tokens if options.changes else rows.tokens[:, :-1]
    x = model.run(fed, options)[0][NORM][:, : targets.shape[1]]
    found = _logprobs_in_chunks(model, jax.lax.collapse(x, 0, 2), targets.ravel())
    found = jnp.where(targets < model.config.vocab_size, found.reshape(targets.shape), jnp.nan)
    return rows.padding.restore(jnp.pad(found, ((0, 0), (1, 0))))[:, 1:]


def _logprobs_in_chunks(
    model: Decoder, x: Float[Array, "n dim"], targets: Int[Array, " n"]
) -> Array:
    """The backward pass makes each chunk's logits again."""
    count = ceil_div(len(x), LOGIT_ROWS)
    missing = -len(x) % count
    chunks = (
        jnp.pad(x, ((0, missing), (0, 0))).reshape(count, -1, x.shape[-1]),
        jnp.pad(targets, (0, missing), constant_values=-1).reshape(count, -1),
    )
    found = jax.lax.map(jax.checkpoint(lambda chunk: model.logprobs_of(*chunk)), chunks)
    return found.ravel()[: len(x)]


def _checked_rows(tokens: Any, shortest: int) -> Rows:
    hosts.check_not_forked()
    try:
        ids = tokens if isinstance(tokens, jax.Array | np.ndarray) else jnp.asarray(tokens)
    except (TypeError, ValueError, OverflowError):
        raise PromptError(
            "tokens must be rows of token ids, all of one length. Pad the short ones with -1."
        ) from None
    if ids.ndim != 2 or len(ids) < 1 or ids.shape[1] < shortest:
        raise PromptError(
            f"tokens must have the shape (batch, n) with n of at least {shortest}, got "
            f"{ids.shape}. Give one row as [ids]."
        )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise PromptError(f"tokens must be integers, got {ids.dtype}. Pass token ids.")
    if isinstance(ids, np.ndarray):  # whose larger ids would wrap into the vocabulary
        ids = ids.astype(np.int64).clip(-1, 2**31 - 1)
    return jnp.asarray(ids, jnp.int32)
