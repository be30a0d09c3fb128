"""The jitted step: score, search, mix, and one pass through the model.

It ends at the next candidates, because the host must look their n-grams up before they are scored.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxllama.engine.input_batch import PADDING, Batch
from jaxllama.model import Pool, Transformer
from jaxllama.ops import Ragged
from jaxllama.sampling.sampler import hide_padding

_BLOCK = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchRules:
    """What is compiled into the step."""

    n_tokens: int  # later ids are never candidates, unless they are among `eos_ids`
    eos_ids: tuple[int, ...]
    n_candidates: int
    states: bool


class Candidates(NamedTuple):
    tokens: Int[Array, "batch candidates"]
    logprobs: Float[Array, "batch candidates"]  # NaN if the logits were unusable
    streams: Float[Array, "batch layers+1 dim"] | None
    probabilities: Float[Array, "batch vocab"] | None


class Pairs(NamedTuple):
    """Each draft with each of its candidates. No smoothing is alpha 0, and "all" is alpha 1."""

    scores: Float[Array, "batch drafts"]  # -inf in place of a missing draft
    tokens: Int[Array, "batch drafts candidates"]
    log_p: Float[Array, "batch drafts candidates"]
    log_g: Float[Array, "batch drafts candidates"]
    alpha: Float[Array, " batch"]
    penalty: Float[Array, " batch"]


class Best(NamedTuple):
    """The best 2k pairs, best first."""

    parents: Int[Array, "batch 2*drafts"]
    tokens: Int[Array, "batch 2*drafts"]
    gains: Float[Array, "batch 2*drafts"]  # the step's score, or -inf where there is no pair
    goes_on: Bool[Array, "batch 2*drafts"]  # whether it is one of the new drafts
    weights: Float[Array, "batch 2*drafts"]  # its share of the next input


def prefill(
    model: Transformer,
    pool: Pool,
    batch: Batch,
    temperature: Float[Array, " batch"],
    *,
    rules: SearchRules,
) -> tuple[Pool | None, Candidates]:
    streams, filled = model.run(model.embed(batch.tokens[None]), pool, batch.rows)
    return filled, _propose(model, _last(streams, batch.rows), temperature, rules)


def advance(
    model: Transformer,
    pool: Pool,
    pairs: Pairs,
    rows: Ragged,
    temperature: Float[Array, " batch"],
    *,
    rules: SearchRules,
) -> tuple[Pool | None, tuple[Best, Candidates]]:
    """Each row has one token in the step, or none."""
    _, best = search(model, None, pairs, rules=rules)
    embeddings = model.embed(jnp.where(best.goes_on, best.tokens, PADDING))
    mixes = (best.weights[..., None] * embeddings).sum(1)
    row, _, is_real = rows.locate(len(mixes))
    streams, filled = model.run(jnp.where(is_real[:, None], mixes[row], 0)[None], pool, rows)
    return filled, (best, _propose(model, _last(streams, rows), temperature, rules))


def search(
    model: Transformer, state: None, pairs: Pairs, *, rules: SearchRules
) -> tuple[None, Best]:
    batch, k, width = pairs.tokens.shape
    gains = _step_scores(pairs)
    totals = (pairs.scores[..., None] + gains).reshape(batch, -1)
    totals, places = jax.lax.top_k(totals, min(2 * k, k * width))
    tokens, gains = (
        jnp.take_along_axis(x.reshape(batch, -1), places, axis=1) for x in (pairs.tokens, gains)
    )
    real = totals > -jnp.inf
    unended = real & ~jnp.isin(tokens, jnp.array(rules.eos_ids, jnp.int32))
    goes_on = unended & (jnp.cumsum(unended, axis=1) <= k)
    weights = jax.nn.softmax(totals, where=goes_on)
    return None, Best(places // width, tokens, jnp.where(real, gains, -jnp.inf), goes_on, weights)


def _step_scores(pairs: Pairs) -> Float[Array, "batch drafts candidates"]:
    def times(share: Array, logs: Array) -> Array:
        return jnp.where(logs > -jnp.inf, share * logs, -jnp.inf)  # 0 * -inf would be NaN

    alpha, penalty = pairs.alpha[:, None, None], pairs.penalty[:, None, None]
    own = times(1 - alpha, pairs.log_p)
    smoothed = own + times(alpha, pairs.log_g)
    return jnp.where((smoothed > -jnp.inf).any(-1, keepdims=True), smoothed, own - penalty)


def _last(streams: list[Array], rows: Ragged) -> list[Float[Array, "batch dim"]]:
    """Each stream at each row's last token, or zeros."""
    last, has_any = rows.offset + rows.size - 1, rows.size[:, None] > 0
    return [jnp.where(has_any, stream[0, last], 0) for stream in streams]


def _propose(
    model: Transformer, streams: list[Array], temperature: Array, rules: SearchRules
) -> Candidates:
    logits = model.to_logits(streams[-1])
    best, tokens = top_k(hide_padding(logits, rules.n_tokens, rules.eos_ids), rules.n_candidates)
    # Cutting a softmax and renormalising it is a softmax of what is left.
    logprobs = jax.nn.log_softmax((best - best[:, :1]) / temperature[:, None])
    logprobs = jnp.where(jnp.isnan(logits).any(-1, keepdims=True), jnp.nan, logprobs)
    if not rules.states:
        return Candidates(tokens, logprobs, None, None)
    return Candidates(tokens, logprobs, jnp.stack(streams, axis=1), jax.nn.softmax(logits))


def top_k(x: Float[Array, "batch vocab"], k: int) -> tuple[Array, Array]:
    """`jax.lax.top_k`, which need look only in the k blocks with the highest peaks."""
    batch, size = x.shape
    if k * _BLOCK >= size:
        values, places = jax.lax.top_k(x, k)
        return values, places
    padded = jnp.pad(x, ((0, 0), (0, -size % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(batch, -1, _BLOCK)
    # In their own order, so that a tie goes to the lower id.
    kept = jnp.sort(jax.lax.top_k(blocks.max(-1), k)[1])
    values, places = jax.lax.top_k(blocks[jnp.arange(batch)[:, None], kept].reshape(batch, -1), k)
    return values, jnp.take_along_axis(kept, places // _BLOCK, axis=1) * _BLOCK + places % _BLOCK
