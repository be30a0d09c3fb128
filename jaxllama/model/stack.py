"""Runs a model's blocks one after another, each with its layer of the KV cache and its hooks."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllama.config import Layer
from jaxllama.distributed import sharding
from jaxllama.errors import SettingError, error_context
from jaxllama.hooks.sites import OUTPUT, Change, HookPoints
from jaxllama.model.attention import Attention
from jaxllama.model.batched_lora import BatchedLoras
from jaxllama.model.block import Block, BlockOutput, Residual, Stream, run_block
from jaxllama.model.cache import KVCache
from jaxllama.model.context import ForwardContext
from jaxllama.model.module import Module
from jaxllama.model.own_modules import all_modules, copy_of, is_ours, own_calls
from jaxllama.model.pipeline import Outputs, run_pipeline
from jaxllama.ops import Ragged, Rotation
from jaxllama.ops.paged_attention import TokenPositions

BlockRunner = Callable[[Any, Residual, ForwardContext], BlockOutput]
_FOR_EVERY_PASS = jax.jit(run_block)  # with hooks, its cache would keep a user's functions alive


class PassOptions(NamedTuple):
    sites: Collection[str]  # whose values are wanted
    changes: Mapping[str, Change]
    is_flat: bool = False  # as in `ForwardContext`
    loras: BatchedLoras | None = None  # the named adapters, with each row's slot
    # Whether the backward pass computes each block again, and keeps only its input.
    checkpointed: bool = False
    divides_rows: bool = True  # into microbatches, where there are stages
    # Applied to each block and its input as the block begins, inside its checkpoint.
    prepare: Callable[[Any, Residual], tuple[Any, Residual]] | None = None
    # For a model that holds only some of its blocks: the first one's layer, and what it takes in
    # place of the embeddings.
    first_layer: int = 0
    stream: Stream | None = None


def run_blocks(
    model: Module,
    blocks: Sequence[Any],
    options: PassOptions,
    x: Stream,
    cache: KVCache | None,
    rows: Ragged | None,
    positions: TokenPositions,
) -> tuple[Outputs, list[Any]]:
    """Each layer's values, and the layers of the cache that were filled."""
    _check_loaded_alike(model)
    if (count := model.backend.mesh.shape["stage"]) == 1:
        layers = range(options.first_layer, options.first_layer + len(blocks))
        return _run_stage(blocks, [layers], options, x, cache, rows, positions)
    stages = sharding.stage_layers(model.config.n_layers, count)
    run = functools.partial(_run_stage, _as_loaded(blocks, len(stages[0])), stages, options)
    batches = count if options.divides_rows else 1, model.backend.buckets.prefill[0]
    outputs, filled = run_pipeline(run, stages, *batches, x, cache, rows, positions)
    return outputs, filled or [None] * len(blocks)


def _run_stage(
    blocks: Sequence[Any],
    stages: list[range],
    options: PassOptions,
    x: Stream,
    cache: KVCache | None,
    rows: Ragged | None,
    positions: TokenPositions,
) -> tuple[Outputs, list[Any]]:
    """This device's blocks."""
    run_changed, run_plain, run_hooked = _runners(options)
    angles: dict[tuple[Layer, ...], Rotation] = {}  # made once for each kind of block
    residual, outputs, filled = Residual.of(x), [], list[Any]()
    loras = options.loras and options.loras.for_tokens(positions)
    for j, block in enumerate(blocks):
        layers = [stage[j] for stage in stages if j < len(stage)]
        hooks = HookPoints.of(layers, options.changes, options.sites, positions)
        unused = list(cache or ())[len(filled) :]
        context = ForwardContext(hooks, rows, caches=unused, is_flat=options.is_flat)
        context.loras = loras and loras._replace(layer=np.int32(j))
        run = run_changed
        # Only a block with a user's module may call attention any number of times.
        if _is_unchanged(block):
            if (kind := block.attention.layers) not in angles:
                angles[kind] = block.attention.rotation(x.shape[1], rows)
            context.angles, context.caches = angles[kind], unused[:1]
            run = run_hooked if hooks.changes else run_plain
        with error_context(f"blocks.{layers[0]}"):
            after, own, found = run(block, residual, context)
        if len(layers) < len(stages):  # so a short stage's padding gets no gradient
            is_layer = sharding.shard_index("layers") < len(layers)
            after = jax.tree.map(functools.partial(jnp.where, is_layer), after, residual)
        residual, filled = after, filled + own
        outputs.append(found | {OUTPUT: residual.total()})  # which XLA leaves out unless it is used
    return outputs, filled


def _runners(options: PassOptions) -> list[BlockRunner]:
    """For a block with a user's module, for one with no hook, and for one with hooks.

    The last two are jitted, so that blocks of one kind are traced once. XLA inlines them.
    """

    def run(block: Any, residual: Residual, context: ForwardContext) -> BlockOutput:
        if options.prepare:
            block, residual = options.prepare(block, residual)
        return run_block(block, residual, context)

    for_this_pass = jax.jit(run)
    runners: list[BlockRunner]
    runners = [run, for_this_pass if options.prepare else _FOR_EVERY_PASS, for_this_pass]
    return list(map(_checkpointed, runners)) if options.checkpointed else runners


def _checkpointed(run: BlockRunner) -> BlockRunner:
    """The backward pass keeps the stream's total, which is half the size of its two terms."""
    of_total = jax.checkpoint(lambda block, x, context: run(block, Residual.of(x), context))
    return lambda block, residual, context: of_total(block, residual.total(), context)


def _is_unchanged(block: Any) -> bool:
    is_block = is_ours(block, Block) and is_ours(block.attention, Attention)
    return is_block and not any(own_calls(block))


def _check_loaded_alike(model: Module) -> None:
    """A module may come from another model, if its shards and its KV cache are laid out alike."""

    def layout(module: Module) -> tuple[Any, ...]:
        backend, config = module.backend, module.config
        return backend.mesh, backend.dtype, backend.int8_cache, config.n_kv_heads, config.head_dim

    for module in all_modules(model):
        if isinstance(module, Module) and layout(module) != layout(model):
            path = next(path for path, each in nnx.iter_modules(model) if each is module)
            raise SettingError(
                f"{'.'.join(map(str, path))} comes from a model with another mesh, dtype, "
                "cache_dtype or KV heads. Load the two alike."
            )


def _as_loaded(blocks: Sequence[Any], count: int) -> list[Block]:
    """For stages, whose layers an edit of `blocks[j]` would change all at once."""
    advice = (
        "With stages, blocks[j] holds a layer from each. Use a mesh without 'stage', or a hook."
    )
    for j, block in enumerate(blocks):
        for path, module in own_calls(block):
            name = f"blocks.{j}.{path}".rstrip(".")
            raise SettingError(f"{name} is a {type(module).__name__} of your own. {advice}")
    if [getattr(block, "first_layer", None) for block in blocks] != list(range(count)):
        raise SettingError(f"An edit has dropped, repeated or moved some of the blocks. {advice}")
    copies = copy_of(list(blocks))
    for block in copies:
        block.first_layer = None
    return copies
