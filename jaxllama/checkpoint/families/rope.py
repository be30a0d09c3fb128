"""RoPE's keys in a config.json, as transformers 4 and 5 write them."""

import math

from jaxllama.checkpoint.config_file import ConfigFile, show
from jaxllama.checkpoint.families.family import Setting, Values
from jaxllama.config import ModelConfig, Rope, RopeScaling
from jaxllama.errors import CheckpointError

KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_ADVICE = "Use a model with default, linear, llama3 or yarn scaling."
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "original_max_position_embeddings")
_TYPES_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    # Only dynamic YaRN reads `finetuned`.
    "yarn": ("factor", "beta_fast", "beta_slow", "truncate", "finetuned"),
}
# Where its type does not read a key, the value that changes nothing.
_NEUTRAL = {
    "factor": 1,
    "partial_rotary_factor": 1,
    "extrapolation_factor": 1,
    "attention_factor": 1,
    "attn_factor": 1,
    "mscale": 1,
    "mscale_all_dim": 0,
}


def one_rope(default_theta: float = 1e4) -> Setting:
    """The same for all layers."""

    def read(file: ConfigFile, config: ModelConfig) -> Values:
        # Where a file has both, the keys of transformers 4 win in all that they state.
        old, new = file.section("rope_scaling"), file.section("rope_parameters")
        theta = file.number("rope_theta", new.number("rope_theta", default_theta))
        rope = parse(old if old.values else new, file, config, theta)
        return {"rope_theta": rope.theta, "rope_scaling": rope.scaling}

    return Setting(KEYS, read, v4_keys)


def parse(section: ConfigFile, file: ConfigFile, config: ModelConfig, default_theta: float) -> Rope:
    scaling = _parse_scaling(section, file, config.context_length)
    return Rope(theta=section.number("rope_theta", default_theta), scaling=scaling)


def v4_keys(config: ModelConfig) -> Values:
    """`rope_theta` and `rope_scaling`, which transformers 5 reads too."""
    scaling = config.rope_scaling and _describe_scaling(config.rope_scaling)
    return {"rope_theta": config.rope_theta, "rope_scaling": scaling}


def v5_parameters(rope: Rope) -> Values:
    scaling = _describe_scaling(rope.scaling) if rope.scaling else {"rope_type": "default"}
    return scaling | {"rope_theta": rope.theta}


def _parse_scaling(
    rope: ConfigFile, config_file: ConfigFile, context_length: int
) -> RopeScaling | None:
    if nested := [key for key, value in rope.values.items() if isinstance(value, dict)]:
        raise CheckpointError(f"RoPE settings per layer type ({nested[0]}) are not supported.")
    kind = rope.values.get("rope_type", rope.values.get("type", "default"))
    _check_keys(rope, kind, context_length)
    key = "original_max_position_embeddings"
    original = config_file.size(key, rope.size(key, context_length))
    match kind:
        case "linear":
            return RopeScaling(kind="linear", factor=rope.number("factor"))
        case "llama3":
            return RopeScaling(
                kind="llama3",
                factor=rope.number("factor"),
                original_context=original,
                low_freq_factor=rope.number("low_freq_factor"),
                high_freq_factor=rope.number("high_freq_factor"),
            )
        case "yarn":
            factor = rope.number("factor", context_length / original)
            return RopeScaling(
                kind="yarn",
                factor=factor,
                original_context=original,
                beta_fast=rope.number("beta_fast", 32),
                beta_slow=rope.number("beta_slow", 1),
                truncate=rope.flag("truncate", True),
                attention_factor=_yarn_gain(rope, factor),
            )
    return None


def _check_keys(rope: ConfigFile, kind: object, context_length: int) -> None:
    """Any key among RoPE's may change every token's result, so each must be one that is read."""
    if not isinstance(kind, str) or kind not in _TYPES_KEYS:
        advice = _ADVICE
        if kind == "dynamic":
            advice = f"It has no effect up to {context_length} tokens: remove it to run that far."
        raise CheckpointError(f"The RoPE type {kind!r} is not supported. {advice}")
    read = (*_COMMON_KEYS, *_TYPES_KEYS[kind], *(_gain_keys(rope) if kind == "yarn" else ()))
    for key, value in rope.values.items():
        if key not in read and value != _NEUTRAL.get(key):
            raise CheckpointError(
                f"{key} is {show(value)}, which is not supported among these settings of RoPE "
                f"of type {kind!r}. Remove {key} to run without it."
            )


def _gain_keys(rope: ConfigFile) -> tuple[str, ...]:
    """Those that give YaRN's gain: outright, as DeepSeek's ratio, or as a multiple of the usual."""
    if "attention_factor" in rope:  # which overrides the ratio, as in transformers
        return ("attention_factor", "mscale", "mscale_all_dim")
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        return ("mscale", "mscale_all_dim", "attn_factor")
    return ("attn_factor",)


def _yarn_gain(rope: ConfigFile, factor: float) -> float:
    keys, slope = _gain_keys(rope), 0.1 * math.log(max(factor, 1))
    if "attention_factor" in keys:
        return rope.number("attention_factor")
    gain = 1 + slope
    if "mscale" in keys:
        gain = (1 + slope * rope.number("mscale")) / (1 + slope * rope.number("mscale_all_dim"))
    return gain * rope.number("attn_factor", 1)  # vLLM's key, which transformers ignores


def _describe_scaling(scaling: RopeScaling) -> Values:
    values = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind == "linear":
        return values
    keys = {
        "llama3": ("low_freq_factor", "high_freq_factor"),
        "yarn": ("beta_fast", "beta_slow", "truncate", "attention_factor"),
    }[scaling.kind]
    values["original_max_position_embeddings"] = scaling.original_context
    return values | {key: getattr(scaling, key) for key in keys}
