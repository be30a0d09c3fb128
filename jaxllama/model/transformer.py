"""The whole model, and the forward pass that every kind of decoding shares."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxllama.config import ModelConfig
from jaxllama.distributed import hosts, sharding
from jaxllama.errors import PromptError, SettingError
from jaxllama.hooks.hook_functions import BoundHooks, Params, site_changes, trace_differentiable
from jaxllama.hooks.padding import PaddingLast
from jaxllama.hooks.sites import (
    EMBED,
    NORM,
    PATTERN,
    Change,
    HookPoints,
    SiteShapes,
    apply_change,
    checked_sites,
    layer_of,
)
from jaxllama.model.block import Block, Stream, site_shapes
from jaxllama.model.cache import KVCache
from jaxllama.model.context import ForwardContext
from jaxllama.model.layers import Embed, Norm, Unembed
from jaxllama.model.lora import Adaptable, LoadedTokens, LoraWeights
from jaxllama.model.mlp import Experts
from jaxllama.model.module import Module, ParamScope, map_over_rows
from jaxllama.model.own_modules import (
    NeedsWholeRows,
    check_arrays,
    find,
    is_ours,
    own_calls,
    refuse_own_call,
)
from jaxllama.model.stack import PassOptions, run_blocks
from jaxllama.ops import Backend, Ragged
from jaxllama.ops.paged_attention import TokenPositions
from jaxllama.ops.quantized import Quantized
from jaxllama.utils.arithmetic import ceil_div

LOGIT_ROWS = 256  # at a time: Llama 3's logits for 2,048 tokens and their gradient take 2 GB
_INSTEAD_OF_CALL = "Use a hook or a logits_processor."
Rows = Int[Array, "batch seq"]
Hooks = Mapping[str, Any] | None
Sites = str | Iterable[str]
Activations = dict[str, Array]  # by site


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
        return jax.tree.map(lambda leaf: leaf, self)

    def with_reverse_mode(self) -> "Transformer":
        """A copy for `jax.vjp` alone, which the back end may serve with faster kernels."""
        model, backend = self.copy(), self.backend.with_reverse_mode()
        for _, module in nnx.iter_modules(model):
            if isinstance(module, Module):
                module.backend = backend
        return model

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
        refuse_own_call(self, "The model", _INSTEAD_OF_CALL)
        chosen = PassOptions(sites, changes, is_flat=rows is not None, **options)
        found, filled = self._run(tokens, chosen, cache, rows)
        return {site: found[site] for site in sites}, cache and filled + cache[len(filled) :]

    def last_block_output(self, tokens: Rows | np.ndarray, **options: Any) -> Stream:
        """Inside `shard_map`: the forward pass for gradients, on whole rows, with `PassOptions`."""
        site = f"blocks.{self.n_layers - 1}" if self.blocks else EMBED
        return self.read_sites(jnp.asarray(tokens), [site], {}, **options)[0][site]

    def _run(
        self, tokens: Rows, options: PassOptions, cache: KVCache | None, rows: Ragged | None
    ) -> tuple[Activations, list[Any]]:
        positions, changes = TokenPositions.of(tokens, rows), options.changes
        context = ForwardContext(HookPoints(positions=positions), is_flat=options.is_flat)
        x = apply_change(self.embed_tokens(tokens, context), changes.get(EMBED), positions)
        found, blocks = {EMBED: x}, list(self.blocks)
        if NORM not in options.sites and self.backend.mesh.shape["stage"] == 1:
            layers = [layer for site in options.sites if (layer := layer_of(site)) is not None]
            blocks = blocks[: max(layers, default=-1) + 1]
        outputs, filled = run_blocks(self, blocks, options, x, cache, rows, positions)
        for layer, parts in enumerate(outputs):
            found |= {f"blocks.{layer}{part}": value for part, value in parts.items()}
        if NORM in options.sites:
            x = found.get(f"blocks.{len(outputs) - 1}", x)
            x = self.norm(x) if is_ours(self.norm, Norm) else context.call("norm", self.norm, x)
            found[NORM] = apply_change(x, changes.get(NORM), positions)
        return found, filled

    def embed_tokens(self, tokens: Int[Array, "*batch"], context: ForwardContext) -> Array:
        if is_ours(self.embed, Embed):
            return self.embed(tokens)
        return context.call("embed", self.embed, tokens, self.config.dim)

    def compute_logits(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch vocab"]:
        """Inside `shard_map`: from the last norm's output, for tokens of any rows."""
        if is_ours(unembed := self.unembed, Unembed):
            return unembed(x)
        return _call_on_tokens("unembed", unembed, x, self.config.vocab_size)

    def target_logprobs(self, x: Float[Array, "n dim"], targets: Int[Array, " n"]) -> Array:
        """Inside `shard_map`: from the last block's output. A negative target gives 0."""
        x = self.norm(x) if is_ours(self.norm, Norm) else _call_on_tokens("norm", self.norm, x)
        return _logprobs_of(self, x, targets)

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
        logits, found = self._on_rows(_logits, _checked_rows(tokens, shortest=1), hooks, sites)
        return logits if capture is None else (logits, {site: found[site] for site in sites})

    def token_logprobs(self, tokens: Any, hooks: Hooks = None) -> Float[Array, "batch seq-1"]:
        """Entry i is for token i + 1. It has a gradient, and never holds all the logits.

        A negative id is padding, on either side, and no token sees it. It gives 0, and so does a
        row's first real token. An id past the vocabulary gives NaN.
        """
        return self._on_rows(_token_logprobs, _checked_rows(tokens, shortest=2), hooks, ())

    def _on_rows(
        self, function: Callable[..., Any], tokens: Rows, hooks: Hooks, sites: tuple[str, ...]
    ) -> Any:
        check_arrays(self)
        bound, tables = (), ()
        if hooks is not None:
            bound, tables = trace_differentiable(hooks, self.site_shapes(), *tokens.shape)
        return _on_rows(function, sites, self, tokens, bound, tables)


