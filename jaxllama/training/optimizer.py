"""AdamW on shards, with the constants and the formula of `torch.optim.AdamW`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


def scalars(step: int, gain: float, rate: float, weight_decay: float) -> np.ndarray:
    """For `adamw`. `step` counts from 1, and `gain` multiplies the gradient."""
    size, correction = rate / (1 - _BETA1**step), 1 / math.sqrt(1 - _BETA2**step)
    return np.array([gain, size, correction, 1 - rate * weight_decay], np.float32)


def adamw(
    weights: list[Array],
    means: list[Array],
    variances: list[Array],
    gradient: list[Array],
    scalars: Float[Array, "4"],
) -> tuple[list[Array], list[Array], list[Array]]:
    gain, size, correction, kept = scalars
    means = jax.tree.map(lambda m, g: m + (1 - _BETA1) * (gain * g - m), means, gradient)
    variances = jax.tree.map(
        lambda v, g: _BETA2 * v + (1 - _BETA2) * jnp.square(gain * g), variances, gradient
    )
    weights = jax.tree.map(
        lambda w, m, v: kept * w - size * m / (jnp.sqrt(v) * correction + _EPSILON),
        weights,
        means,
        variances,
    )
    return weights, means, variances


@jax.jit
def sum_of_squares(gradient: list[Array]) -> Float[Array, ""]:
    return jnp.stack([jnp.square(x).sum() for x in gradient]).sum()
