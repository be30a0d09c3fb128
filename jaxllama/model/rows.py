"""Whole rows of token ids, as the model takes them. A negative id is padding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxllama.distributed import hosts
from jaxllama.errors import PromptError

Rows = Int[Array, "batch seq"]


def checked_rows(tokens: Any, shortest: int) -> Rows:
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


def padding_last(tokens: Rows) -> tuple[Rows, Rows]:
    """The rows with their padding at the end, and where each token went.

    Attention within whole rows has no mask but the causal one, so only there is padding unseen.
    """
    order = jnp.argsort(tokens < 0, axis=1, stable=True)
    return jnp.take_along_axis(tokens, order, axis=1), jnp.argsort(order, axis=1)
