"""The whole model, and the forward pass that every kind of decoding shares."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxllama.config import Layer, ModelConfig
from jaxllama.distributed import hosts, sharding
from jaxllama.errors import PromptError, error_context
from jaxllama.model.block import Block, Residual, Stream
from jaxllama.model.cache import KVCache
from jaxllama.model.layers import Embed, Norm, Unembed
from jaxllama.model.lora import Adaptable, LoadedTokens, LoraWeights
from jaxllama.model.mlp import Experts
from jaxllama.model.module import Module, ParamScope, on_mesh, refuse_own_call
from jaxllama.model.pipeline import Outputs, run_pipeline
from jaxllama.model.sites import EMBED, INSIDE_BLOCK, NORM, OUTPUT, Change, HookPoints, apply_change
from jaxllama.ops import Backend, Ragged, Rotation
from jaxllama.ops.paged_attention import TokenPositions
from jaxllama.ops.quantized import Quantized
from jaxllama.utils.arithmetic import ceil_div

LOGIT_ROWS = 256  # at a time: Llama 3's logits for 2,048 tokens and their gradient take 2 GB
_INSTEAD_OF_CALL = "Use a hook or a logits_processor."
Rows = Int[Array, "batch seq"]


class Transformer(Module):
    """`model(tokens)` gives logits; its parts are `embed`, `blocks`, `norm` and `unembed`."""

    def __init__(self, config: ModelConfig, backend: Backend, tensors: Mapping[str, Any]) -> None:
        params = {}
        for name, parameter in sharding.parameters(config, backend.mesh).items():
            # Packed integers have no gradient.
            kind = nnx.Variable if isinstance(tensors[name], Quantized) else nnx.Param
            params[name] = kind(tensors[name], axes=parameter.axes, staged=parameter.staged)
        scope = ParamScope(config, backend, params)
        super().__init__(scope)
        self.embed = Embed(scope / "embed")
        self.blocks = nnx.List(
            Block(scope / f"blocks.{j}", layers) for j, layers in enumerate(self._layers_by_block())
        )
        self.norm = Norm(scope / "norm")
        if not config.tied:
            self.unembed = Unembed(scope / "unembed")
        self.tied_lora: LoraWeights | None = nnx.data(None)  # an adapter changes each side alone
        self.dropout_rate: nnx.Variable | None = nnx.data(None)  # the adapter's
        self.loaded_tokens = LoadedTokens(config.vocab_size, config.vocab_size)

    def __getattr__(self, name: str) -> Any:
        # A tied output is a view, so the matrix is one leaf and gets one whole gradient.
        if name == "unembed":
            view = Unembed(ParamScope(self.config, self.backend, {"weight": self.embed.weight}))
            view.lora = self.tied_lora
            return view
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def adaptable(self) -> dict[str, Adaptable]:
        """Every module with a weight, by its path."""
        modules = ((".".join(map(str, path)), module) for path, module in nnx.iter_modules(self))
        found = {path: module for path, module in modules if isinstance(module, Adaptable)}
        return found | {"unembed": self.unembed}

    def lora_weights(self) -> dict[str, LoraWeights]:
        """The adapter, by the paths of the modules that it changes."""
        return {path: m.lora for path, m in self.adaptable().items() if m.lora is not None}

    def set_lora_weights(
        self, loras: Mapping[str, LoraWeights], dropout_rate: Array | None
    ) -> None:
        """Replaces the adapter."""
        for path, module in self.adaptable().items():
            module.lora = loras.get(path)
        self.tied_lora = loras.get("unembed") if self.config.tied else None
        self.dropout_rate = None if dropout_rate is None else nnx.Variable(dropout_rate)

    def copy(self) -> "Transformer":
        """New modules and variables over the same arrays."""
        return jax.tree.map(lambda leaf: leaf, self)

    def head(self) -> "Transformer":
        """A copy without the blocks, which still serves for `unembed`."""
        model = self.copy()
        model.blocks = nnx.List()
        return model

    @property
    def nbytes(self) -> int:
        return _nbytes(self)

    @property
    def active_nbytes(self) -> int:
        """`nbytes` without the experts that one token passes by."""
        if (moe := self.config.moe) is None:
            return self.nbytes
        stacks = _nbytes([m for _, m in nnx.iter_modules(self) if isinstance(m, Experts)])
        return self.nbytes - stacks * (moe.n_experts - moe.top_k) // moe.n_experts

    def with_dropout(self, key: Array) -> "Transformer":
        """A copy for one training step, whose adapter drops inputs as `key` decides."""
        model = self.copy()
        if model.dropout_rate is not None:
            loras = model.lora_weights().values()
            for lora, own in zip(loras, jax.random.split(key, len(loras)), strict=True):
                lora.dropout = own, model.dropout_rate[...]
        return model

    def read_sites(
        self,
        tokens: Rows,
        sites: Collection[str],
        changes: Mapping[str, Change],
        cache: KVCache | None = None,
        rows: Ragged | None = None,
    ) -> tuple[dict[str, Array], KVCache | None]:
        """Inside `shard_map`: the forward pass, for the values at `sites`.

        Logits are `unembed` of the value at "norm". With a cache, the tokens are a flat batch,
        (1, tokens), which `rows` divides. Without one, they are whole rows from position 0.
        """
        refuse_own_call(self, "The model", _INSTEAD_OF_CALL)
        positions = TokenPositions.of(tokens, rows) if changes else None
        x = apply_change(self.embed(tokens), changes.get(EMBED), positions)
        outputs, cache = self._run_blocks(x, HookPoints(changes, sites, positions), cache, rows)
        normed = apply_change(self.norm(outputs[-1][OUTPUT]), changes.get(NORM), positions)
        found = {EMBED: x, NORM: normed}
        for layer, parts in enumerate(outputs):
            found |= {f"blocks.{layer}{part}": value for part, value in parts.items()}
        return {site: found[site] for site in sites}, cache

    def last_block_output(self, tokens: Rows | np.ndarray, checkpointed: bool) -> Stream:
        """Inside `shard_map`: the forward pass for gradients, on whole rows.

        The backward pass computes each `checkpointed` block again, and keeps only its input.
        """
        refuse_own_call(self, "The model", _INSTEAD_OF_CALL)
        x = self.embed(jnp.asarray(tokens))
        outputs, _ = self._run_blocks(x, HookPoints(), checkpointed=checkpointed)
        return outputs[-1][OUTPUT]

    def _run_blocks(
        self,
        x: Stream,
        hooks: HookPoints,
        cache: KVCache | None = None,
        rows: Ragged | None = None,
        checkpointed: bool = False,
    ) -> tuple[Outputs, KVCache | None]:
        run = functools.partial(self._run_stage, hooks, checkpointed)
        if len(self._stages) > 1:
            run = functools.partial(
                run_pipeline, run, self._stages, self.backend.buckets.prefill[0]
            )
        return run(x, cache, rows, hooks.positions)

    def _run_stage(
        self,
        hooks: HookPoints,
        checkpointed: bool,
        x: Stream,
        cache: KVCache | None,
        rows: Ragged | None,
        positions: TokenPositions | None,
    ) -> tuple[Outputs, KVCache | None]:
        """This device's blocks, and the outputs of each."""
        width = x.shape[1]
        position_ids = rows.locate(width).position if rows else jnp.arange(width)
        angles: dict[tuple[Layer, ...], Rotation] = {}  # made once for each kind of block
        residual, outputs = Residual.of(x), []
        caches: list[Any] = list(cache) if cache else [None] * len(self.blocks)
        for j, block in enumerate(self.blocks):
            layers = [stage[j] for stage in self._stages if j < len(stage)]
            own, before = HookPoints(hooks.changes, hooks.wanted, positions, layers), residual
            with error_context(f"blocks.{j}"):
                refuse_own_call(block, "the block")
                refuse_own_call(block.attention, "attention")
                if (kind := block.attention.layers) not in angles:
                    angles[kind] = block.rotation(position_ids[None])
                inputs = angles[kind], caches[j], rows
                if own.uses(*INSIDE_BLOCK):
                    residual, caches[j] = block.run_with_hooks(residual, *inputs, own)
                elif checkpointed:
                    residual, caches[j] = _run_checkpointed(block, residual.total(), *inputs)
                else:
                    residual, caches[j] = Block.run(block, residual, *inputs)
            if len(layers) < len(self._stages):  # so a short stage's padding gets no gradient
                is_layer = sharding.shard_index("layers") < len(layers)
                residual = jax.tree.map(functools.partial(jnp.where, is_layer), residual, before)
            x = own.apply(OUTPUT, residual.total())  # which XLA leaves out unless it is used
            if own.changes_by_stage(OUTPUT):
                residual = Residual.of(x)
            outputs.append(own.found | {OUTPUT: x})
        return outputs, caches if cache else None

    @property
    def _stages(self) -> list[range]:
        return sharding.stage_layers(self.config.n_layers, self.backend.mesh.shape["stage"])

    def _layers_by_block(self) -> list[list[int]]:
        """Each stage's layer. A short stage ends with zeros, which follow the first stage."""
        stages = self._stages
        return [[own[j] if j < len(own) else j for own in stages] for j in stages[0]]

    def __call__(self, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq vocab"]:
        """A negative id is padding, wherever it stands. No token sees it, and its logits are 0."""
        return self._logits(_checked_rows(tokens, shortest=1))

    @on_mesh
    def _logits(self, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq vocab"]:
        moved, places = _padding_last(tokens)
        outputs, _ = self._run_blocks(self.embed(moved), HookPoints())
        x = jnp.take_along_axis(outputs[-1][OUTPUT], places[..., None], axis=1)
        return jnp.where(tokens[..., None] < 0, 0, self.unembed(self.norm(x)))

    def token_logprobs(self, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq-1"]:
        """Entry i is for token i + 1. It has a gradient, and never holds all the logits.

        A negative id is padding, on either side, and no token sees it. It gives 0, and so does a
        row's first real token. An id past the vocabulary gives NaN.
        """
        return self._token_logprobs(_checked_rows(tokens, shortest=2))

    @on_mesh
    def _token_logprobs(self, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq-1"]:
        tokens, places = _padding_last(tokens)
        targets = tokens[:, 1:]
        x = self.last_block_output(tokens[:, :-1], checkpointed=True)
        found = self._logprobs_in_chunks(jax.lax.collapse(x, 0, 2), targets.ravel())
        found = jnp.where(targets < self.config.vocab_size, found.reshape(targets.shape), jnp.nan)
        return jnp.take_along_axis(jnp.pad(found, ((0, 0), (1, 0))), places, axis=1)[:, 1:]

    def _logprobs_in_chunks(self, x: Float[Array, "n dim"], targets: Int[Array, " n"]) -> Array:
        """The backward pass makes each chunk's logits again."""
        count = ceil_div(len(x), LOGIT_ROWS)
        missing = -len(x) % count
        chunks = (
            jnp.pad(x, ((0, missing), (0, 0))).reshape(count, -1, x.shape[-1]),
            jnp.pad(targets, (0, missing), constant_values=-1).reshape(count, -1),
        )
        found = jax.lax.map(jax.checkpoint(lambda chunk: self.target_logprobs(*chunk)), chunks)
        return found.ravel()[: len(x)]

    def target_logprobs(self, x: Float[Array, "n dim"], targets: Int[Array, " n"]) -> Array:
        """Inside `shard_map`: from the last block's output. A negative target gives 0."""
        logits = self.unembed(self.norm(x))
        return jnp.where(targets >= 0, self.backend.logprobs_of(logits, targets), 0)


def _nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _checked_rows(tokens: Any, shortest: int) -> Rows:
    hosts.check_not_forked()
    try:
        ids = tokens if isinstance(tokens, jax.Array | np.ndarray) else jnp.asarray(tokens)
    except (TypeError, ValueError, OverflowError):
        raise PromptError(
            "tokens must be rows of token ids, all of one length. Pad the short ones with -1."
        ) from None
    if ids.ndim != 2 or len(ids) < 1 or ids.shape[1] < shortest:
        raise PromptError(
            f"tokens must have the shape (batch, n) with n of at least {shortest}, got "
            f"{ids.shape}. Give one row as [ids]."
        )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise PromptError(f"tokens must be integers, got {ids.dtype}. Pass token ids.")
    if isinstance(ids, np.ndarray):  # whose larger ids would wrap into the vocabulary
        ids = ids.astype(np.int64).clip(-1, 2**31 - 1)
    return jnp.asarray(ids, jnp.int32)


def _padding_last(tokens: Rows) -> tuple[Rows, Rows]:
    """The rows with their padding at the end, and where each token went.

    Attention within whole rows has no mask but the causal one, so only there is padding unseen.
    """
    order = jnp.argsort(tokens < 0, axis=1, stable=True)
    return jnp.take_along_axis(tokens, order, axis=1), jnp.argsort(order, axis=1)


@jax.checkpoint
def _run_checkpointed(block: Block, x: Stream, *rest: Any) -> tuple[Residual, Any]:
    """The backward pass keeps `x`, the stream's total, which is half the size of its two terms."""
    return block.run(Residual.of(x), *rest)
