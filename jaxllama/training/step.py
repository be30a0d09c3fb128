"""One update: gradients summed over micro-batches, clipped, and applied by AdamW.

The small programs here run on one part of the model at a time, so all blocks share them.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxllama import ops
from jaxllama.distributed import sharding
from jaxllama.model import Transformer
from jaxllama.training import loss
from jaxllama.training.batches import Batch
from jaxllama.training.loss import Factors
from jaxllama.training.options import TrainingOptions


@dataclasses.dataclass(frozen=True)
class State:
    """AdamW's moments lie on the mesh as the factors do."""

    step: int  # updates so far
    factors: Factors
    means: Factors
    variances: Factors

    @classmethod
    def start(cls, model: Transformer) -> "State":
        factors = loss.factors_of(model)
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
        value, gradient = loss.loss_and_gradient(model, factors, batch, own, checkpointing)
        sums = {part: _add(sums[part], gradient[part]) for part in sums} or gradient
        total += float(value)
    return total, sums


def norm(gradient: Factors) -> float:
    squares = jax.device_get([_squares(own) for own in gradient.values()])
    return math.sqrt(sum(map(float, jax.tree.leaves(squares))))


def update(
    state: State, gradient: Factors, gain: float, rate: float, settings: TrainingOptions
) -> State:
    """Applies `gain * gradient`. The old state stays usable, in case the new one is no good."""
    scalars = np.int32(state.step), *np.array([gain, rate, settings.weight_decay], np.float32)
    new: tuple[Factors, Factors, Factors] = {}, {}, {}
    for part, own in gradient.items():
        old = state.factors[part], state.means[part], state.variances[part]
        new[0][part], new[1][part], new[2][part] = _adamw(*old, own, *scalars)
    return State(state.step + 1, *new)


def needs_checkpointing(model: Transformer, rows: int, width: int) -> bool:
    """Whether what the backward pass keeps might take half of a device's free memory."""
    config, shape = model.config, model.backend.mesh.shape
    split = {axis: s.width for axis, s in sharding.splits(config, shape["tensor"]).items()}
    scores = split["heads"] // config.head_dim * width
    tokens = min(rows * width, max(width, model.backend.training_tokens))
    floats = tokens * (6 * config.dim + 6 * split["heads"] + 6 * split["ffn"] + 3 * scores)
    if model.backend.widens_for_gradient(model.blocks[0].mlp.up.tensor("weight")):
        floats += config.dim * (4 * split["heads"] + 3 * split["ffn"])
    return 4 * floats * config.n_layers > ops.free_bytes(model.backend.mesh) // 2


@jax.jit
def _add(a: Any, b: Any) -> Any:
    return optax.tree_utils.tree_add(a, b)


@jax.jit
def _squares(gradient: Any) -> Any:
    return jax.tree.map(lambda x: jnp.square(x).sum(), gradient)


@jax.jit
def _adamw(
    factors: Any,
    means: Any,
    variances: Any,
    gradient: Any,
    count: Any,
    gain: Any,
    rate: Any,
    decay: Any,
) -> tuple[Any, Any, Any]:
    optimizer = optax.adamw(rate, weight_decay=decay)
    state = (optax.ScaleByAdamState(count, means, variances), *optimizer.init(factors)[1:])
    changes, (adam, *_) = optimizer.update(jax.tree.map(gain.__mul__, gradient), state, factors)
    return optax.apply_updates(factors, changes), adam.mu, adam.nu
