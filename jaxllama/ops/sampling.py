"""Draws each row's token from its logits, in plain `jax.numpy`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

Logits = Float[Array, "batch vocab"]
KeepBest = Callable[[Array, Array, Array, Array], Array]  # `Backend.keep_best`

_COLDEST = 1e-20  # below this, a temperature is 0: dividing by it would overflow


class Sampling(NamedTuple):
    """The columns stay together, since slicing them apart would take a launch for each."""

    integers: UInt32[Array, "batch _"]  # the key's two words and top-k, and any others after them
    floats: Float[Array, "batch _"]  # the temperature, top-p and min-p, likewise
    position: Int[Array, " batch"]


def choose_tokens(logits: Logits, sampling: Sampling, keep_best: KeepBest) -> Int[Array, " batch"]:
    return jax.lax.cond(
        (sampling.floats[:, 0] >= _COLDEST).any(),
        lambda x: _draw(_filtered_weights(x, sampling, keep_best), sampling),
        lambda x: x.argmax(-1).astype(jnp.int32),
        logits,
    )


def _filtered_weights(logits: Logits, sampling: Sampling, keep_best: KeepBest) -> Logits:
    """Probabilities, up to a factor, after temperature, top-k, top-p and min-p."""
    temperature, top_p, min_p = (sampling.floats[:, i] for i in range(3))
    top_k, peak = sampling.integers[:, 2].astype(jnp.int32), logits.max(-1, keepdims=True)
    scores = (logits - peak) / jnp.maximum(temperature, _COLDEST)[:, None]
    weights = keep_best(scores, jnp.exp(scores), top_k, top_p)
    return jnp.where(weights < min_p[:, None], 0, weights)


def _draw(weights: Logits, sampling: Sampling) -> Int[Array, " batch"]:
    """Samples with noise that depends only on a row's seed and position.

    Gumbel noise picks a block of the vocabulary, then a token in it. That needs few random
    numbers and, unlike inverting a cumulative sum, is hardly ever swayed by rounding.
    """
    side = math.isqrt(weights.shape[-1] - 1) + 1
    blocks = jnp.pad(weights, ((0, 0), (0, side * side - weights.shape[-1])))

    def draw_row(blocks: Array, key: Array, position: Array, greedy: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        noise = jnp.where(greedy, 0, jax.random.gumbel(key, (2, side), jnp.float32))
        totals = blocks.sum(-1)
        block = jnp.argmax(jnp.log(jnp.where(greedy, totals > 0, totals)) + noise[0])
        return block * side + jnp.argmax(jnp.log(blocks[block]) + noise[1])

    keys, greedy = sampling.integers[:, :2], sampling.floats[:, 0] < _COLDEST
    tokens = jax.vmap(draw_row)(blocks.reshape(-1, side, side), keys, sampling.position, greedy)
    return tokens.astype(jnp.int32)
