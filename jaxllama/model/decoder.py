"""The forward pass that every call shares, from token ids to the values at sites and to logits."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxllama.distributed import sharding
from jaxllama.errors import SettingError
from jaxllama.hooks.sites import (
    EMBED,
    NORM,
    OUTPUT,
    Change,
    HookPoints,
    SiteShapes,
    apply_change,
    layer_of,
)
from jaxllama.model.batched_lora import BatchedLoras
from jaxllama.model.block import Block, Stream, site_shapes
from jaxllama.model.cache import KVCache
from jaxllama.model.context import ForwardContext
from jaxllama.model.layers import Embed, Norm, Unembed
from jaxllama.model.module import Module, map_over_rows
from jaxllama.model.own_modules import (
    NeedsWholeRows,
    is_ours,
    own_calls,
    refuse_own_call,
)
from jaxllama.model.stack import PassOptions, run_blocks
from jaxllama.ops import Ragged
from jaxllama.ops.paged_attention import TokenPositions

Rows = Int[Array, "batch seq"]
Activations = dict[str, Array]  # by site


class Decoder(Module):
    """Any of its parts may be a user's module."""

    embed: Any
    blocks: Any
    norm: Any
    unembed: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "blocks" and not isinstance(value, list | tuple | nnx.List):
            raise SettingError(f"blocks must be an nnx.List, got a {type(value).__name__}.")
        super().__setattr__(name, value)

    @property
    def n_layers(self) -> int:
        """As it now is, with any blocks dropped or repeated."""
        return len(self.blocks) if self.backend.mesh.shape["stage"] == 1 else self.config.n_layers

    def site_shapes(self) -> SiteShapes:
        stages = sharding.stage_layers(self.n_layers or 1, self.backend.mesh.shape["stage"])
        blocks = {
            f"blocks.{layer}{part}": shape
            for stage, own in enumerate(stages)
            for layer, block in zip(own, self.blocks, strict=False)
            for part, shape in site_shapes(block, self.config, stage).items()
        }
        return {EMBED: (self.config.dim,), **blocks, NORM: (self.config.dim,)}

    def cache_layers(self) -> int | None:
        """How many layers a KV cache needs. None if a user's module needs each row whole."""
        if all(isinstance(block, Block) for block in self.blocks) and not any(own_calls(self)):
            return len(self.blocks)
        calls = _attention_calls.eval_shape(self)
        return None if calls is None else len(calls)

    def read_sites(
        self,
        tokens: Rows,
        sites: Collection[str],
        changes: Mapping[str, Change],
        cache: KVCache | None = None,
        rows: Ragged | None = None,
        **options: Any,
    ) -> tuple[Activations, KVCache | None]:
        """Inside `shard_map`: the forward pass, for the values at `sites`.

        Logits are `compute_logits` of the value at "norm". With a cache, the tokens are a flat
        batch, (1, tokens), which `rows` divides. Without one, they are whole rows from position 0.
        The options are those of `PassOptions`.
        """
        self.refuse_own_call()
        chosen = PassOptions(sites, changes, is_flat=rows is not None, **options)
        found, filled = self.run(tokens, chosen, cache, rows)
        return {site: found[site] for site in sites}, cache and filled + cache[len(filled) :]

    def last_block_output(self, tokens: Rows | np.ndarray, **options: Any) -> Stream:
        """Inside `shard_map`: the forward pass for gradients, on whole rows, with `PassOptions`."""
        site = f"blocks.{self.n_layers - 1}" if self.blocks else EMBED
        return self.read_sites(jnp.asarray(tokens), [site], {}, **options)[0][site]

    def refuse_own_call(self) -> None:
        refuse_own_call(self, "The model", "Use a hook or a logits_processor.")

    def run(
        self,
        tokens: Rows,
        options: PassOptions,
        cache: KVCache | None = None,
        rows: Ragged | None = None,
    ) -> tuple[Activations, list[Any]]:
        """The values at the sites and at every block's output, and the cache's filled layers."""
        positions, changes = TokenPositions.of(tokens, rows), options.changes
        context = ForwardContext(HookPoints(positions=positions), is_flat=options.is_flat)
        context.loras = options.loras and options.loras.for_tokens(positions)
        if (x := options.stream) is None:
            x = apply_change(self.embed_tokens(tokens, context), changes.get(EMBED), positions)
        found, blocks, first = {EMBED: x}, list(self.blocks), options.first_layer
        if NORM not in options.sites and self.backend.mesh.shape["stage"] == 1:
            layers = [layer for site in options.sites if (layer := layer_of(site)) is not None]
            blocks = blocks[: max(layers, default=-1) + 1 - first]
        outputs, filled = run_blocks(self, blocks, options, x, cache, rows, positions)
        for layer, parts in enumerate(outputs, first):
            found |= {f"blocks.{layer}{part}": value for part, value in parts.items()}
        if NORM in options.sites:
            x = outputs[-1][OUTPUT] if outputs else x
            x = self.norm(x) if is_ours(self.norm, Norm) else context.call("norm", self.norm, x)
            found[NORM] = apply_change(x, changes.get(NORM), positions)
        return found, filled

    def embed_tokens(self, tokens: Int[Array, "*batch"], context: ForwardContext) -> Array:
        if is_ours(self.embed, Embed):
            return self.embed.run(tokens, context.loras)
        return context.call("embed", self.embed, tokens, self.config.dim)

    def compute_logits(
        self, x: Float[Array, "*batch dim"], loras: BatchedLoras | None = None
    ) -> Float[Array, "*batch vocab"]:
        """Inside `shard_map`: from the last norm's output, for tokens of any rows."""
        if is_ours(unembed := self.unembed, Unembed):
            return unembed.run(x, loras)
        return _call_on_tokens("unembed", unembed, x, self.config.vocab_size)

    def target_logprobs(self, x: Float[Array, "n dim"], targets: Int[Array, " n"]) -> Array:
        """Inside `shard_map`: from the last block's output. A negative target gives 0."""
        x = self.norm(x) if is_ours(self.norm, Norm) else _call_on_tokens("norm", self.norm, x)
        return self.logprobs_of(x, targets)

    def logprobs_of(self, x: Float[Array, "n dim"], targets: Int[Array, " n"]) -> Array:
        """The same, from the last norm's output."""
        return jnp.where(targets >= 0, self.backend.logprobs_of(self.compute_logits(x), targets), 0)


@jax.jit  # which is never run, but remembers each trace
def _attention_calls(model: Decoder) -> list[None] | None:
    def local(model: Decoder, tokens: Rows) -> list[None]:
        return model.run(tokens, PassOptions([NORM], {}, is_flat=True))[1]

    try:
        return map_over_rows(local, model, jnp.zeros((1, 8), jnp.int32), divide=False)
    except NeedsWholeRows:
        return None


def _call_on_tokens(name: str, module: Any, x: Array, features: int | None = None) -> Array:
    try:
        return ForwardContext(is_flat=True).call(name, module, x, features)
    except NeedsWholeRows:
        raise SettingError(
            f"{name} is a {type(module).__name__} that mixes tokens, but it is given only those "
            "that need logits. Make it treat each token alone."
        ) from None
