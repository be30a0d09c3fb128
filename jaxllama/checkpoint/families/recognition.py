"""Finds a config.json's family, and refuses what that family would not honour."""

import warnings

from jaxllama.checkpoint.config_file import ConfigFile, show
from jaxllama.checkpoint.families.family import Family
from jaxllama.checkpoint.families.layers import FULL
from jaxllama.checkpoint.families.records import FAMILIES
from jaxllama.errors import CheckpointError

SUPPORTED = f"Use a dense text model whose model_type is one of: {', '.join(FAMILIES)}."
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_OTHER_INPUTS = ("vision_config", "audio_config")
# Keys that change some model's results, each with the value that changes nothing. One that adds
# tensors need not be here, since the tensors are checked.
_NEUTRAL = {
    "sliding_window": None,
    "layer_types": FULL,
    "no_rope_layers": 1,
    "clip_qkv": None,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "attention_multiplier": None,
    "logits_scaling": 1,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}
# Text models that were cut out of larger ones keep such keys, which change no text's result.
_WITH_LEFT_OVERS = ("llama", "olmo")


def recognize(file: ConfigFile) -> Family:
    if "model_type" not in file:
        raise CheckpointError(f"model_type is missing. {SUPPORTED}")
    name = file.values["model_type"]
    if kind := _other_kind(file):
        raise CheckpointError(f"This {show(name)} is {kind}, which is not supported. {SUPPORTED}")
    if name == "mistral" and "layer_types" in file:  # as in transformers
        name = "ministral"
    if (family := FAMILIES.get("olmo" if name == "hf_olmo" else str(name))) is None:
        raise CheckpointError(f"model_type is {show(name)}, which is not supported. {SUPPORTED}")
    architectures = file.values.get("architectures", [])
    for given in architectures if isinstance(architectures, list) else [architectures]:
        if str(given).lower() not in map(str.lower, family.architectures):
            raise CheckpointError(
                f"The architecture {show(given)} is not supported with model_type {family.name}, "
                f"which needs {family.architectures[0]}. {SUPPORTED}"
            )
    return family


def _other_kind(file: ConfigFile) -> str | None:
    for key in _EXPERT_COUNTS:
        if file.values.get(key, 1) not in (0, 1):
            return f"a mixture of experts ({key})"
    for key in _OTHER_INPUTS:
        if file.values.get(key) and file.values["model_type"] not in _WITH_LEFT_OVERS:
            return f"a vision or audio model ({key})"
    return None


def check_honoured(file: ConfigFile, family: Family) -> None:
    file.require("hidden_act", "silu", "swish")
    file.require("partial_rotary_factor", 1)
    file.require("is_causal", True)
    file.require("per_layer_config", {})
    for key, neutral in _NEUTRAL.items():
        value = file.values.get(key, neutral)
        each = value if isinstance(value, list) else [value]
        if key not in family.keys and any(item != neutral for item in each):
            raise CheckpointError(
                f"{key} is {show(value)}, which is not supported in {family.name} models. Their "
                f"settings are {', '.join(sorted(family.keys))}. Remove {key} to run without it."
            )
    if "AutoModelForCausalLM" in file.section("auto_map"):
        warnings.warn(
            "This checkpoint names its own code under auto_map. That code is never run: "
            "the model is read as its model_type says.",
            stacklevel=1,
        )
