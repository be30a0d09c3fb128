"""Reads Meta's params.json, of any release from LLaMA to Llama 4, as a `ModelConfig`."""

import dataclasses
from collections.abc import Set

from jaxllama.checkpoint.config_file import ConfigFile
from jaxllama.config import Layer, ModelConfig, MoE, QueryScaling, RopeScaling
from jaxllama.errors import CheckpointError

LLAMA_4 = "llama4_text"

_KEYS = {"dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "multiple_of", "norm_eps"}
_KEYS |= {"ffn_dim_multiplier", "rope_theta", "use_scaled_rope", "max_seq_len", "max_batch_size"}
_LLAMA_4_KEYS = _KEYS | {"head_dim", "ffn_exp", "moe_args", "vision_args", "use_qk_norm"}
_LLAMA_4_KEYS |= {"rope_scaling_factor", "rope_high_freq_factor", "nope_layer_interval"}
_LLAMA_4_KEYS |= {"attention_chunk_size", "attn_temperature_tuning", "floor_scale", "attn_scale"}
# Meta's code no longer reads these, and does what true meant.
_ALWAYS_ON = ("use_shared_expert", "use_token_choice")
_MOE_KEYS = {"num_experts", "top_k", "interleave_moe_layer_step", "capacity_factor", "auto_scale_F"}

# params.json does not say which release it is from, so these are known by (dim, n_layers).
_LLAMA_32 = {(2048, 16), (3072, 28)}
_LLAMA_30B_AND_65B = {(6656, 60), (8192, 80)}


def parse(params: ConfigFile, default_vocab_size: int, is_llama_2: bool) -> ModelConfig:
    """The other arguments settle what the file leaves open, and come from the shards."""
    is_llama_4 = "moe_args" in params or "ffn_exp" in params
    _refuse_others(params, _LLAMA_4_KEYS if is_llama_4 else _KEYS)
    dim, n_heads = params.size("dim", 4096), params.size("n_heads", 32)
    n_layers = params.size("n_layers", 32)
    if dim % n_heads:
        raise CheckpointError(f"dim ({dim}) must be a multiple of n_heads ({n_heads}).")
    stated_vocab = params.values.get("vocab_size", -1) != -1
    scaled = params.flag("use_scaled_rope")
    is_llama_32 = scaled and not is_llama_4 and (dim, n_layers) in _LLAMA_32
    scaling = RopeScaling(kind="llama3", factor=32.0 if is_llama_32 else 8.0)
    config = ModelConfig(
        dim=dim,
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=params.size("n_kv_heads", n_heads),
        head_dim=dim // n_heads,
        ffn_dim=_mlp_width(params, 4 * dim),
        vocab_size=params.size("vocab_size") if stated_vocab else default_vocab_size,
        context_length=1,
        norm_eps=params.number("norm_eps", 1e-5),
        rope_theta=params.number("rope_theta", 5e5 if is_llama_4 else 1e4),
        rope_scaling=scaling if scaled else None,
        tied=is_llama_32,
    )
    if is_llama_4:
        config = _as_llama_4(params, config)
    context_length = params.size("max_seq_len", _guess_context(config, is_llama_2))
    return dataclasses.replace(config, context_length=context_length)


def _refuse_others(params: ConfigFile, known: Set[str], prefix: str = "") -> None:
    if unknown := sorted(params.values.keys() - known):
        raise CheckpointError(
            f"{', '.join(prefix + key for key in unknown)}: not supported. Only Meta's unquantised "
            "Llama text models and Llama 4 are; remove a key if it has no effect on the model."
        )


def _mlp_width(params: ConfigFile, nominal: int, shares: float = 1) -> int:
    """Meta truncates after each of these steps."""
    width = int(params.number("ffn_dim_multiplier", 1) * (2 * nominal // 3))
    width = int(width / shares)
    return width + -width % params.size("multiple_of", 256)


def _as_llama_4(params: ConfigFile, config: ModelConfig) -> ModelConfig:
    """What is absent is off, as in Meta's code. transformers has other defaults."""
    params.require("head_dim", config.head_dim)
    scaling = config.rope_scaling and RopeScaling(
        kind="llama3",
        factor=params.number("rope_scaling_factor", 16),
        high_freq_factor=params.number("rope_high_freq_factor", 1),
    )
    chunk = params.size("attention_chunk_size", 0, smallest=0) or None
    pattern: tuple[Layer, ...] = (Layer(window=chunk),)
    if (interval := params.size("nope_layer_interval", config.n_layers + 1)) <= config.n_layers:
        pattern = (*pattern * (interval - 1), Layer(rope="none"))
    query_scaling = None
    if params.flag("attn_temperature_tuning"):
        factor, floor = params.number("attn_scale", 0.1), params.size("floor_scale", 8192)
        query_scaling = QueryScaling(factor=factor, interval=floor)
    return dataclasses.replace(
        config,
        family=LLAMA_4,
        rope_scaling=scaling,
        qk_norm="rope_layers" if params.flag("use_qk_norm") else None,
        layer_pattern=pattern,
        chunked_attention=any(layer.window for layer in pattern),
        query_scaling=query_scaling,
        moe=_mixture(params, config) if "moe_args" in params else None,
    )


def _mixture(params: ConfigFile, config: ModelConfig) -> MoE:
    moe = params.section("moe_args")
    _refuse_others(moe, {*_MOE_KEYS, *_ALWAYS_ON}, "moe_args.")
    for key in _ALWAYS_ON:
        moe.require(key, True)
    # Despite its name, the capacity only sizes the experts: Meta drops no token either.
    shares = moe.number("capacity_factor", 1) + 1 if moe.flag("auto_scale_F", True) else 1
    width = _mlp_width(params, int(params.number("ffn_exp") * config.dim), shares)
    step = moe.size("interleave_moe_layer_step", 1)
    return MoE(
        n_experts=moe.size("num_experts"),
        top_k=moe.size("top_k", 1),
        ffn_dim=width,
        routing="sigmoid",
        shared_ffn_dim=width,
        dense_layers=tuple(i for i in range(config.n_layers) if (i + 1) % step),
    )


def _guess_context(config: ModelConfig, is_llama_2: bool) -> int:
    if config.family == LLAMA_4:  # the Instruct models', of which only Scout scales RoPE
        return 10 * 2**20 if config.rope_scaling else 2**20
    if config.rope_scaling:
        return 131072
    if config.rope_theta in (5e5, 1e6):
        return 8192 if config.rope_theta == 5e5 else 16384
    # Llama 2 70B has the width and depth of LLaMA 65B, but fewer KV heads.
    ungrouped = config.n_kv_heads == config.n_heads
    is_large_llama_1 = ungrouped and (config.dim, config.n_layers) in _LLAMA_30B_AND_65B
    return 2048 if is_large_llama_1 or (config.norm_eps == 1e-6 and not is_llama_2) else 4096
