"""A cache of the user's own, and single steps over it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxllama.arithmetic import bucket, ceil_div
from jaxllama.checks import checked_integer
from jaxllama.engine.batch import Batch, BatchShape, Piece, pack
from jaxllama.engine.limits import LARGEST
from jaxllama.engine.programs import Programs
from jaxllama.engine.prompts import PromptReader
from jaxllama.engine.turns import Turns
from jaxllama.errors import PromptError, SettingError
from jaxllama.model import Pool, Transformer, pages_for, pool_allocator
from jaxllama.parallel import hosts, sharding


@dataclasses.dataclass(eq=False)
class Cache:
    """Made by `llm.new_cache`. `llm.step` uses it up and returns the next."""

    lengths: tuple[int, ...]  # the tokens that each row holds
    _pool: Pool | None = dataclasses.field(repr=False)
    _owner: Programs = dataclasses.field(repr=False)


def new_cache(turns: Turns, max_seq_len: int, batch_size: int) -> Cache:
    batch_size = checked_integer("batch_size", batch_size, 1, LARGEST["max_batch_size"])
    model = turns.model
    pages = ceil_div(batch_size, turns.capacity.replicas) * pages_for(max_seq_len)
    # Free memory cannot decide this beforehand, because a CPU's cache takes only what is written.
    try:
        pool = jax.block_until_ready(pool_allocator(model.config, model.backend, pages)())
    except jax.errors.JaxRuntimeError as e:
        if "out of memory" not in str(e).lower():
            raise
        raise SettingError(
            f"A cache of batch_size={batch_size} rows of {max_seq_len:,} tokens does not fit in "
            "memory. Lower it, or load the model with a lower max_seq_len."
        ) from None
    return Cache((0,) * batch_size, pool, turns.programs)


def step(turns: Turns, reader: PromptReader, tokens: Any, cache: Cache) -> tuple[jax.Array, Cache]:
    if not isinstance(cache, Cache) or cache._owner is not turns.programs:
        raise SettingError("The cache must come from this model's new_cache() or step().")
    if cache._pool is None:
        raise SettingError("This cache was donated to an earlier step. Use the one it returned.")
    batch, done = len(cache.lengths), cache.lengths[0]
    ids = np.array(tokens.tolist() if hasattr(tokens, "tolist") else tokens, object)
    if ids.ndim != 2 or len(ids) != batch or not ids.size:
        raise PromptError(f"This cache takes ids shaped ({batch}, n), got {ids.shape}.")
    size = ids.shape[1]
    if done + size > reader.max_seq_len:
        raise PromptError(
            f"The cache holds {done} of {reader.max_seq_len} tokens and has no room for {size} "
            "more. Start a new cache, or raise max_seq_len."
        )
    ids = np.array([reader.checked_ids(row) for row in ids], np.int32)
    hosts.agree(tokens=ids.tolist())
    replicas, widths = turns.capacity.replicas, turns.model.backend.buckets.prefill
    each, pages = ceil_div(batch, replicas), pages_for(reader.max_seq_len)
    whole = sharding.placed(turns.model.backend.mesh)
    result = jnp.zeros((batch, size, reader.config.vocab_size), jnp.float32, device=whole)
    pool, cache._pool = cache._pool, None
    for first in range(0, size, widths[-1]):
        part = ids[:, first : first + widths[-1]]
        count = part.shape[1]
        pieces = [
            Piece(row, done + first, range(i % each * pages, (i % each + 1) * pages), count == 1)
            for i, row in enumerate(part)
        ]
        by_replica = [pieces[r * each : (r + 1) * each] for r in range(replicas)]
        # Padding has logits too. Many short rows share one bucket, and long ones take one each.
        padded = min(bucket(each * count, widths), each * bucket(count, (1, *widths)))
        shape = BatchShape(padded, each, pages)
        pool, logits = turns.run_with_state(_logits, pool, pack(by_replica, shape))
        result = _filled(result, logits, first, each, count)
        del logits  # before the next part's are made
    return result, Cache((done + size,) * batch, pool, turns.programs)


@functools.partial(jax.jit, donate_argnames="result", static_argnames=("each", "count"))
def _filled(
    result: Float[Array, "batch n vocab"],
    logits: Float[Array, "replicas padded vocab"],
    first: int,
    each: int,
    count: int,
) -> Float[Array, "batch n vocab"]:
    """Writes in place, because joining the parts at the end would hold all of them twice."""
    rows = logits[:, : each * count].reshape(-1, count, logits.shape[-1])[: len(result)]
    return jax.lax.dynamic_update_slice_in_dim(result, rows, first, axis=1)


def _logits(model: Transformer, pool: Pool, batch: Batch) -> tuple[Pool | None, Array]:
    streams, filled = model.run(model.embed(batch.tokens[None]), pool, batch.rows)
    return filled, model.to_logits(streams[-1])
