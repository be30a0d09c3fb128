"""The whole model, and the forward pass that every kind of decoding shares."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxllama.config import ModelConfig
from jaxllama.model.block import Block, Stream
from jaxllama.model.cache import Pool
from jaxllama.model.linear import Embed, Unembed
from jaxllama.model.module import Module, Scope, on_mesh
from jaxllama.model.norm import Norm
from jaxllama.model.rope import rotation
from jaxllama.ops import Backend, Span

Hooks = Mapping[int, Callable[[Array], Array]]  # by the index of the block whose output it replaces


class Transformer(Module):
    """`model(tokens)` gives logits; its parts are `embed`, `blocks`, `norm` and `unembed`."""

    def __init__(self, config: ModelConfig, backend: Backend, tensors: Mapping[str, Any]) -> None:
        params = {
            name: nnx.Param(tensors[name], axes=axes) for name, axes in config.tensor_axes().items()
        }
        scope = Scope(config, backend, params)
        super().__init__(scope)
        self.embed = Embed(scope / "embed")
        self.blocks = nnx.List(Block(scope / f"blocks.{i}") for i in range(config.n_layers))
        self.norm = Norm(scope / "norm")
        if not config.tied:
            self.unembed = Unembed(scope / "unembed")

    def __getattr__(self, name: str) -> Any:
        # A tied output is a view, so the matrix is one leaf and gets one whole gradient.
        if name == "unembed":
            return Unembed(Scope(self.config, self.backend, {"weight": self.embed.weight}))
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def run(
        self,
        x: Stream,
        pool: Pool | None = None,
        span: Span | None = None,
        hooks: Hooks | None = None,
    ) -> tuple[list[Stream], Pool | None]:
        """Inside `shard_map`: from embeddings, the stream before each block and after the last.

        With a pool, the rows continue where `span` says. Without, they start at position 0.
        """
        width = x.shape[1]
        rotate = rotation(self.config, span.positions(width) if span else jnp.arange(width)[None])
        streams, caches = [x], []
        for i, block in enumerate(self.blocks):
            x, cache = block.run(x, rotate, pool[i] if pool else None, span)
            if hooks and i in hooks:
                x = jnp.asarray(hooks[i](x), x.dtype)
            streams.append(x)
            caches.append(cache)
        return streams, caches if pool else None

    def to_logits(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch vocab"]:
        return self.unembed(self.norm(x))

    @on_mesh
    def __call__(self, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq vocab"]:
        if tokens.ndim != 2:
            raise ValueError(f"tokens must have the shape (batch, n), got {tokens.shape}.")
        streams, _ = self.run(self.embed(tokens))
        return self.to_logits(streams[-1])
