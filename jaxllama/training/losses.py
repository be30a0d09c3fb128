"""The losses, from the last block's output: each token's cross-entropy, and DPO's for pairs.

These run inside `shard_map`, and make the logits of one chunk of positions at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllama.model.whole_rows import LOGIT_ROWS
from jaxllama.training.examples import Batch
from jaxllama.utils.arithmetic import round_up

Carry = TypeVar("Carry")


class Chunks(NamedTuple):
    """The positions that have a target come first, so prompts and padding cost no logits."""

    x: Float[Array, "chunks rows dim"]
    targets: Int[Array, "chunks rows"]
    places: Int[Array, "batch seq"]  # where each position went

    @classmethod
    def of(cls, x: Float[Array, "batch seq dim"], targets: Any) -> "Chunks":
        has_loss = targets.ravel() >= 0
        places = jnp.where(has_loss, has_loss.cumsum(), has_loss.sum() + (~has_loss).cumsum()) - 1
        places = places.reshape(targets.shape)
        return cls(_in_chunks(x, places, 0), _in_chunks(targets, places, -1), places)

    def loop(self, body: Callable[[Any, Carry], Carry], start: Carry) -> Carry:
        """`jax.lax.fori_loop` over the chunks that have a target."""
        if len(self.targets) == 1:  # XLA would lift all of the body out, and keep all its results
            return body(0, start)
        return jax.lax.fori_loop(0, (self.targets[:, 0] >= 0).sum(), body, start)

    def from_rows(self, values: Float[Array, " batch"]) -> Float[Array, "chunks rows"]:
        """For each position, the value of its row."""
        return _in_chunks(jnp.broadcast_to(values[:, None], self.places.shape), self.places, 0)

    def to_rows(self, values: Float[Array, "chunks rows *rest"]) -> Float[Array, "batch seq *rest"]:
        return jax.lax.collapse(values, 0, 2)[self.places]


def _in_chunks(x: Array, places: Int[Array, "batch seq"], padding: int) -> Array:
    rows, rest = min(LOGIT_ROWS, places.size), x.shape[2:]
    empty = jnp.full((round_up(places.size, rows), *rest), padding, x.dtype)
    return empty.at[places].set(x, unique_indices=True).reshape(-1, rows, *rest)


def row_logprobs(
    logprobs_of: Callable[[Array, Array], Array], chunks: Chunks
) -> Float[Array, " batch"]:
    """`logprobs_of(i, x)` gives those of the targets in chunk i."""
    found = chunks.loop(
        lambda i, found: found.at[i].set(logprobs_of(i, chunks.x[i])),
        jnp.zeros(chunks.targets.shape, jnp.float32),
    )
    return chunks.to_rows(found).sum(1)


def total_loss(logprobs: Float[Array, " batch"], batch: Batch, beta: Array) -> Float[Array, ""]:
    """Summed over the target tokens, or over the pairs. DPO's is TRL's "sigmoid"."""
    if batch.reference is None:
        return -logprobs.sum()
    chosen, rejected = (logprobs - batch.reference).reshape(-1, 2).T
    is_real = (batch.targets >= 0).reshape(len(chosen), -1).any(1)
    return jnp.where(is_real, -jax.nn.log_sigmoid(beta * (chosen - rejected)), 0).sum()
