"""What the devices run in a step of superposed decoding.

A decoding row's input is a weighted mix of its drafts' last tokens. The step ends at the next
candidates, because the host must look their n-grams up before they are scored.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllama.engine.input_batch import InputBatch
from jaxllama.engine.step import run_model
from jaxllama.hooks.sites import NORM, stream_sites
from jaxllama.model import KVCache, Transformer
from jaxllama.model.context import ForwardContext
from jaxllama.ops.paged_attention import TokenPositions
from jaxllama.sampling.sampler import hide_padding


class SearchConfig(NamedTuple):
    """What is compiled into the step."""

    n_tokens: int  # later ids are never candidates, unless they are among `eos_ids`
    eos_ids: tuple[int, ...]
    n_candidates: int
    states: bool


class Mixes(NamedTuple):
    tokens: Int[Array, "rows drafts"]  # padded with -1
    weights: Float[Array, "rows drafts"]
    temperature: Float[Array, " rows"]


class Candidates(NamedTuple):
    """For each row's last token in the step."""

    tokens: Int[Array, "rows candidates"]
    logprobs: Float[Array, "rows candidates"]  # NaN if the logits were unusable
    hidden_states: Float[Array, "rows layers+1 dim"] | None = None
    probabilities: Float[Array, "rows vocab"] | None = None


def superposed_step(
    model: Transformer, kv_cache: KVCache, batch: InputBatch, mixes: Mixes, *, config: SearchConfig
) -> tuple[KVCache | None, Candidates]:
    rows = batch.rows
    assert rows is not None
    mixed = (mixes.weights[..., None] * model.embed_tokens(mixes.tokens, ForwardContext())).sum(1)

    def mix(x: Array, places: TokenPositions) -> Array:
        return jnp.where(rows.decoding[places.row, None], mixed[places.row], x)

    streams = stream_sites(model.n_layers) if config.states else ()
    filled, found = run_model(model, kv_cache, batch, hooks=(), sites=(*streams, NORM), embed=mix)
    last, has_any = rows.offset + rows.size - 1, rows.size[:, None] > 0
    found = {site: jnp.where(has_any, x[0, last], 0) for site, x in found.items()}

    logits = model.compute_logits(found[NORM])
    allowed = hide_padding(logits, config.n_tokens, config.eos_ids)
    best, tokens = model.backend.top_k(allowed, config.n_candidates)
    # Cutting a softmax and renormalising it is a softmax of what is left.
    logprobs = jax.nn.log_softmax((best - best[:, :1]) / mixes.temperature[:, None])
    logprobs = jnp.where(jnp.isnan(logits).any(-1, keepdims=True), jnp.nan, logprobs)
    if not config.states:
        return filled, Candidates(tokens, logprobs)
    states = jnp.stack([found[site] for site in streams], axis=1)
    return filled, Candidates(tokens, logprobs, states, jax.nn.softmax(logits))
