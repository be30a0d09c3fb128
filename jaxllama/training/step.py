"""One training step: the loss and its gradient on the mesh, summed over micro-batches, and AdamW.

Losses and gradients are sums over tokens, not means. So batches add up exactly, and float16 does
not underflow. The optimizer's programs run on one block at a time, so all blocks share them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxllama import ops
from jaxllama.distributed import hosts, sharding
from jaxllama.model import Transformer, repeat_kv, specs
from jaxllama.model.module import Module
from jaxllama.model.transformer import LOGIT_ROWS
from jaxllama.training.examples import Batch
from jaxllama.training.options import TrainingOptions
from jaxllama.utils.arithmetic import round_up

# The LoRAs' A and B, by part ("embed", "blocks.0", ..., "unembed"), then by path ("mlp.up.a").
Factors = dict[str, dict[str, Any]]


def variables(model: Transformer) -> Factors:
    """The NNX variables that are trained."""
    found: Factors = {}
    for path, weights in model.lora_weights().items():
        for leaf in "ab" if weights.a is not None else "":
            *part, name = f"{path}.{leaf}".split(".", 2 if path.startswith("blocks.") else 1)
            found.setdefault(".".join(part), {})[name] = getattr(weights, leaf)
    return found


def factors_of(model: Transformer) -> Factors:
    return {p: {n: v.get_value() for n, v in own.items()} for p, own in variables(model).items()}


def with_factors(model: Transformer, factors: Factors) -> Transformer:
    """A copy. The parts that `factors` leaves out stay as they are."""
    model = model.copy()
    found = variables(model)
    for part, own in factors.items():
        for name, value in own.items():
            found[part][name].set_value(value)
    return model


@jax.jit
def total_loss(model: Transformer, factors: Factors, batch: Batch) -> Float[Array, ""]:
    def local(model: Transformer, batch: Batch) -> Array:
        x, targets, _ = _targets_first(model.last_block_output(batch.tokens, False), batch.targets)
        total = jax.lax.fori_loop(
            0,
            _chunks_in_use(targets),
            lambda i, total: total + _chunk_loss(model, x[i], targets[i]),
            jnp.float32(0),
        )
        return sharding.sum_shards(total, "batch")

    return _on_mesh(local, sharding.spec(), repeat_kv(with_factors(model, factors)), batch)


@functools.partial(jax.jit, static_argnames="checkpointing")
def loss_and_gradient(
    model: Transformer, factors: Factors, batch: Batch, key: Array | None, checkpointing: bool
) -> tuple[Float[Array, ""], Factors]:
    """The summed loss of a batch, and its gradient for the factors. `key` is for dropout."""
    model = _with_reverse_mode(model)
    split, mesh = specs(variables(model)), model.backend.mesh

    def local(model: Transformer, batch: Batch, key: Array | None) -> Any:
        factors, (rows, width) = factors_of(model), batch.tokens.shape
        fitting = (n for n in range(1, rows) if rows % n == 0)
        n_parts = next(
            (n for n in fitting if rows // n * width <= model.backend.training_tokens), rows
        )
        keys = None if key is None else jax.random.split(key, n_parts)

        def add_rows(sums: Any, own: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, of_rows(model, factors, *own)), None

        zeros = jax.tree.map(jnp.zeros_like, (jnp.float32(0), factors))
        parts = jax.tree.map(lambda x: x.reshape(n_parts, -1, width), batch)
        (total, gradient), _ = jax.lax.scan(add_rows, zeros, (parts, keys), unroll=n_parts == 1)
        return sharding.sum_shards(total, "batch"), jax.tree.map(all_reduce, gradient, split)

    def of_rows(model: Transformer, factors: Factors, batch: Batch, key: Array | None) -> Any:
        def adapted(factors: Factors, index: Any) -> Transformer:
            changed = with_factors(model, factors)
            return changed if key is None else changed.with_dropout(jax.random.fold_in(key, index))

        head = {part: own for part, own in factors.items() if part == "unembed"}
        body = {part: own for part, own in factors.items() if part != "unembed"}
        hidden, backward = jax.vjp(
            lambda body: adapted(body, 0).last_block_output(batch.tokens, checkpointing), body
        )
        x, targets, order = _targets_first(hidden, batch.targets)

        # Each chunk's gradient is taken while its logits exist, so they are never made twice.
        def add_chunk(i: Array, sums: Any) -> Any:
            total, d_head, d_x = sums
            loss, (d_own, d_chunk) = jax.value_and_grad(
                lambda head, x: _chunk_loss(adapted(head, i + 1), x, targets[i]), (0, 1)
            )(head, x[i])
            return total + loss, jax.tree.map(jnp.add, d_head, d_own), d_x.at[i].set(d_chunk)

        zeros = jax.tree.map(jnp.zeros_like, (jnp.float32(0), head, x))
        total, d_head, d_x = jax.lax.fori_loop(0, _chunks_in_use(targets), add_chunk, zeros)
        (d_body,) = backward(d_x.reshape(-1, x.shape[-1])[order].reshape(hidden.shape))
        return total, d_body | d_head

    def all_reduce(gradient: Array, spec: PartitionSpec) -> Array:
        """Each copy of a factor has only its own device's share of the gradient. And every device
        of a replica has computed the loss, so the shares add up to that many gradients."""
        copies = [axis for axis in mesh.shape if axis not in jax.tree.leaves(tuple(spec))]
        total = jax.lax.psum(gradient, tuple(axis for axis in copies if mesh.shape[axis] > 1))
        return total / (mesh.size // model.backend.replicas)

    def repeated(factors: Factors) -> tuple[Factors, Transformer]:
        changed = repeat_kv(with_factors(model, factors))
        return factors_of(changed), changed

    _, add_replicas, given = jax.vjp(repeated, factors, has_aux=True)
    total, gradient = _on_mesh(local, (sharding.spec(), split), given, batch, key)
    return total, *add_replicas(gradient)


def _with_reverse_mode(model: Transformer) -> Transformer:
    model, backend = model.copy(), model.backend.with_reverse_mode()
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Module):
            module.backend = backend
    return model


def _on_mesh(local: Callable[..., Any], out_specs: Any, model: Transformer, *arguments: Any) -> Any:
    """The arguments are the batch, and perhaps one that is replicated."""
    given = (sharding.spec("batch"), sharding.spec())[: len(arguments)]
    return jax.shard_map(
        local,
        mesh=model.backend.mesh,
        in_specs=(specs(model), *given),
        out_specs=out_specs,
        check_vma=False,
    )(model, *arguments)


def _targets_first(x: Float[Array, "batch seq dim"], targets: Any) -> tuple[Array, Array, Array]:
    """Both in chunks, with the positions that have a loss first, and where each position went.
    So prompts and padding cost no logits."""
    x, targets = x.reshape(-1, x.shape[-1]), targets.ravel()
    rows, has_loss = min(LOGIT_ROWS, len(x)), targets >= 0
    order = jnp.where(has_loss, has_loss.cumsum(), has_loss.sum() + (~has_loss).cumsum()) - 1
    size = round_up(len(x), rows)
    x = jnp.zeros((size, x.shape[-1])).at[order].set(x, unique_indices=True)
    targets = jnp.full(size, -1).at[order].set(targets, unique_indices=True)
    return x.reshape(-1, rows, x.shape[-1]), targets.reshape(-1, rows), order


def _chunks_in_use(targets: Int[Array, "chunks rows"]) -> Array:
    return (targets[:, 0] >= 0).sum()


def _chunk_loss(model: Transformer, x: Array, targets: Int[Array, " rows"]) -> Array:
    return -model.target_logprobs(x, targets).sum()


@dataclasses.dataclass(frozen=True)
class State:
    """AdamW's moments lie on the mesh as the factors do."""

    step: int  # updates so far
    factors: Factors
    means: Factors
    variances: Factors

    @classmethod
    def start(cls, model: Transformer) -> "State":
        factors = factors_of(model)
        zeros = jax.tree.map(
            lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), factors
        )
        return cls(0, factors, zeros, zeros)


