"""The two functions that make a step: `forward` over flat tokens, and then `sample`.

They are compiled apart, so that the model's layers are compiled once for each total of tokens,
however many of those are sampled from and in whatever way. Only decoding rows join them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllama.engine.input_batch import PADDING, Batch
from jaxllama.hooks.traced_hooks import Bound, Params, changes
from jaxllama.model import Pool, Transformer
from jaxllama.model.sites import NORM
from jaxllama.sampling.sampler import Histories, Rules, Sampled, Settings, choose

Captured = dict[str, Array]  # by site, with a first axis over the tokens that are sampled after


class Carry(NamedTuple):
    """What one function leaves on the device for the next."""

    ids: Int[Array, "pages slots"]  # the token whose keys and values each slot holds
    states: Float[Array, "samples dim"]  # the last norm's output
    lengths: Int[Array, " samples"]  # of the row so far
    tables: Int[Array, "samples pages"]  # the row's pages
    tokens: Int[Array, " samples"]  # what was sampled


def last_steps_sample(index: int) -> int:
    """Stands in a batch for a token that the host has not yet seen."""
    return PADDING - 1 - index


def forward(
    model: Transformer,
    state: tuple[Pool, Carry],
    batch: Batch,
    params: Params,
    wanted: Int[Array, " samples"],
    *,
    hooks: Bound,
    capture: tuple[str, ...],
) -> tuple[tuple[Pool | None, Carry], tuple[Array, Captured]]:
    """Runs the blocks, and keeps the output of the `wanted` tokens. An index past the last is none.

    Its own first output is only something for the host to wait on.
    """
    (pool, carry), (tokens, rows) = state, batch
    sampled = carry.tokens.at[PADDING - 1 - tokens].get(mode="clip")
    tokens = jnp.where(tokens < PADDING, sampled, tokens)
    sites = (*capture, NORM)
    found, filled = model.read_sites(tokens[None], sites, changes(hooks, params), pool, rows)
    kept = {site: x[0].at[wanted].get(mode="fill", fill_value=0) for site, x in found.items()}

    row, position, _ = rows.locate(len(tokens))
    carry = carry._replace(
        ids=carry.ids.at[rows.slots(len(tokens), *carry.ids.shape)].set(tokens, mode="drop"),
        states=kept[NORM],
        lengths=position.at[wanted].get(mode="clip").astype(jnp.int32) + 1,
        tables=rows.table[row.at[wanted].get(mode="clip")],
    )
    return (filled, carry), (carry.lengths[:1], {site: kept[site] for site in capture})


def sample(
    model: Transformer, carry: Carry, settings: Settings, *, rules: Rules
) -> tuple[Carry, Sampled]:
    """Draws a token after as many of the wanted ones as `settings` has lines for."""
    count = len(settings.sampling.temperature)
    histories = Histories(carry.ids, carry.tables[:count], carry.lengths[:count])
    logits = model.unembed(carry.states[:count])
    sampled = choose(model.backend, logits, histories, settings, rules)
    return carry._replace(tokens=carry.tokens.at[:count].set(sampled.token)), sampled


def decode(
    model: Transformer,
    state: tuple[Pool, Carry],
    batch: Batch,
    params: Params,
    wanted: Int[Array, " samples"],
    settings: Settings,
    *,
    rules: Rules,
    **probing: Any,
) -> tuple[tuple[Pool | None, Carry], tuple[Sampled, Captured]]:
    """`forward`, with its keywords, and then `sample`."""
    (pool, carry), (_, captured) = forward(model, state, batch, params, wanted, **probing)
    carry, sampled = sample(model, carry, settings, rules=rules)
    return (pool, carry), (sampled, captured)


def run_ahead(
    model: Transformer,
    state: tuple[Pool, Carry],
    batch: Batch,
    params: Params,
    settings: Settings,
    steps: Int[Array, " 1"],
    *,
    most_steps: int,
    **decoding: Any,
) -> tuple[tuple[Pool, Carry], tuple[Sampled, Captured]]:
    """Several steps of one decoding row, which share the cost of a launch. A sample for each."""
    wanted = jnp.arange(len(state[1].tokens))  # of which only the first is a token of the step

    def one_step(state: tuple[Pool, Carry], i: Array) -> tuple[Any, Any]:
        is_real, before = i < steps, state[1].tokens
        tokens = jnp.where(is_real, jnp.where(i == 0, batch.tokens, before[:1]), PADDING)
        rows = batch.rows._replace(size=is_real.astype(jnp.int32), start=batch.rows.start + i)
        (pool, carry), outputs = decode(
            model, state, Batch(tokens, rows), params, wanted, settings, **decoding
        )
        carry = carry._replace(tokens=jnp.where(is_real, carry.tokens, before))
        return (pool, carry), jax.tree.map(lambda x: x[0], outputs)

    return jax.lax.scan(one_step, state, jnp.arange(most_steps))
