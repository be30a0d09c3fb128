"""`ModelConfig`, which describes a model of any family, and the table of its tensors."""

import dataclasses
import enum
import itertools
import math
from typing import Literal, NamedTuple

from jaxllama.errors import CheckpointError

# Far beyond any real model, so that a damaged config is refused before it sizes an array.
_LARGEST = {
    "dim": 2**20,
    "n_layers": 2**12,
    "n_heads": 2**16,
    "n_kv_heads": 2**16,
    "head_dim": 2**16,
    "ffn_dim": 2**22,
    "vocab_size": 2**24,
    "context_length": 2**31 - 1,
}
_MOST_EXPERTS = 2**10


def _check_size(name: str, value: object, largest: int) -> None:
    if type(value) is not int or not 1 <= value <= largest:
        raise CheckpointError(f"{name} must be an integer from 1 to {largest:,}, got {value!r}.")


def _check_positive(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        # The bound is float32's, in which the model holds these. NaN fails it too.
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 3e38:
            raise CheckpointError(f"{name} must be a positive, finite number, got {value!r}.")


def _check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise CheckpointError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """How RoPE's frequencies are stretched for a longer context."""

    kind: Literal["linear", "llama3", "yarn"]
    factor: float
    original_context: int = 8192  # llama3 and yarn
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0  # llama3
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0  # yarn
    truncate: bool = True  # yarn: the ramp starts and ends on whole pairs
    attention_factor: float = 1.0  # multiplies cos and sin

    def __post_init__(self) -> None:
        _check_choice("The RoPE type", self.kind, "linear", "llama3", "yarn")
        _check_choice("truncate", self.truncate, True, False)
        _check_size("original_context", self.original_context, _LARGEST["context_length"])
        _check_positive(self, "factor", "low_freq_factor", "high_freq_factor")
        _check_positive(self, "beta_fast", "beta_slow", "attention_factor")
        if self.high_freq_factor < self.low_freq_factor:
            raise CheckpointError(
                f"high_freq_factor ({self.high_freq_factor}) must be at least "
                f"low_freq_factor ({self.low_freq_factor})."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rope:
    theta: float
    scaling: RopeScaling | None = None

    def __post_init__(self) -> None:
        _check_positive(self, "theta")
        if self.theta <= 1:
            raise CheckpointError(f"rope_theta must be greater than 1, got {self.theta}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """How attention may differ from one layer to the next."""

    window: int | None = None  # the tokens that a query sees, itself included
    rope: Rope | Literal["model", "none"] = "model"  # the model's is rope_theta and rope_scaling

    def __post_init__(self) -> None:
        if self.window is not None:
            _check_size("window", self.window, _LARGEST["context_length"])
        if not isinstance(self.rope, Rope):
            _check_choice("A layer's rope", self.rope, "model", "none")


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryScaling:
    """The query at position p is multiplied by 1 + `factor` * ln(1 + (p + 1) // `interval`)."""

    factor: float = 0.1
    interval: int = 8192

    def __post_init__(self) -> None:
        _check_positive(self, "factor")
        _check_size("The interval of query scaling", self.interval, _LARGEST["context_length"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoE:
    """A mixture of experts, in place of a layer's MLP. Such a layer is called sparse."""

    n_experts: int
    top_k: int  # the experts that each token takes: those with the router's highest logits
    ffn_dim: int  # of one expert
    # How their logits become weights. "softmax" is over all experts, and "renormalized" over the
    # chosen ones. Both weigh an expert's output, where "sigmoid" weighs its input.
    routing: Literal["softmax", "renormalized", "sigmoid"]
    shared_ffn_dim: int | None = None  # of one more expert, which every token takes
    dense_layers: tuple[int, ...] = ()  # which keep the MLP, in rising order

    def __post_init__(self) -> None:
        _check_size("The number of experts", self.n_experts, _MOST_EXPERTS)
        _check_size("The number of experts for each token", self.top_k, self.n_experts)
        _check_size("An expert's width", self.ffn_dim, _LARGEST["ffn_dim"])
        if self.shared_ffn_dim is not None:
            _check_size("The shared expert's width", self.shared_ffn_dim, _LARGEST["ffn_dim"])
        _check_choice("routing", self.routing, "softmax", "renormalized", "sigmoid")
        layers = self.dense_layers
        if any(type(i) is not int or i < 0 for i in layers) or layers != (*sorted(set(layers)),):
            raise CheckpointError(f"dense_layers must be rising layer numbers, got {layers!r}.")


class Role(enum.Enum):
    """What a tensor is for. Code that treats tensors differently asks this, and never a rank."""

    EMBEDDING = enum.auto()
    LINEAR = enum.auto()  # (out, in)
    EXPERTS = enum.auto()  # (experts, out, in)
    ROUTER = enum.auto()  # (experts, in)
    NORM = enum.auto()  # a norm's weight
    BIAS = enum.auto()

    @property
    def takes_lora(self) -> bool:
        return self not in (Role.NORM, Role.BIAS)

    @property
    def is_quantizable(self) -> bool:
        """A router is small, and its errors would send tokens to other experts."""
        return self in (Role.EMBEDDING, Role.LINEAR, Role.EXPERTS)

    @property
    def is_float32(self) -> bool:
        """Whatever the model's dtype, since these are small and meet float32 activations."""
        return self in (Role.NORM, Role.BIAS)


class ParamSpec(NamedTuple):
    """One tensor of a model, as checkpoints store it."""

    name: str  # its path in the model
    role: Role
    axes: tuple[str, ...]  # logical ones, which `sharding.RULES` maps to the mesh's
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that tells one model from another."""

    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    ffn_dim: int
    vocab_size: int  # rows of the embedding, and width of the logits
    context_length: int
    n_tokens: int | None = None  # where fewer than vocab_size, later ids are padding
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-5
    norm_weight: bool = True
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    output_bias: bool = False
    tied: bool = False
    clip_qkv: float | None = None
    logit_scale: float = 1.0
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    eos_ids: tuple[int, ...] = ()  # end tokens that the checkpoint names, beside the tokenizer's
    family: str = "llama"  # transformers' model_type, which names the tensors and changes no logit
    norm_after: bool = False  # a block's norms act on its branches' outputs, not on their inputs
    # RMS, before RoPE. "rope_layers" is over each head, has no weight, and spares other layers.
    qk_norm: Literal["head", "all_heads", "rope_layers"] | None = None
    qkv_bias: bool = False  # like attention_bias, but not on the output matrix
    embed_scale: float = 1.0
    branch_scale: float = 1.0  # multiplies what attention and the MLP add to the stream
    attention_scale: float | None = None  # multiplies the scores, in place of 1 / sqrt(head_dim)
    layer_pattern: tuple[Layer, ...] = (Layer(),)  # repeats over the layers
    # Windows do not slide: they cut a row into chunks, and a query sees only its own chunk.
    chunked_attention: bool = False
    query_scaling: QueryScaling | None = None  # in the layers without RoPE
    moe: MoE | None = None

    def __post_init__(self) -> None:
        for name, largest in _LARGEST.items():
            _check_size(name, getattr(self, name), largest)
        _check_size("n_heads x head_dim", self.n_heads * self.head_dim, _LARGEST["dim"])
        if self.n_tokens is not None:
            _check_size("The number of tokens", self.n_tokens, self.vocab_size)
        _check_choice("norm", self.norm, "rms", "layer")
        for field in dataclasses.fields(self):
            if field.type is bool:
                _check_choice(field.name, getattr(self, field.name), True, False)
        _check_positive(self, "norm_eps", "logit_scale", "rope_theta")
        _check_positive(self, "embed_scale", "branch_scale")
        for name in ("clip_qkv", "attention_scale"):
            if getattr(self, name) is not None:
                _check_positive(self, name)
        _check_choice("qk_norm", self.qk_norm, None, "head", "all_heads", "rope_layers")
        self.rope_of(Layer())  # which checks rope_theta
        ropes = filter(None, map(self.rope_of, self.layer_pattern))
        gains = {rope.scaling.attention_factor for rope in ropes if rope.scaling} - {1}
        # Llama 4 normalises after RoPE. That equals our order only while RoPE keeps lengths.
        if self.qk_norm == "rope_layers" and gains:
            raise CheckpointError(
                f"RoPE's attention_factor is {gains.pop()}, which is not supported with "
                "use_qk_norm. Use RoPE of the type llama3, or set attention_factor to 1."
            )
        if self.moe and self.mlp_bias:
            raise CheckpointError("mlp_bias is not supported in a mixture of experts.")
        if not self.layer_pattern:
            raise CheckpointError("layer_pattern must hold at least one layer.")
        if any(type(token) is not int or token < 0 for token in self.eos_ids):
            raise CheckpointError(f"eos_ids must be token ids, got {self.eos_ids!r}.")
        if self.n_heads % self.n_kv_heads:
            raise CheckpointError(
                f"n_heads ({self.n_heads}) must be a multiple of n_kv_heads ({self.n_kv_heads})."
            )
        if self.head_dim % 2:
            raise CheckpointError(f"RoPE needs an even head_dim, got {self.head_dim}.")

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(itertools.islice(itertools.cycle(self.layer_pattern), self.n_layers))

    @property
    def widest_window(self) -> int | None:
        """None unless every layer has a window."""
        windows = [layer.window for layer in self.layer_pattern[: self.n_layers]]
        return None if None in windows else max(filter(None, windows))

    def is_sparse(self, layer: int) -> bool:
        return self.moe is not None and layer not in self.moe.dense_layers

    @property
    def has_qk_weights(self) -> bool:
        return self.qk_norm in ("head", "all_heads")

    def rope_of(self, layer: Layer) -> Rope | None:
        if layer.rope == "model":
            return Rope(theta=self.rope_theta, scaling=self.rope_scaling)
        return None if layer.rope == "none" else layer.rope

    def param_specs(self) -> dict[str, ParamSpec]:
        """Every tensor by its name. The rows of q and k pair feature i with i + head_dim / 2."""
        specs, sizes = {}, self.axis_sizes()

        def add(name: str, role: Role, *axes: str) -> None:
            specs[name] = ParamSpec(name, role, axes, tuple(sizes[axis] for axis in axes))

        def linear(name: str, rows: str, columns: str, bias: bool) -> None:
            add(f"{name}.weight", Role.LINEAR, rows, columns)
            if bias:
                add(f"{name}.bias", Role.BIAS, rows)

        def norm(name: str) -> None:
            if self.norm_weight:
                add(f"{name}.weight", Role.NORM, "embed")
            if self.norm_bias:
                add(f"{name}.bias", Role.BIAS, "embed")

        def swiglu(name: str, width: str) -> None:
            linear(f"{name}.gate", width, "embed", self.mlp_bias)
            linear(f"{name}.up", width, "embed", self.mlp_bias)
            linear(f"{name}.down", "embed", width, self.mlp_bias)

        def mixture(name: str) -> None:
            add(f"{name}.router.weight", Role.ROUTER, "all_experts", "embed")
            add(f"{name}.experts.gate.weight", Role.EXPERTS, "experts", "expert_ffn", "embed")
            add(f"{name}.experts.up.weight", Role.EXPERTS, "experts", "expert_ffn", "embed")
            add(f"{name}.experts.down.weight", Role.EXPERTS, "experts", "embed", "expert_ffn")
            if "shared_ffn" in sizes:
                swiglu(f"{name}.shared", "shared_ffn")

        add("embed.weight", Role.EMBEDDING, "vocab", "embed")
        qkv_bias = self.attention_bias or self.qkv_bias
        for layer in range(self.n_layers):
            block = f"blocks.{layer}"
            norm(f"{block}.attention_norm")
            linear(f"{block}.attention.q", "heads", "embed", qkv_bias)
            linear(f"{block}.attention.k", "kv_heads", "embed", qkv_bias)
            linear(f"{block}.attention.v", "kv_heads", "embed", qkv_bias)
            if self.has_qk_weights:
                q, k = ("head_dim",) * 2 if self.qk_norm == "head" else ("heads", "kv_heads")
                add(f"{block}.attention.q_norm.weight", Role.NORM, q)
                add(f"{block}.attention.k_norm.weight", Role.NORM, k)
            linear(f"{block}.attention.out", "embed", "heads", self.attention_bias)
            norm(f"{block}.mlp_norm")
            if self.is_sparse(layer):
                mixture(f"{block}.mlp")
            else:
                swiglu(f"{block}.mlp", "ffn")
        norm("norm")
        if not self.tied:
            linear("unembed", "vocab", "embed", self.output_bias)
        return specs

    def axis_sizes(self) -> dict[str, int]:
        sizes = {
            "embed": self.dim,
            "vocab": self.vocab_size,
            "heads": self.n_heads * self.head_dim,
            "kv_heads": self.n_kv_heads * self.head_dim,
            "head_dim": self.head_dim,
            "ffn": self.ffn_dim,
        }
        if moe := self.moe:
            sizes |= dict.fromkeys(("experts", "all_experts"), moe.n_experts)
            sizes |= dict.fromkeys(("expert_ffn", "all_expert_ffn"), moe.ffn_dim)
            if moe.shared_ffn_dim:
                sizes["shared_ffn"] = moe.shared_ffn_dim
        return sizes

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.shape for name, spec in self.param_specs().items()}

    @property
    def n_params(self) -> int:
        return sum(math.prod(shape) for shape in self.tensor_shapes().values())

    @property
    def n_active_params(self) -> int:
        """Those that one token uses, with the whole embedding."""
        if self.moe is None:
            return self.n_params
        stacks = (spec for spec in self.param_specs().values() if spec.role is Role.EXPERTS)
        one_expert = sum(math.prod(spec.shape[1:]) for spec in stacks)
        return self.n_params - (self.moe.n_experts - self.moe.top_k) * one_expert
