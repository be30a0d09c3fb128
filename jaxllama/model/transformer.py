"""The whole model, and the forward pass that every kind of decoding shares."""

import functools
from collections.abc import Callable, Collection, Mapping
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
from jaxllama.model.cache import Pool
from jaxllama.model.layers import Embed, Norm, Unembed
from jaxllama.model.lora import Adaptable, LoadedTokens, Patch
from jaxllama.model.module import Module, Scope, on_mesh, refuse_own_call
from jaxllama.model.pipeline import Outputs, microbatches, run_pipeline
from jaxllama.model.sites import EMBED, INSIDE_BLOCK, NORM, OUTPUT, Change, Probe, Tap, places_of
from jaxllama.ops import Backend, Ragged, Rotation
from jaxllama.ops.paged_attention import Places
from jaxllama.ops.quantized import Quantized
from jaxllama.utils.arithmetic import ceil_div

LOGIT_ROWS = 256  # at a time: Llama 3's logits for 2,048 tokens and their gradient take 2 GB
Rows = Int[Array, "batch seq"]


class Transformer(Module):
    """`model(tokens)` gives logits; its parts are `embed`, `blocks`, `norm` and `unembed`."""

    def __init__(self, config: ModelConfig, backend: Backend, tensors: Mapping[str, Any]) -> None:
        params = {}
        for name, parameter in sharding.parameters(config, backend.mesh).items():
            # Packed integers have no gradient.
            kind = nnx.Variable if isinstance(tensors[name], Quantized) else nnx.Param
            params[name] = kind(tensors[name], axes=parameter.axes, staged=parameter.staged)
        scope = Scope(config, backend, params)
        super().__init__(scope)
        self.embed = Embed(scope / "embed")
        self.blocks = nnx.List(
            Block(scope / f"blocks.{j}", layers) for j, layers in enumerate(self._layers_by_block())
        )
        self.norm = Norm(scope / "norm")
        if not config.tied:
            self.unembed = Unembed(scope / "unembed")
        self.tied_patch: Patch | None = nnx.data(None)  # an adapter changes each side alone
        self.dropout_rate: nnx.Variable | None = nnx.data(None)  # the adapter's
        self.loaded_tokens = LoadedTokens(config.vocab_size, config.vocab_size)

    def __getattr__(self, name: str) -> Any:
        # A tied output is a view, so the matrix is one leaf and gets one whole gradient.
        if name == "unembed":
            view = Unembed(Scope(self.config, self.backend, {"weight": self.embed.weight}))
            view.patch = self.tied_patch
            return view
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def adaptable(self) -> dict[str, Adaptable]:
        """Every module with a weight, by its path."""
        modules = ((".".join(map(str, path)), module) for path, module in nnx.iter_modules(self))
        found = {path: module for path, module in modules if isinstance(module, Adaptable)}
        return found | {"unembed": self.unembed}

    def patches(self) -> dict[str, Patch]:
        return {path: m.patch for path, m in self.adaptable().items() if m.patch is not None}

    def set_patches(self, patches: Mapping[str, Patch], dropout_rate: Array | None) -> None:
        """Replaces the adapter."""
        for path, module in self.adaptable().items():
            module.patch = patches.get(path)
        self.tied_patch = patches.get("unembed") if self.config.tied else None
        self.dropout_rate = None if dropout_rate is None else nnx.Variable(dropout_rate)

    def copy(self) -> "Transformer":
        """New modules and variables over the same arrays."""
        return jax.tree.map(lambda leaf: leaf, self)

    def head(self) -> "Transformer":
        """A copy without the blocks, which still serves for `to_logits`."""
        model = self.copy()
        model.blocks = nnx.List()
        return model

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def with_dropout(self, key: Array) -> "Transformer":
        """A copy for one training step, whose adapter drops inputs as `key` decides."""
        model = self.copy()
        if model.dropout_rate is not None:
            patches = model.patches().values()
            for patch, own in zip(patches, jax.random.split(key, len(patches)), strict=True):
                patch.dropout = own, model.dropout_rate[...]
        return model

    def run(
        self,
        x: Stream,
        pool: Pool | None = None,
        rows: Ragged | None = None,
        probe: Probe | None = None,
        checkpointed: bool = False,
    ) -> tuple[list[Stream], Pool | None]:
        """Inside `shard_map`: from embeddings, the stream before each block and after the last.

        With a pool, x is a flat batch, (1, tokens, dim), which `rows` divides. Without one,
        it is whole rows that start at position 0.
        A gradient computes each `checkpointed` block again, and keeps only its input meanwhile.
        """
        refuse_own_call(self, "The model", "Use a hook or a logits_processor.")
        run_block = _run_checkpointed if checkpointed else Block.run
        return self._run(run_block, x, pool, rows, probe or Probe())

    def _run(
        self, run_block: Callable, x: Stream, pool: Pool | None, rows: Ragged | None, probe: Probe
    ) -> tuple[list[Stream], Pool | None]:
        stage = functools.partial(self._run_stage, run_block, probe)
        x = probe.at(EMBED, x)
        if (count := len(self._stages)) == 1:
            outputs, pool = stage(x, pool, rows, probe.places)
        else:
            batches = microbatches(x, rows, probe.places, count, self.backend.buckets.prefill[0])
            outputs, pool = run_pipeline(stage, self._stages, batches, pool)
            outputs = jax.tree.map(lambda y: y.reshape(*x.shape[:2], *y.shape[3:]), outputs)
        for layer, parts in enumerate(outputs):
            probe.found |= {f"blocks.{layer}{part}": value for part, value in parts.items()}
        return [x, *(parts[OUTPUT] for parts in outputs)], pool

    def read_sites(
        self,
        tokens: Int[Array, "batch seq"],
        sites: Collection[str],
        changes: Mapping[str, Change],
        pool: Pool | None = None,
        rows: Ragged | None = None,
    ) -> tuple[dict[str, Array], Pool | None]:
        """`run` from tokens, for the values at `sites`. Logits are `unembed` of that at "norm"."""
        probe = Probe(changes, sites, places_of(tokens, rows) if changes else None)
        streams, pool = self.run(self.embed(tokens), pool, rows, probe)
        probe.at(NORM, self.norm(streams[-1]))
        return {site: probe.found[site] for site in sites}, pool

    def _run_stage(
        self,
        run_block: Callable,
        probe: Probe,
        x: Stream,
        pool: Pool | None,
        rows: Ragged | None,
        places: Places | None,
    ) -> tuple[Outputs, Pool | None]:
        """This device's blocks, and the outputs of each."""
        width = x.shape[1]
        positions = rows.locate(width).position if rows else jnp.arange(width)
        angles: dict[tuple[Layer, ...], Rotation] = {}  # made once for each kind of block
        residual, outputs = Residual.of(x), []
        caches: list[Any] = []
        for j, block in enumerate(self.blocks):
            layers = [own[j] for own in self._stages if j < len(own)]
            tap = Tap(probe, layers, places)
            with error_context(f"blocks.{j}"):
                refuse_own_call(block, "the block")
                refuse_own_call(block.attention, "attention")
                if (kind := block.attention.layers) not in angles:
                    angles[kind] = block.rotation(positions[None])
                inputs = residual, angles[kind], pool[j] if pool else None, rows
                if tap.uses(*INSIDE_BLOCK):
                    residual, cache = block.run_tapped(*inputs, tap)
                else:
                    residual, cache = run_block(block, *inputs)
            if len(layers) < len(self._stages):  # so a short stage's padding gets no gradient
                is_layer = sharding.shard_index("layers") < len(layers)
                residual = jax.tree.map(functools.partial(jnp.where, is_layer), residual, inputs[0])
            x = tap.whole(OUTPUT, residual.total())  # which XLA leaves out unless it is used
            if tap.changes(OUTPUT):
                residual = Residual.of(x)
            outputs.append(tap.found | {OUTPUT: x})
            caches.append(cache)
        return outputs, caches if pool else None

    @property
    def _stages(self) -> list[range]:
        return sharding.stage_layers(self.config.n_layers, self.backend.mesh.shape["stage"])

    def _layers_by_block(self) -> list[tuple[Layer, ...]]:
        """Each stage's layer. A short stage ends with zeros, which follow the first stage."""
        layers, stages = self.config.layers, self._stages
        return [tuple(layers[own[j] if j < len(own) else j] for own in stages) for j in stages[0]]

    def to_logits(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch vocab"]:
        return self.unembed(self.norm(x))

    def __call__(self, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq vocab"]:
        """A negative id is padding, wherever it stands. No token sees it, and its logits are 0."""
        return self._logits(_checked_rows(tokens, shortest=1))

    @on_mesh
    def _logits(self, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq vocab"]:
        moved, places = _padding_last(tokens)
        streams, _ = self._run(Block.run, self.embed(moved), None, None, Probe())
        x = jnp.take_along_axis(streams[-1], places[..., None], axis=1)
        return jnp.where(tokens[..., None] < 0, 0, self.to_logits(x))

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
        streams, _ = self.run(self.embed(tokens[:, :-1]), checkpointed=True)
        found = self._logprobs_in_chunks(jax.lax.collapse(streams[-1], 0, 2), targets.ravel())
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
        return jnp.where(targets >= 0, self.backend.logprobs_of(self.to_logits(x), targets), 0)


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


def _run_checkpointed(block: Block, residual: Residual, *rest: Any) -> tuple[Residual, Any]:
    """Keeps the stream's total for the backward pass, which is half the size of its terms."""
    run = jax.checkpoint(_run_on_total)
    return run(block, residual.total(), *rest)


def _run_on_total(block: Block, x: Stream, *rest: Any) -> tuple[Residual, Any]:
    return block.run(Residual.of(x), *rest)