def learning_rates(peak: float, warmup_steps: int, steps: int) -> np.ndarray:
    """For each step. The curve starts before the first and ends after the last, so neither is 0."""
    schedule = optax.warmup_cosine_decay_schedule(0, peak, warmup_steps, steps + 1)
    return np.asarray(schedule(np.arange(1, steps + 1)))


def accumulate(
    model: Transformer,
    factors: Factors,
    batches: Iterable[Batch],
    key: jax.Array | None,
    checkpointing: bool,
) -> tuple[float, Factors]:
    total = 0.0
    sums: Factors = {}
    for i, batch in enumerate(batches):
        own = None if key is None else jax.random.fold_in(key, i)
        value, gradient = loss_and_gradient(model, factors, batch, own, checkpointing)
        sums = {part: _add(sums[part], gradient[part]) for part in sums} or gradient
        total += float(value)
    return total, sums


def norm(gradient: Factors) -> float:
    return math.hypot(*jax.device_get([_norm(own) for own in gradient.values()]))


def update(
    state: State, gradient: Factors, gain: float, rate: float, settings: TrainingOptions
) -> State:
    """Applies `gain * gradient`. The old state stays usable, in case the new one is no good."""
    count, scalars = np.int32(state.step), np.array([gain, rate, settings.weight_decay], np.float32)
    new: tuple[Factors, Factors, Factors] = {}, {}, {}
    for part, own in gradient.items():
        adam = optax.ScaleByAdamState(count, state.means[part], state.variances[part])
        new[0][part], new[1][part], new[2][part] = _adamw(state.factors[part], own, adam, *scalars)
    return State(state.step + 1, *new)


