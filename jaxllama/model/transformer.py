"""The model as its users hold it: its parts, its adapter and its calls on whole arrays."""

from collections.abc import Iterable, Mapping
from typing import Any, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxllama.config import ModelConfig
from jaxllama.distributed import sharding
from jaxllama.errors import SettingError
from jaxllama.hooks.sites import checked_sites
from jaxllama.model import whole_rows
from jaxllama.model.block import Block
from jaxllama.model.decoder import Activations, Decoder
from jaxllama.model.layers import Embed, Norm, Unembed
from jaxllama.model.lora import Adaptable, LoadedTokens, LoraWeights
from jaxllama.model.mlp import Experts
from jaxllama.model.module import Module, ParamScope
from jaxllama.model.own_modules import all_modules, copy_of, find
from jaxllama.ops import Backend
from jaxllama.ops.quantized import Quantized

Hooks = Mapping[str, Any] | None
Sites = str | Iterable[str]


class Transformer(Decoder):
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
        # A short stage ends with zeros, which follow the first stage.
        stages = sharding.stage_layers(config.n_layers, backend.mesh.shape["stage"])
        self.blocks = nnx.List(
            Block(scope / f"blocks.{j}", [own[j] if j < len(own) else j for own in stages])
            for j in stages[0]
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
            if (embed := find(self.embed, Embed)) is None:
                raise SettingError(
                    "This model's output matrix is its embedding's, which an edit has replaced. "
                    "Assign model.unembed first, as in `model.unembed = model.unembed`."
                )
            view = Unembed(ParamScope(self.config, self.backend, {"weight": embed.weight}))
            view.lora = self.tied_lora
            return view
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def adaptable(self) -> dict[str, Adaptable]:
        """Every module with a weight, by its path."""
        modules = [*nnx.iter_modules(self), (["unembed"], self.unembed)]
        return {".".join(map(str, path)): m for path, m in modules if isinstance(m, Adaptable)}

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
        return copy_of(self)

    def with_reverse_mode(self) -> "Transformer":
        """A copy for `jax.vjp` alone, which the back end may serve with faster kernels."""
        model, backend = self.copy(), self.backend.with_reverse_mode()
        for module in all_modules(model):
            if isinstance(module, Module):
                vars(module)["backend"] = backend  # without Flax's checks, which are slow
        return model

    def head(self) -> "Transformer":
        """A copy without the blocks, which still serves for `unembed`."""
        model = object.__new__(type(self))
        vars(model).update(vars(self), blocks=nnx.List())
        return model.copy()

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

    def with_dropout(self, key: Array, first: Any = 0) -> "Transformer":
        """A copy for one training step, whose adapter drops inputs as `key` decides.

        If it lacks the earlier blocks, `first` counts the matrices that are adapted in those.
        """
        model = self.copy()
        if model.dropout_rate is not None:
            loras = model.lora_weights().values()
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(len(loras)))
            for lora, own in zip(loras, keys, strict=True):
                lora.dropout = own, model.dropout_rate[...]
        return model

    @overload
    def __call__(self, tokens: Any, hooks: Hooks = None, capture: None = None) -> Array: ...
    @overload
    def __call__(self, tokens: Any, hooks: Hooks, capture: Sites) -> tuple[Array, Activations]: ...
    @overload
    def __call__(self, tokens: Any, *, capture: Sites) -> tuple[Array, Activations]: ...

    def __call__(self, tokens: Any, hooks: Hooks = None, capture: Sites | None = None) -> Any:
        """Logits `(batch, n, vocab)` for ids `(batch, n)`. With `capture`, also `{site: array}`.

        It works under `jit`, `grad` and `vmap`. A negative id is padding, wherever it stands. No
        token sees it, and its logits and activations are 0.
        """
        sites = () if capture is None else checked_sites(capture, self.site_shapes())
        logits, found = whole_rows.logits(self, tokens, hooks, sites)
        return logits if capture is None else (logits, {site: found[site] for site in sites})

    def token_logprobs(self, tokens: Any, hooks: Hooks = None) -> Float[Array, "batch seq-1"]:
        """Entry i is for token i + 1. It has a gradient, and never holds all the logits.

        A negative id is padding, on either side, and no token sees it. It gives 0, and so does a
        row's first real token. An id past the vocabulary gives NaN.
        """
        return whole_rows.token_logprobs(self, tokens, hooks)


def _nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in map(jax.typeof, jax.tree.leaves(tree)))
