"""The whole model, and the forward pass that every kind of decoding shares."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxllama.config import ModelConfig
from jaxllama.model.block import Block, Residual, Stream
from jaxllama.model.cache import Pool
from jaxllama.model.linear import Embed, Unembed
from jaxllama.model.lora import Adaptable, LoadedTokens, Patch
from jaxllama.model.module import Module, Scope, on_mesh
from jaxllama.model.norm import Norm
from jaxllama.model.pipeline import microbatches, run_pipeline
from jaxllama.model.rope import rotation
from jaxllama.ops import Backend, Ragged
from jaxllama.ops.quantized import Quantized
from jaxllama.parallel import sharding

Hooks = Mapping[int, Callable[[Array], Array]]  # by the index of the block whose output it replaces


def _run_checkpointed(block: Block, residual: Residual, *rest: Any) -> tuple[Residual, Any]:
    """Keeps the stream's total for the backward pass, which is half the size of its terms."""
    run = jax.checkpoint(_run_on_total)
    return run(block, residual.total(), *rest)


def _run_on_total(block: Block, x: Stream, *rest: Any) -> tuple[Residual, Any]:
    return block.run(Residual.of(x), *rest)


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
        depth = len(self._stages[0])
        self.blocks = nnx.List(Block(scope / f"blocks.{j}") for j in range(depth))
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
        hooks: Hooks | None = None,
        checkpointed: bool = False,
    ) -> tuple[list[Stream], Pool | None]:
        """Inside `shard_map`: from embeddings, the stream before each block and after the last.

        With a pool, x is one flat line of tokens, (1, tokens, dim), which `rows` divides. Without,
        it is whole rows that start at position 0.
        A gradient computes each `checkpointed` block again, and keeps only its input meanwhile.
        """
        run_block = _run_checkpointed if checkpointed else Block.run
        stage = functools.partial(self._run_stage, run_block, hooks or {})
        if len(self._stages) == 1:
            outputs, pool = stage(x, pool, rows)
        else:
            pieces = microbatches(x, rows, len(self._stages), self.backend.buckets.prefill[0])
            outputs, pool = run_pipeline(stage, self._stages, pieces, pool)
            outputs = [output.reshape(x.shape) for output in outputs]
        return [x, *outputs], pool

    def _run_stage(
        self, run_block: Callable, hooks: Hooks, x: Stream, pool: Pool | None, rows: Ragged | None
    ) -> tuple[list[Stream], Pool | None]:
        """This device's blocks, and the output of each."""
        width = x.shape[1]
        positions = rows.locate(width).position if rows else jnp.arange(width)
        angles = rotation(self.config, positions[None])
        residual, outputs, caches = Residual.of(x), [], []
        for j, block in enumerate(self.blocks):
            residual, cache = run_block(block, residual, angles, pool[j] if pool else None, rows)
            x = residual.total()  # which XLA leaves out unless it is used
            for stage, layers in enumerate(self._stages):
                if j < len(layers) and layers[j] in hooks:
                    x = jnp.where(sharding.shard_index("layers") == stage, hooks[layers[j]](x), x)
                    residual = Residual.of(x)
            outputs.append(x)
            caches.append(cache)
        return outputs, caches if pool else None

    @property
    def _stages(self) -> list[range]:
        return sharding.stage_layers(self.config.n_layers, self.backend.mesh.shape["stage"])

    def to_logits(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch vocab"]:
        return self.unembed(self.norm(x))

    @on_mesh
    def __call__(self, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq vocab"]:
        if tokens.ndim != 2:
            raise ValueError(f"tokens must have the shape (batch, n), got {tokens.shape}.")
        streams, _ = self.run(self.embed(tokens))
        return self.to_logits(streams[-1])
