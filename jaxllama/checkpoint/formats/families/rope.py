"""RoPE's keys in a config.json, in transformers' old and new spellings."""

import math

from jaxllama.checkpoint.formats.config_file import ConfigFile
from jaxllama.checkpoint.formats.families.settings import Setting, Values
from jaxllama.config import ModelConfig, Rope, RopeScaling
from jaxllama.errors import CheckpointError

KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_ADVICE = "Use a model with default, linear, llama3 or yarn scaling."


def one_rope(default_theta: float = 1e4) -> Setting:
    """The same for all layers."""

    def read(file: ConfigFile, config: ModelConfig) -> Values:
        # As in transformers, the old spelling wins where a file has both.
        section = file.section("rope_scaling")
        section = section if section.values else file.section("rope_parameters")
        rope = parse(section, file, config, file.number("rope_theta", default_theta))
        return {"rope_theta": rope.theta, "rope_scaling": rope.scaling}

    return Setting(KEYS, read, old_spelling)


def parse(section: ConfigFile, file: ConfigFile, config: ModelConfig, default_theta: float) -> Rope:
    scaling = _parse_scaling(section, file, config.context_length)
    return Rope(theta=section.number("rope_theta", default_theta), scaling=scaling)


def old_spelling(config: ModelConfig) -> Values:
    """Which both transformers 4 and 5 read."""
    scaling = config.rope_scaling and _describe_scaling(config.rope_scaling)
    return {"rope_theta": config.rope_theta, "rope_scaling": scaling}


def new_spelling(rope: Rope) -> Values:
    scaling = _describe_scaling(rope.scaling) if rope.scaling else {"rope_type": "default"}
    return scaling | {"rope_theta": rope.theta}


def _parse_scaling(
    rope: ConfigFile, config_file: ConfigFile, context_length: int
) -> RopeScaling | None:
    rope.require("partial_rotary_factor", 1)
    for key in ("mrope_section", "llama_4_scaling_beta"):
        if key in rope:
            raise CheckpointError(f"RoPE with {key} is not supported. {_ADVICE}")
    if nested := [key for key, value in rope.values.items() if isinstance(value, dict)]:
        raise CheckpointError(f"RoPE settings per layer type ({nested[0]}) are not supported.")
    kind = rope.values.get("rope_type", rope.values.get("type", "default"))
    key = "original_max_position_embeddings"
    original = config_file.size(key, rope.size(key, context_length))
    match kind:
        case "default":
            return None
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
                attention_factor=rope.number("attention_factor", _yarn_gain(rope, factor)),
            )
    advice = _ADVICE
    if kind == "dynamic":
        advice = f"It has no effect up to {context_length} tokens: remove it to run that far."
    raise CheckpointError(f"The RoPE type {kind!r} is not supported. {advice}")


def _yarn_gain(rope: ConfigFile, factor: float) -> float:
    slope = 0.1 * math.log(max(factor, 1))
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        return (1 + slope * rope.number("mscale")) / (1 + slope * rope.number("mscale_all_dim"))
    return 1 + slope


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
