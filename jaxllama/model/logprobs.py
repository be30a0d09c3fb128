"""Log-probabilities of given tokens for a training loop, from a few positions' logits at a time."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllama.config import ModelConfig
from jaxllama.model.module import on_mesh
from jaxllama.model.rows import checked_rows, padding_last
from jaxllama.ops import Backend
from jaxllama.utils.arithmetic import ceil_div

LOGIT_ROWS = 256  # at a time: Llama 3's logits for 2,048 tokens and their gradient take 2 GB


class Model(Protocol):
    """What is needed here of `Transformer`, which imports this file."""

    config: ModelConfig
    backend: Backend
    embed: Any

    def run(self, x: Array, *, checkpointed: bool) -> tuple[list[Array], Any]: ...

    def to_logits(self, x: Array) -> Array: ...


def next_token_logprobs(model: Model, tokens: Any) -> Float[Array, "batch seq-1"]:
    """Entry i is for token i + 1.

    A negative id is padding, on either side, and no token sees it. It gives 0, and so does a row's
    first real token. An id past the vocabulary gives NaN.
    """
    return _on_shards(model, checked_rows(tokens, shortest=2))


def logprobs_of(model: Model, x: Float[Array, "rows dim"], targets: Int[Array, " rows"]) -> Array:
    """Inside `shard_map`: from the last block's output. A negative target gives 0."""
    return jnp.where(targets >= 0, model.backend.logprobs_of(model.to_logits(x), targets), 0)


@on_mesh
def _on_shards(model: Model, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq-1"]:
    tokens, places = padding_last(tokens)
    targets = tokens[:, 1:]
    streams, _ = model.run(model.embed(tokens[:, :-1]), checkpointed=True)
    found = _in_chunks(model, jax.lax.collapse(streams[-1], 0, 2), targets.ravel())
    found = jnp.where(targets < model.config.vocab_size, found.reshape(targets.shape), jnp.nan)
    return jnp.take_along_axis(jnp.pad(found, ((0, 0), (1, 0))), places, axis=1)[:, 1:]


def _in_chunks(model: Model, x: Float[Array, "rows dim"], targets: Int[Array, " rows"]) -> Array:
    """The backward pass makes each chunk's logits again."""
    count = ceil_div(len(x), LOGIT_ROWS)
    missing = -len(x) % count
    chunks = (
        jnp.pad(x, ((0, missing), (0, 0))).reshape(count, -1, x.shape[-1]),
        jnp.pad(targets, (0, missing), constant_values=-1).reshape(count, -1),
    )
    found = jax.lax.map(jax.checkpoint(lambda chunk: logprobs_of(model, *chunk)), chunks)
    return found.ravel()[: len(x)]
