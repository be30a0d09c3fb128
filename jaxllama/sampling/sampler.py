"""From logits to a token. Every setting is a traced value per row, so none recompiles."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxllama.ops import Backend
from jaxllama.sampling.adjustments import Adjustments
from jaxllama.sampling.options import Options

Rows = Float[Array, "batch vocab"]

# Calls that ask for up to this many share their programs, and so their batch, with all others.
TOP_LOGPROBS = 32
_COLDEST = 1e-20  # below this, a temperature is 0: dividing by it would overflow


class Rules(NamedTuple):
    """What is compiled into the sampler."""

    n_tokens: int  # later ids are never sampled, unless they are among `eos_ids`
    eos_ids: tuple[int, ...]
    max_seq_len: int
    top_logprobs: int  # the most that a row can ask for
    full_logprobs: bool = False
    processor: Callable[..., Array] | None = None


class Sampling(NamedTuple):
    """Each row's settings, in two arrays because each costs a transfer to the device."""

    integers: UInt32[Array, "batch 4"]
    floats: Float[Array, "batch 4"]

    @classmethod
    def of(cls, rows: Sequence[tuple[Options, int]]) -> "Sampling":
        """From each row's options and seed."""
        # A greedy row has no use for filters, and the CPU's kernel skips those that are off.
        integers = [
            (
                *divmod(seed, 2**32),
                min(o.top_k, 2**31 - 1) * bool(o.temperature),
                o.top_logprobs > 0,
            )
            for o, seed in rows
        ]
        floats = [
            (o.temperature, o.top_p if o.temperature else 1, o.min_p, o.repetition_penalty)
            for o, _ in rows
        ]
        return cls(np.array(integers, np.uint32), np.array(floats, np.float32))  # type: ignore[arg-type]

    @property
    def key(self) -> UInt32[Array, "batch 2"]:
        return self.integers[:, :2]

    @property
    def top_k(self) -> Int[Array, " batch"]:
        return self.integers[:, 2].astype(jnp.int32)

    @property
    def wants_top_logprobs(self) -> Bool[Array, " batch"]:
        return self.integers[:, 3] > 0

    @property
    def temperature(self) -> Float[Array, " batch"]:
        return self.floats[:, 0]

    @property
    def top_p(self) -> Float[Array, " batch"]:
        return self.floats[:, 1]

    @property
    def min_p(self) -> Float[Array, " batch"]:
        return self.floats[:, 2]

    @property
    def penalty(self) -> Float[Array, " batch"]:
        return self.floats[:, 3]


class Settings(NamedTuple):
    sampling: Sampling
    adjustments: Adjustments


class Histories(NamedTuple):
    """Each row's tokens so far, which lie in pages as its keys do."""

    ids: Int[Array, "pages slots"]
    tables: Int[Array, "batch pages"]
    lengths: Int[Array, " batch"]

    def padded(self, width: int, padding: int) -> Int[Array, "batch width"]:
        position, page_size = jnp.arange(width), self.ids.shape[1]
        pages = jnp.take(self.tables, position // page_size, axis=1, mode="clip")
        ids = self.ids[pages, position % page_size]
        return jnp.where(position < self.lengths[:, None], ids, padding)


class Sampled(NamedTuple):
    token: Int[Array, " batch"]
    logprob: Float[Array, " batch"]  # NaN if the logits were unusable
    top: tuple[Float[Array, "batch k"], Int[Array, "batch k"]] | None  # zeros if no row wants it
    full: Rows | None


def choose(
    backend: Backend, logits: Rows, histories: Histories, settings: Settings, rules: Rules
) -> Sampled:
    """Each row's next token. A stage that no row has asked for is skipped."""
    logprobs, lengths = backend.log_softmax(logits), histories.lengths
    sampling = settings.sampling
    if rules.processor:
        tokens = histories.padded(rules.max_seq_len, 0)
        logits = jax.vmap(rules.processor)(logits, tokens, lengths).astype(jnp.float32)
    logits = hide_padding(logits, rules.n_tokens, rules.eos_ids)
    logits = jax.lax.cond(
        (sampling.penalty != 1).any() | settings.adjustments.in_use,
        lambda x: _adjust(x, histories, settings, rules),
        lambda x: x,
        logits,
    )
    token = jax.lax.cond(
        (sampling.temperature >= _COLDEST).any(),
        lambda x: draw(weigh(backend, x, sampling), sampling, lengths),
        lambda x: x.argmax(-1).astype(jnp.int32),
        logits,
    )
    usable = jnp.isfinite(logits.max(-1)) & ~jnp.isnan(logits).any(-1)
    return Sampled(
        token=token,
        logprob=jnp.where(usable, logprobs[jnp.arange(len(token)), token], jnp.nan),
        top=_top(logprobs, rules.top_logprobs, sampling) if rules.top_logprobs else None,
        full=logprobs if rules.full_logprobs else None,
    )


def _adjust(logits: Rows, histories: Histories, settings: Settings, rules: Rules) -> Rows:
    sampling, adjustments = settings
    held = histories.padded(rules.max_seq_len, logits.shape[1])
    logits = penalize(adjustments.add_biases(logits), held, sampling)
    return adjustments.mask(adjustments.penalize(logits, held), histories.lengths)


def _top(logprobs: Rows, k: int, sampling: Sampling) -> tuple[Array, Array]:
    shape = len(logprobs), k
    return jax.lax.cond(
        sampling.wants_top_logprobs.any(),
        lambda x: tuple(jax.lax.top_k(x, k)),
        lambda _: (jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32)),
        logprobs,
    )


def penalize(logits: Rows, held: Int[Array, "batch width"], sampling: Sampling) -> Rows:
    """Makes the tokens that a row holds less likely, whatever the sign of their logits."""
    rows, penalty = jnp.arange(len(logits))[:, None], sampling.penalty[:, None]
    seen = jnp.zeros(logits.shape, bool).at[rows, held].set(True, mode="drop")
    return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)


def weigh(backend: Backend, logits: Rows, sampling: Sampling) -> Rows:
    """Probabilities, up to a factor, after temperature, top-k, top-p and min-p."""
    peak = logits.max(-1, keepdims=True)
    scores = (logits - peak) / jnp.maximum(sampling.temperature, _COLDEST)[:, None]
    weights = backend.keep_best(scores, jnp.exp(scores), sampling.top_k, sampling.top_p)
    return jnp.where(weights < sampling.min_p[:, None], 0, weights)


def draw(weights: Rows, sampling: Sampling, position: Int[Array, " batch"]) -> Int[Array, " batch"]:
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

    greedy = sampling.temperature < _COLDEST
    tokens = jax.vmap(draw_row)(blocks.reshape(-1, side, side), sampling.key, position, greedy)
    return tokens.astype(jnp.int32)


def hide_padding(logits: Array, n_tokens: int, eos_ids: tuple[int, ...]) -> Array:
    """Ids from `n_tokens` on only pad the embedding, unless they are end tokens."""
    if n_tokens >= logits.shape[-1]:
        return logits
    ids = jnp.arange(logits.shape[-1])
    real = (ids < n_tokens) | jnp.isin(ids, jnp.array(eos_ids, jnp.int32))
    return jnp.where(real, logits, -jnp.inf)
