"""The programs that pass a batch through the model: for its loss, and for that loss's gradient.

Their model has a `Trained` in place of each trained weight, and `weights` has the shards of those.
Losses and gradients are sums, not means. So batches add up exactly, and float16 does not underflow.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float

from jaxllama import ops
from jaxllama.distributed import sharding
from jaxllama.model import Transformer, repeat_kv, shard_map
from jaxllama.training import losses, shards
from jaxllama.training.examples import Batch
from jaxllama.training.losses import Chunks
from jaxllama.training.shards import Layout, Trained


@jax.jit
def evaluate(
    model: Transformer, weights: list[Array], batch: Batch, beta: Any
) -> tuple[Float[Array, ""], Float[Array, " batch"]]:
    """The summed loss, and each row's log-probability. Every device gets both."""

    def local(model: Transformer, weights: list[Array], batch: Batch, beta: Array) -> Any:
        hidden = _last_block_output(model, weights, [None] * len(weights), batch, False)
        chunks, head = Chunks.of(hidden, batch.targets), _gather_head(model, weights, hidden)
        found = losses.row_logprobs(functools.partial(_logprobs, model, None, chunks, head), chunks)
        total = losses.total_loss(found, batch, beta)
        return sharding.sum_shards(total, "batch"), sharding.join_shards(found, "batch")

    whole, rows = sharding.spec(), sharding.spec("batch")
    in_specs = sharding.BY_DEVICE, rows, whole
    return shard_map(local, repeat_kv(model), in_specs, whole)(weights, batch, beta)


def gradient_program(mesh: Mesh) -> Any:
    """`_add_gradient`, which adds in place."""
    placed = sharding.placed(mesh), NamedSharding(mesh, sharding.BY_DEVICE)
    return jax.jit(
        _add_gradient,
        out_shardings=placed,
        static_argnums=6,
        donate_argnums=2,
        compiler_options=ops.gradient_compiler_options(mesh),
    )


def _add_gradient(
    model: Transformer,
    weights: list[Array],
    gradient: list[Array],
    batch: Batch,
    beta: Any,
    key: Array | None,
    checkpointing: bool,
) -> tuple[Float[Array, ""], list[Array]]:
    """The summed loss, and `gradient` plus `gradient_scale` times its own. `key` is for dropout."""

    def local(
        model: Transformer, weights: Any, gradient: Any, batch: Batch, beta: Array, key: Any
    ) -> Any:
        sums, body = [jax.new_ref(x) for x in gradient], _with_dropout(model, key, 0)
        hidden, backward = jax.vjp(
            lambda weights: _last_block_output(body, weights, sums, batch, checkpointing), weights
        )
        total, d_hidden = _back_through_head(model, weights, sums, hidden, batch, beta, key)
        backward(d_hidden)  # which adds to `sums`
        return sharding.sum_shards(total, "batch"), [jax.freeze(ref) for ref in sums]

    model, whole, split = model.with_reverse_mode(), sharding.spec(), sharding.BY_DEVICE
    in_specs = split, split, sharding.spec("batch"), whole, whole
    on_mesh = shard_map(local, repeat_kv(model), in_specs, (whole, split))
    return on_mesh(weights, gradient, batch, beta, key)


def gradient_scale(model: Transformer, batch: Batch, beta: float) -> float:
    """Every device of a replica computes the loss, so their shares add up to that many gradients.
    DPO's leaves out its factor `beta`, which would bring it nearer to float16's smallest."""
    devices = model.backend.mesh.size // model.backend.replicas
    return devices if batch.reference is None else devices / beta


def _with_dropout(model: Transformer, key: Array | None, index: Any) -> Transformer:
    return model if key is None else model.with_dropout(jax.random.fold_in(key, index))


def _last_block_output(
    model: Transformer,
    weights: Sequence[Array],
    sums: Sequence[Any],
    batch: Batch,
    checkpointing: bool,
) -> Array:
    # The embedding stays float32, since a token's gradient is a sum over all its occurrences.
    wide = {
        i: Trained(i, dataclasses.replace(layout, dtype=np.dtype(np.float32)))
        for i, layout in shards.layouts_in(model.embed).items()
    }
    blocks, model, embed = model.blocks, model.head(), shards.filled(model.embed, wide)
    model.embed, _ = shards.gathered(shards.with_shards(embed, weights, sums), None)
    vars(model)["blocks"] = [shards.with_shards(block, weights, sums) for block in blocks]
    return model.last_block_output(
        batch.tokens, checkpointed=checkpointing, prepare=shards.gathered
    )


def _head_layouts(model: Transformer) -> dict[int, Layout]:
    return shards.layouts_in((model.norm, model.unembed))


def _gather_head(model: Transformer, weights: Sequence[Array], after: Array) -> dict[int, Array]:
    layouts = _head_layouts(model)
    own, _ = jax.lax.optimization_barrier(({i: weights[i] for i in layouts}, after))
    return {i: layout.gather(own[i]) for i, layout in layouts.items()}


def _logprobs(
    model: Transformer, key: Array | None, chunks: Chunks, head: Any, i: Array, x: Array
) -> Array:
    model = shards.filled(_with_dropout(model, key, i + 1).head(), head)
    return model.target_logprobs(x, chunks.targets[i])


def _back_through_head(
    model: Transformer,
    weights: Sequence[Array],
    sums: Sequence[Any],
    hidden: Array,
    batch: Batch,
    beta: Array,
    key: Array | None,
) -> tuple[Array, Array]:
    """The loss and its gradient for `hidden`. Those for the head's weights are added to `sums`."""
    chunks, head = Chunks.of(hidden, batch.targets), _gather_head(model, weights, hidden)
    logprobs_of, layouts = functools.partial(_logprobs, model, key, chunks), _head_layouts(model)
    if batch.reference is None:
        slopes = jnp.full(chunks.targets.shape, -1, jnp.float32)
    else:  # a pair's slope depends on all its tokens, so their logits are made twice
        rows = losses.row_logprobs(functools.partial(logprobs_of, head), chunks)
        slopes = chunks.from_rows(jax.grad(losses.total_loss)(rows, batch, beta) / beta)
    # Replicas differ in their number of chunks, so no collective may join them inside the loop.
    unscattered = {
        i: jax.new_ref(jnp.zeros(head[i].shape, jnp.float32))
        for i, layout in layouts.items()
        if layout.copies
    }

    # Each chunk's gradient is taken while its logits exist.
    def add_chunk(n: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        logprobs, backward = jax.vjp(lambda head, x: logprobs_of(head, n, x), head, chunks.x[n])
        d_head, d_x = backward(slopes[n])
        for i, change in d_head.items():
            unscattered.get(i, sums[i])[...] += change.astype(jnp.float32)
        return found[0].at[n].set(logprobs), found[1].at[n].set(d_x)

    empty = jnp.zeros_like(slopes), jnp.zeros_like(chunks.x)
    logprobs, d_hidden = map(chunks.to_rows, chunks.loop(add_chunk, empty))
    totals = {i: sums[i][...] + layouts[i].scatter(jax.freeze(x)) for i, x in unscattered.items()}
    totals, d_hidden = jax.lax.optimization_barrier((totals, d_hidden))
    for i, total in totals.items():
        sums[i][...] = total
    return losses.total_loss(logprobs.sum(1), batch, beta), d_hidden
