"""The programs that pass a batch through the model: for its loss, and for that loss's gradient.

Their model has a `Trained` in place of each trained weight, and `weights` has the shards of those.
Losses and gradients are sums, not means. So batches add up exactly, and float16 does not underflow.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float

from jaxllama import ops
from jaxllama.distributed import sharding
from jaxllama.engine.residuals import Residuals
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
        inputs = Inputs(model, weights, batch, beta)
        found = losses.row_logprobs(functools.partial(_logprobs, inputs, chunks, head), chunks)
        total = losses.total_loss(found, batch, beta)
        return sharding.sum_shards(total, "batch"), sharding.join_shards(found, "batch")

    whole, rows = sharding.spec(), sharding.spec("batch")
    in_specs = sharding.BY_DEVICE, rows, whole
    return shard_map(local, repeat_kv(model), in_specs, whole)(weights, batch, beta)


class Inputs(NamedTuple):
    """Of a pass through the model, or through a segment of it that holds only some blocks."""

    model: Transformer
    weights: list[Array]
    batch: Batch
    beta: Any
    key: Array | None = None  # for dropout
    first_lora: Any = 0  # as in `with_dropout`


def programs(mesh: Mesh) -> list[Any]:
    """`_forward`, `_add_gradient` and `_backward`. The last two add to `gradient` in place.

    Each takes `x` or its gradient first, which is None where the segment begins with the embedding.
    """
    own, options = NamedSharding(mesh, sharding.BY_DEVICE), ops.gradient_compiler_options(mesh)
    jit = functools.partial(jax.jit, out_shardings=own, compiler_options=options)
    return [
        jit(_forward, static_argnums=2),
        jit(
            _add_gradient,
            static_argnums=3,
            donate_argnums=2,
            out_shardings=(sharding.placed(mesh), own, own),
        ),
        jit(_backward, donate_argnums=2),
    ]


def _on_mesh(local: Callable[..., Any], inputs: Inputs, out_specs: Any, *arrays: Any) -> Any:
    """`local(inputs, *arrays)`, where each device has its own of those arrays."""
    whole, own = sharding.spec(), sharding.BY_DEVICE
    return shard_map(
        lambda model, rest, arrays: local(Inputs(model, *rest), *arrays),
        repeat_kv(inputs.model.with_reverse_mode()),
        ((own, sharding.spec("batch"), whole, whole, whole), own),
        out_specs,
    )(inputs[1:], arrays)


def _through_blocks(x: Array | None, inputs: Inputs, sums: list[Any], checkpointing: bool) -> Any:
    """Their output, and a backward pass that adds to `sums`."""
    model = _with_dropout(inputs, 0)
    return jax.vjp(
        lambda x, weights: _last_block_output(model, weights, sums, inputs.batch, checkpointing, x),
        x,
        inputs.weights,
    )


def _add_gradient(
    x: Array | None, inputs: Inputs, gradient: list[Array], checkpointing: bool
) -> tuple[Float[Array, ""], Array | None, list[Array]]:
    """The summed loss, its gradient for `x`, and `gradient` plus `gradient_scale` times its own."""

    def local(inputs: Inputs, x: Array | None, gradient: list[Array]) -> Any:
        sums = [jax.new_ref(each) for each in gradient]
        hidden, backward = _through_blocks(x, inputs, sums, checkpointing)
        total, d_hidden = _back_through_head(inputs, sums, hidden)
        d_x, _ = backward(d_hidden)
        return sharding.sum_shards(total, "batch"), d_x, [jax.freeze(ref) for ref in sums]

    own = sharding.BY_DEVICE
    return _on_mesh(local, inputs, (sharding.spec(), own, own), x, gradient)


def _forward(x: Array | None, inputs: Inputs, checkpointing: bool) -> tuple[Array, Residuals]:
    """For a segment before the last."""

    def local(inputs: Inputs, x: Array | None) -> Any:
        sums = [jax.new_ref(each) for each in inputs.weights]  # which `_backward` replaces
        y, backward = _through_blocks(x, inputs, sums, checkpointing)
        return y, Residuals.of(y, backward, (inputs, sums))

    return _on_mesh(local, inputs, sharding.BY_DEVICE, x)


def _backward(
    d_y: Array, inputs: Inputs, gradient: list[Array], residuals: Residuals
) -> tuple[Array | None, list[Array]]:
    def local(inputs: Inputs, d_y: Array, gradient: list[Array], residuals: Residuals) -> Any:
        sums = [jax.new_ref(each) for each in gradient]
        d_x, _ = residuals.backward((inputs, sums))(d_y)
        return d_x, [jax.freeze(ref) for ref in sums]

    return _on_mesh(local, inputs, sharding.BY_DEVICE, d_y, gradient, residuals)


def gradient_scale(model: Transformer, batch: Batch, beta: float) -> float:
    """Every device of a replica computes the loss, so their shares add up to that many gradients.
    DPO's leaves out its factor `beta`, which would bring it nearer to float16's smallest."""
    devices = model.backend.mesh.size // model.backend.replicas
    return devices if batch.reference is None else devices / beta


def _with_dropout(inputs: Inputs, index: Any) -> Transformer:
    if inputs.key is None:
        return inputs.model
    return inputs.model.with_dropout(jax.random.fold_in(inputs.key, index), inputs.first_lora)


def _last_block_output(
    model: Transformer,
    weights: Sequence[Array],
    sums: Sequence[Any],
    batch: Batch,
    checkpointing: bool,
    x: Array | None = None,
) -> Array:
    # The embedding stays float32, since a token's gradient is a sum over all its occurrences.
    wide = {
        i: Trained(i, dataclasses.replace(layout, dtype=np.dtype(np.float32)))
        for i, layout in shards.layouts_in(model.embed).items()
    }
    blocks, model, embed = model.blocks, model.head(), shards.filled(model.embed, wide)
    if x is None:
        model.embed, _ = shards.gathered(shards.with_shards(embed, weights, sums), None)
    vars(model)["blocks"] = [shards.with_shards(block, weights, sums) for block in blocks]
    return model.last_block_output(
        batch.tokens, checkpointed=checkpointing, prepare=shards.gathered, stream=x
    )


def _head_layouts(model: Transformer) -> dict[int, Layout]:
    return shards.layouts_in((model.norm, model.unembed))


def _gather_head(model: Transformer, weights: Sequence[Array], after: Array) -> dict[int, Array]:
    layouts = _head_layouts(model)
    own, _ = jax.lax.optimization_barrier(({i: weights[i] for i in layouts}, after))
    return {i: layout.gather(own[i]) for i, layout in layouts.items()}


def _logprobs(inputs: Inputs, chunks: Chunks, head: Any, i: Array, x: Array) -> Array:
    model = shards.filled(_with_dropout(inputs, i + 1).head(), head)
    return model.target_logprobs(x, chunks.targets[i])


def _back_through_head(inputs: Inputs, sums: Sequence[Any], hidden: Array) -> tuple[Array, Array]:
    """The loss and its gradient for `hidden`. Those for the head's weights are added to `sums`."""
    model, weights, batch, beta, *_ = inputs
    chunks, head = Chunks.of(hidden, batch.targets), _gather_head(model, weights, hidden)
    logprobs_of, layouts = functools.partial(_logprobs, inputs, chunks), _head_layouts(model)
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
