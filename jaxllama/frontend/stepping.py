"""`llm.step`: forward passes over a KV cache that the user holds, for a loop of their own."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxllama.distributed import hosts, sharding
from jaxllama.engine.input_batch import BatchShape
from jaxllama.engine.programs import Computation
from jaxllama.engine.request import Request
from jaxllama.errors import ContextLengthError, PromptError, SettingError
from jaxllama.frontend.device_memory import allocating
from jaxllama.frontend.forward import Branch, PackedCall
from jaxllama.frontend.llm_engine import LLMEngine, with_hook_params
from jaxllama.frontend.scoring import LOGIT_ROWS, compute_logits
from jaxllama.hooks.activation_hooks import CallLengths
from jaxllama.hooks.sites import NORM
from jaxllama.model import (
    PAGE_SIZE,
    KVCache,
    Transformer,
    kv_cache_allocator,
    pages_for,
    token_bytes,
)
from jaxllama.utils.arithmetic import bucket, ceil_div, round_up
from jaxllama.utils.checks import brief, checked_integer

_MOST_ROWS = 2**16
_LOGIT_BLOCKS = (1, 8, 32, LOGIT_ROWS)
_COPIED_PAGES = (4,)  # the buckets of a row's pages in use


@dataclasses.dataclass(eq=False)
class Cache:
    """Made by `llm.new_cache`. `llm.step` uses it up and returns the next."""

    lengths: tuple[int, ...]  # the tokens that each row holds
    _kv_cache: KVCache | None = dataclasses.field(repr=False)
    _owner: LLMEngine = dataclasses.field(repr=False)

    def select(self, rows: Iterable[int]) -> "Cache":
        """A new cache with copies of these rows, which may repeat. This one stays usable."""
        self._check_unused()
        given = rows.tolist() if hasattr(rows, "tolist") else rows
        if not isinstance(given, Iterable) or not (given := list(given)):
            raise SettingError(f"select takes a list of at least one row, got {brief(rows)}.")
        chosen = [checked_integer("A selected row", i, 0, len(self.lengths) - 1) for i in given]
        hosts.agree(rows=chosen)
        engine, new = self._owner, new_cache(self._owner, len(chosen))
        sources = np.zeros(round_up(len(chosen), engine.shapes.scheduler.replicas), np.int32)
        sources[: len(chosen)] = chosen
        pages = pages_for(engine.shapes.max_seq_len)
        static = {
            "pages": pages,
            "used": min(bucket(pages_for(self.lengths[0]), _COPIED_PAGES), pages),
        }
        copying = Computation(
            _copy_rows, (self._kv_cache, new._kv_cache), (sources,), static, head_only=True
        )
        (self._kv_cache, kv_cache), _ = engine.run(engine.programs.snapshot(), copying)
        return Cache(tuple(self.lengths[i] for i in chosen), kv_cache, self._owner)

    def _check_unused(self) -> None:
        if self._kv_cache is None:
            raise SettingError(
                "This cache was donated to an earlier step. Use the one it returned."
            )


def new_cache(engine: LLMEngine, batch_size: int) -> Cache:
    batch_size = checked_integer("batch_size", batch_size, 1, _MOST_ROWS)
    snapshot, max_seq_len = engine.programs.snapshot(), engine.input_processor.max_seq_len
    config, backend = snapshot.model.config, snapshot.model.backend
    layers = snapshot.cache_layers or 0
    pages = ceil_div(batch_size, backend.replicas) * pages_for(max_seq_len)
    each = token_bytes(config, backend.mesh.shape, backend.dtype, backend.int8_cache, layers)
    problem = (
        f"A cache of batch_size={batch_size} rows of {max_seq_len:,} tokens does not fit in "
        "memory. Lower it, or load the model with a lower max_seq_len."
    )
    with allocating(backend.mesh, pages * PAGE_SIZE * each, problem):
        kv_cache = jax.block_until_ready(kv_cache_allocator(config, backend, pages, layers)())
    return Cache((0,) * batch_size, kv_cache, engine)


def step(engine: LLMEngine, tokens: Any, cache: Cache, given_hooks: Any) -> tuple[jax.Array, Cache]:
    snapshot, inputs = engine.programs.snapshot(), engine.input_processor
    if not isinstance(cache, Cache) or cache._owner is not engine:
        raise SettingError("The cache must come from this model's new_cache() or step().")
    cache._check_unused()
    batch, done = len(cache.lengths), cache.lengths[0]
    ids = np.array(tokens.tolist() if hasattr(tokens, "tolist") else tokens, object)
    if ids.ndim != 2 or len(ids) != batch or not ids.size:
        raise PromptError(f"This cache takes ids shaped ({batch}, n), got {ids.shape}.")
    size = ids.shape[1]
    if done + size > inputs.max_seq_len:
        raise ContextLengthError(
            f"The cache holds {done} of {inputs.max_seq_len} tokens and has no room for {size} "
            "more. Start a new cache, or raise max_seq_len."
        )
    rows = [inputs.checked_ids(row) for row in ids]
    hosts.agree(tokens=rows)
    hooks = engine.trace_hooks(
        given_hooks, CallLengths([size] * batch, done + size, whole_rows=False), snapshot
    )
    requests = [Request(index=i, prompt=row, end=size) for i, row in enumerate(rows)]
    shape, packs = _pack_by_replica(engine, with_hook_params(requests, hooks), done)
    call = PackedCall(engine, snapshot, packs, shape, hooks, (NORM,), own_cache=cache._kv_cache)
    cache._kv_cache = None
    branches = itertools.chain.from_iterable(list(engine.ordered_outputs(call)))

    whole = sharding.placed(snapshot.model.backend.mesh)
    result = jnp.zeros((batch, size, inputs.config.vocab_size), jnp.float32, device=whole)
    states = (state for branch in branches for state in branch.values[NORM])
    positions = ((i, state, 0) for i, state in enumerate(states))
    block_size = bucket(min(batch * size, LOGIT_ROWS), _LOGIT_BLOCKS)
    for indices, logits in compute_logits(engine, snapshot, positions, block_size):
        result = _filled(result, logits, indices[0])
        del logits  # before the next block's are made
    return result, Cache((done + size,) * batch, call.own_cache, engine)


def _pack_by_replica(
    engine: LLMEngine, requests: list[Request], start: int
) -> tuple[BatchShape, list[tuple[Request, list[Branch]]]]:
    """One packed request for each replica's rows of the cache, whose pages are fixed."""
    shapes, size, packs = engine.shapes, len(requests[0].prompt), []
    each, pages = ceil_div(len(requests), shapes.scheduler.replicas), pages_for(shapes.max_seq_len)
    tables = np.arange(each * pages).reshape(each, pages)
    for replica, first in enumerate(range(0, len(requests), each)):
        branches = [
            Branch(r, r.prompt, start, i * size, (i + 1) * size, tables[i], replica=replica)
            for i, r in enumerate(requests[first : first + each])
        ]
        length = len(branches) * size
        packed = Request(
            index=replica,
            prompt=[0] * length,
            end=length + 1,
            max_cache_hit=0,
            max_cache_write=0,
            has_own_cache=True,
        )
        packs.append((packed, branches))
    tokens = bucket(min(each * size, shapes.buckets.prefill[-1]), shapes.buckets.prefill)
    if size == 1:  # a loop takes many such steps, so they get a program with no padding
        tokens = min(tokens, each)
    return BatchShape(tokens, min(each, tokens), pages), packs


@functools.partial(jax.jit, donate_argnames="result")
def _filled(
    result: Float[Array, "batch n vocab"], logits: Float[Array, "block vocab"], first: int
) -> Float[Array, "batch n vocab"]:
    """Writes in place, because joining the blocks at the end would hold all of them twice."""
    return result.at[jnp.divmod(first + jnp.arange(len(logits)), result.shape[1])].set(
        logits, mode="drop"
    )


def _copy_rows(
    model: Transformer, kv_caches: tuple[KVCache, KVCache], sources: Array, *, pages: int, used: int
) -> tuple[tuple[KVCache, KVCache], None]:
    """Each row has `pages`, of which only the first are `used`. Its source may be any replica's."""

    def copy(old: Array, new: Array) -> Array:
        own = old.reshape(-1, pages, *old.shape[1:])[:, :used]
        everyone = jax.lax.all_gather(own, sharding.RULES["batch"], tiled=True)
        targets = jnp.arange(len(sources))[:, None] * pages + jnp.arange(used)
        return new.at[targets].set(everyone[sources])

    return (kv_caches[0], jax.tree.map(copy, *kv_caches)), None
