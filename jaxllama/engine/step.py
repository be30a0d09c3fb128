"""What the devices run in a step. Each function here is compiled as one program.

`forward` and `sample` are compiled apart, so that the model's layers are compiled once for each
number of tokens, however many of those are sampled from. Steps that only decode may join the two.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllama.engine.input_batch import FIRST_PLACEHOLDER, PADDING, InputBatch
from jaxllama.hooks.hook_functions import BoundHooks, site_changes
from jaxllama.hooks.sites import EMBED, NORM, Change
from jaxllama.model import KVCache, Transformer
from jaxllama.model.batched_lora import LoraArrays
from jaxllama.sampling import sampler
from jaxllama.sampling.sampler import SamplerConfig, SamplerOutput, SamplingMetadata, TokenHistory

Activations = dict[str, Array]  # by site


class Carry(NamedTuple):
    """What one program leaves on the device for the next."""

    ids: Int[Array, "pages slots"]  # the token whose keys and values each slot holds
    # For each token after which one is sampled:
    states: Float[Array, "samples dim"]  # the last norm's output
    lengths: Int[Array, " samples"]  # of its row so far
    tables: Int[Array, "samples pages"]  # its row's pages
    tokens: Int[Array, " samples"]  # what was sampled
    adapter_ids: Int[Array, " samples"]  # its row's, where the programs take named adapters


def run_model(
    model: Transformer,
    kv_cache: KVCache | None,
    batch: InputBatch,
    *,
    hooks: BoundHooks,
    sites: tuple[str, ...],
    embed: Change | None = None,
    loras: LoraArrays | None = None,
) -> tuple[KVCache | None, Activations]:
    """The forward pass of every kind of step, for each token's values at `sites`.

    `embed` replaces the embeddings, as superposed decoding does.
    """
    tokens = batch.tokens if batch.rows is None else batch.tokens[None]
    changes = site_changes(hooks, batch.hook_params, whole_rows=batch.rows is None)
    changes |= {EMBED: embed} if embed else {}
    own = loras and loras.select(batch.adapter_ids)
    found, filled = model.read_sites(tokens, sites, changes, kv_cache, batch.rows, loras=own)
    return filled, found


def forward(
    model: Transformer,
    state: tuple[KVCache, Carry],
    batch: InputBatch,
    *,
    hooks: BoundHooks,
    capture: tuple[str, ...],
    loras: LoraArrays | None = None,
) -> tuple[tuple[KVCache | None, Carry], tuple[Array, Activations]]:
    """Runs the model, and leaves the states at `batch.logits_indices` for `sample`.

    Returns the new state, an array for the host to wait on, and the captured activations.
    """
    (kv_cache, carry), rows, wanted = state, batch.rows, batch.logits_indices
    assert rows is not None
    sampled = carry.tokens.at[FIRST_PLACEHOLDER - batch.tokens].get(mode="clip")
    tokens = jnp.where(batch.tokens < PADDING, sampled, batch.tokens)
    batch = batch._replace(tokens=tokens)
    sites = *capture, NORM
    filled, found = run_model(model, kv_cache, batch, hooks=hooks, sites=sites, loras=loras)
    # An index past the last token is padding.
    kept = {site: x[0].at[wanted].get(mode="fill", fill_value=0) for site, x in found.items()}

    row, position, _ = rows.locate(len(tokens))
    owners = row.at[wanted].get(mode="clip")
    if batch.adapter_ids is not None:
        carry = carry._replace(adapter_ids=batch.adapter_ids[owners])
    carry = carry._replace(
        ids=carry.ids.at[rows.slots(len(tokens), *carry.ids.shape)].set(tokens, mode="drop"),
        states=kept[NORM],
        lengths=position.at[wanted].get(mode="clip").astype(jnp.int32) + 1,
        tables=rows.table[owners],
    )
    return (filled, carry), (carry.lengths[:1], {site: kept[site] for site in capture})


def sample(
    model: Transformer,
    carry: Carry,
    metadata: SamplingMetadata,
    *,
    config: SamplerConfig,
    loras: LoraArrays | None = None,
) -> tuple[Carry, SamplerOutput]:
    """Makes logits from as many of the carried states as `metadata` covers, and draws tokens."""
    count = len(metadata.tensors.floats)
    history = TokenHistory(carry.ids, carry.tables[:count], carry.lengths[:count])
    own = loras and loras.select(carry.adapter_ids[:count])
    logits = model.compute_logits(carry.states[:count], own)
    output = sampler.sample(model.backend, logits, history, metadata, config)
    # Not `.at[:count].set`: where that is the whole array, jax 0.11.2 crashes on several devices.
    return carry._replace(tokens=jnp.concat([output.token, carry.tokens[count:]])), output


def decode(
    model: Transformer,
    state: tuple[KVCache, Carry],
    batch: InputBatch,
    *,
    config: SamplerConfig,
    loras: LoraArrays | None = None,
    **keywords: Any,
) -> tuple[tuple[KVCache | None, Carry], tuple[SamplerOutput, Activations]]:
    """`forward`, with its keywords, and then `sample`."""
    assert batch.sampling is not None
    (kv_cache, carry), (_, captured) = forward(model, state, batch, loras=loras, **keywords)
    carry, output = sample(model, carry, batch.sampling, config=config, loras=loras)
    return (kv_cache, carry), (output, captured)


def multi_step_decode(
    model: Transformer,
    state: tuple[KVCache, Carry],
    batch: InputBatch,
    steps: Int[Array, " 1"],
    *,
    most_steps: int,
    **keywords: Any,
) -> tuple[tuple[KVCache, Carry], tuple[SamplerOutput, Activations]]:
    """Several `decode`s of one row, which share the cost of a launch. Each gives a sample."""

    def one_step(state: tuple[KVCache, Carry], i: Array) -> tuple[Any, Any]:
        assert batch.rows is not None
        is_real, before = i < steps, state[1].tokens
        own = batch._replace(
            tokens=jnp.where(is_real, jnp.where(i == 0, batch.tokens, before[:1]), PADDING),
            rows=batch.rows._replace(size=is_real.astype(jnp.int32), start=batch.rows.start + i),
            logits_indices=jnp.arange(len(before)),  # of which all but the first are padding
        )
        (kv_cache, carry), outputs = decode(model, state, own, **keywords)
        carry = carry._replace(tokens=jnp.where(is_real, carry.tokens, before))
        return (kv_cache, carry), jax.tree.map(lambda x: x[0], outputs)

    return jax.lax.scan(one_step, state, jnp.arange(most_steps))


def decode_uncached(
    model: Transformer,
    state: None,
    batch: InputBatch,
    *,
    hooks: BoundHooks,
    config: SamplerConfig,
    capture: tuple[str, ...],
    loras: LoraArrays | None = None,
) -> tuple[None, tuple[SamplerOutput, Activations]]:
    """For `use_cache=False`: the token after one whole row."""
    assert batch.sampling is not None
    _, found = run_model(model, None, batch, hooks=hooks, sites=(*capture, NORM), loras=loras)
    length = (batch.tokens != PADDING).sum(1)
    last = {site: x[0, length - 1] for site, x in found.items()}
    one_page: Any = np.zeros((1, 1), np.int32)  # which holds the whole row
    adapter_ids = length if batch.adapter_ids is None else batch.adapter_ids
    carry = Carry(batch.tokens, last[NORM], length, one_page, length, adapter_ids)
    _, output = sample(model, carry, batch.sampling, config=config, loras=loras)
    return None, (output, {site: last[site] for site in capture})