@dataclasses.dataclass(frozen=True)
class _WholeRows:
    """Inside `shard_map`: a user's rows, with their hooks."""

    tokens: Rows  # with their padding last
    padding: PaddingLast
    options: PassOptions


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_rows(
    function: Callable[[Transformer, _WholeRows], Any],
    sites: tuple[str, ...],
    model: Transformer,
    tokens: Rows,
    hooks: BoundHooks,
    tables: Params,
) -> Any:
    divides = not any(hook.function.takes_batch for hook in hooks)

    def local(model: Transformer, rows: tuple[Rows, Params], hooks: BoundHooks) -> Any:
        padding = PaddingLast.of(rows[0])
        changes = site_changes(hooks, rows[1], whole_rows=True, padding=padding)
        options = PassOptions((*sites, NORM), changes, divides_rows=divides)
        return function(model, _WholeRows(padding.move(rows[0]), padding, options))

    return map_over_rows(local, model, (tokens, tables), hooks, divide=divides)


def _logits(model: Transformer, rows: _WholeRows) -> tuple[Array, Activations]:
    found, _ = model._run(rows.tokens, rows.options, None, None)
    is_real = rows.padding.restore(rows.tokens) >= 0

    def masked(x: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_real, range(2, x.ndim)), x, 0)

    *sites, _ = rows.options.sites
    values = {s: masked(rows.padding.restore(found[s], s.endswith(PATTERN))) for s in sites}
    return masked(model.compute_logits(rows.padding.restore(found[NORM]))), values


def _token_logprobs(model: Transformer, rows: _WholeRows) -> Float[Array, "batch seq-1"]:
    refuse_own_call(model, "The model", _INSTEAD_OF_CALL)
    targets, options = rows.tokens[:, 1:], rows.options._replace(checkpointed=True)
    # The last token decides nothing, unless a hook sees the whole row.
    fed = rows.tokens if options.changes else rows.tokens[:, :-1]
    x = model._run(fed, options, None, None)[0][NORM][:, : targets.shape[1]]
    found = _logprobs_in_chunks(model, jax.lax.collapse(x, 0, 2), targets.ravel())
    found = jnp.where(targets < model.config.vocab_size, found.reshape(targets.shape), jnp.nan)
    return rows.padding.restore(jnp.pad(found, ((0, 0), (1, 0))))[:, 1:]


def _logprobs_in_chunks(
    model: Transformer, x: Float[Array, "n dim"], targets: Int[Array, " n"]
) -> Array:
    """The backward pass makes each chunk's logits again."""
    count = ceil_div(len(x), LOGIT_ROWS)
    missing = -len(x) % count
    chunks = (
        jnp.pad(x, ((0, missing), (0, 0))).reshape(count, -1, x.shape[-1]),
        jnp.pad(targets, (0, missing), constant_values=-1).reshape(count, -1),
    )
    found = jax.lax.map(jax.checkpoint(lambda chunk: _logprobs_of(model, *chunk)), chunks)
    return found.ravel()[: len(x)]


def _logprobs_of(model: Transformer, x: Float[Array, "n dim"], targets: Int[Array, " n"]) -> Array:
    logprobs = model.backend.logprobs_of(model.compute_logits(x), targets)
    return jnp.where(targets >= 0, logprobs, 0)


@jax.jit  # which is never run, but remembers each trace
def _attention_calls(model: Transformer) -> list[None] | None:
    def local(model: Transformer, tokens: Rows) -> list[None]:
        return model._run(tokens, PassOptions([NORM], {}, is_flat=True), None, None)[1]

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