def needs_checkpointing(model: Transformer, rows: int, width: int) -> bool:
    """Whether what the backward pass keeps might take half of a device's free memory."""
    free = min(hosts.gather(ops.free_bytes(model.backend.mesh)))
    return _kept_bytes(model, rows, width) > free // 2


def wanted_bytes(model: Transformer, rows: int, width: int, n_params: int) -> int:
    """The memory with which each device trains `n_params` factors without checkpointing."""
    # The factors and Adam's two moments, before and after a step, and two gradients.
    state = 4 * 8 * n_params
    logits = 4 * 4 * LOGIT_ROWS * model.config.vocab_size
    return 2 * _kept_bytes(model, rows, width) + state + logits


def _kept_bytes(model: Transformer, rows: int, width: int) -> int:
    config, shape = model.config, model.backend.mesh.shape
    split = {axis: s.width for axis, s in sharding.splits(config, shape["tensor"]).items()}
    scores = split["heads"] // config.head_dim * width
    tokens = min(rows * width, max(width, model.backend.training_tokens))
    # Where the stages of a block differ in kind, each computes both MLPs.
    stages = sharding.stage_layers(config.n_layers, shape["stage"])
    kinds = [{config.is_sparse(i) for i in own if i is not None} for own in zip_longest(*stages)]
    dense, sparse = (np.mean([kind in own for own in kinds]) for kind in (False, True))
    ffn, routed = dense * split["ffn"] + sparse * split.get("shared_ffn", 0), 0
    if config.moe:
        (axis,) = sharding.on_shards(("expert_ffn",), config, shape["tensor"])
        # The reference `grouped_matmul` keeps tiles that can be half padding. Kernels keep less.
        routed = sparse * config.moe.top_k * (12 * config.dim + 12 * split[axis])
    floats = tokens * (6 * config.dim + 6 * split["heads"] + 6 * ffn + routed + 3 * scores)
    # Routed experts are widened one at a time, and are not kept.
    if model.backend.widens_for_gradient(model.blocks[0].attention.q.tensor("weight")):
        floats += config.dim * (4 * split["heads"] + 3 * ffn)
    return int(4 * floats * config.n_layers)


_add, _norm = jax.jit(optax.tree_utils.tree_add), jax.jit(optax.tree_utils.tree_norm)


@jax.jit
def _adamw(factors: Any, gradient: Any, adam: Any, gain: Any, rate: Any, decay: Any) -> Any:
    """The new factors, and Adam's new first and second moments."""
    optimizer = optax.adamw(rate, weight_decay=decay)
    state = (adam, *optimizer.init(factors)[1:])
    changes, (adam, *_) = optimizer.update(jax.tree.map(gain.__mul__, gradient), state, factors)
    return optax.apply_updates(factors, changes), adam.mu, adam.nu
