"""Log-probabilities of given tokens for a training loop, from a few positions' logits at a time."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxllama.arithmetic import ceil_div
from jaxllama.config import ModelConfig
from jaxllama.errors import PromptError
from jaxllama.model.lora import as_if_whole
from jaxllama.model.module import on_mesh
from jaxllama.ops import Backend
from jaxllama.parallel import sharding

LOGIT_ROWS = 256  # at a time: Llama 3's logits for 2,048 tokens and their gradient take 2 GB


class Model(Protocol):
    """What is needed here of `Transformer`, which imports this file."""

    config: ModelConfig
    backend: Backend
    embed: Any
    blocks: Any

    def copy(self) -> "Model": ...

    def run(self, x: Array, *, checkpointed: bool) -> tuple[list[Array], Any]: ...

    def to_logits(self, x: Array) -> Array: ...


def next_token_logprobs(model: Model, tokens: Any) -> Float[Array, "batch seq-1"]:
    """Entry i is for token i + 1.

    A negative id is padding, on either side, and no token sees it. It gives 0, and so does a row's
    first real token. An id past the vocabulary gives NaN.
    """
    return _on_shards(model, _checked(tokens))


def logprobs_of(model: Model, x: Float[Array, "rows dim"], targets: Int[Array, " rows"]) -> Array:
    """Inside `shard_map`: from the last block's output. A negative target gives 0."""
    return jnp.where(targets >= 0, model.backend.logprobs_of(model.to_logits(x), targets), 0)


def _checked(tokens: Any) -> Int[Array, "batch seq"]:
    try:
        ids = tokens if isinstance(tokens, jax.Array | np.ndarray) else jnp.asarray(tokens)
    except (TypeError, ValueError, OverflowError):
        raise PromptError(
            "tokens must be rows of token ids, all of one length. Pad the short ones with -1."
        ) from None
    if ids.ndim != 2 or len(ids) < 1 or ids.shape[1] < 2:
        raise PromptError(
            f"tokens must have the shape (batch, n) with n of at least 2, got {ids.shape}. "
            "Give one row as [ids]."
        )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise PromptError(f"tokens must be integers, got {ids.dtype}. Pass token ids.")
    if isinstance(ids, np.ndarray):  # whose larger ids would wrap into the vocabulary
        ids = ids.astype(np.int64).clip(-1, 2**31 - 1)
    return jnp.asarray(ids, jnp.int32)


@on_mesh
def _on_shards(model: Model, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq-1"]:
    # Attention within whole rows has no mask but the causal one, so padding moves to the end.
    order = jnp.argsort(tokens < 0, axis=1, stable=True)
    tokens = jnp.take_along_axis(tokens, order, axis=1)
    model, targets = _with_stored_gradients(model), tokens[:, 1:]
    streams, _ = model.run(model.embed(tokens[:, :-1]), checkpointed=True)
    found = _in_chunks(model, jax.lax.collapse(streams[-1], 0, 2), targets.ravel())
    found = jnp.where(targets < model.config.vocab_size, found.reshape(targets.shape), jnp.nan)
    by_token = jnp.pad(found, ((0, 0), (1, 0)))
    return jnp.take_along_axis(by_token, jnp.argsort(order, axis=1), axis=1)[:, 1:]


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


def _with_stored_gradients(model: Model) -> Model:
    """A copy whose base has the gradients that one device would give it, as an adapter does.

    Otherwise training would fill the padding, and part the copies of a KV head.
    """
    model, shape = model.copy(), model.backend.mesh.shape
    splits = sharding.splits(model.config, shape["tensor"])
    for variable in _base_parameters(model):
        for dim, axis in enumerate(getattr(variable, "axes", ())):
            if sharding.RULES[axis] and shape["tensor"] > 1:
                value = variable.get_value()
                matrix = as_if_whole(value.reshape(len(value), -1), dim, axis, splits[axis])
                variable.set_value(matrix.reshape(value.shape))
    if full_stages := model.config.n_layers % shape["stage"]:
        is_layer = sharding.shard_index("layers") < full_stages
        for variable in _base_parameters(model.blocks[-1]):
            value = variable.get_value()
            if value.ndim == 1:  # in a block of zeros, only a bias has a gradient
                variable.set_value(jnp.where(is_layer, value, jax.lax.stop_gradient(value)))
    return model


def _base_parameters(module: Any) -> list[nnx.Param]:
    found = jax.tree.leaves(module, is_leaf=lambda leaf: isinstance(leaf, nnx.Variable))
    return [v for v in found if isinstance(v, nnx.Param) and not isinstance(v, nnx.LoRAParam)]
