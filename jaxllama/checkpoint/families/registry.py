"""The supported families, and how a config.json's family is found.

The defaults are those of transformers' config classes.
"""

import warnings

from jaxllama.checkpoint.config_file import ConfigFile, show
from jaxllama.checkpoint.families import layers
from jaxllama.checkpoint.families.family import Family, divisor, flag, number
from jaxllama.checkpoint.families.rope import one_rope
from jaxllama.errors import CheckpointError

_EPS = number("rms_norm_eps", "norm_eps", 1e-6)
_ATTENTION_BIAS, _MLP_BIAS = flag("attention_bias"), flag("mlp_bias")

_MISTRAL_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}
_OLMO2_SETTINGS = (number("rms_norm_eps", "norm_eps", 1e-5), _ATTENTION_BIAS)
_OLMO2_FIELDS = {"norm_after": True, "qk_norm": "all_heads"}
_OLMO2_NORMS = {
    "blocks.{}.attention_norm": "model.layers.{}.post_attention_layernorm",
    "blocks.{}.mlp_norm": "model.layers.{}.post_feedforward_layernorm",
}

_RECORDS = (
    Family(
        name="llama",
        architectures=("LlamaForCausalLM",),
        settings=(one_rope(), _EPS, _ATTENTION_BIAS, _MLP_BIAS, layers.LLAMA),
        ignores_other_modalities=True,
    ),
    Family(
        name="olmo",
        architectures=("OlmoForCausalLM", "OLMoModelForCausalLM"),
        settings=(one_rope(), _ATTENTION_BIAS, number("clip_qkv", "clip_qkv"), layers.LLAMA),
        fields={"norm": "layer", "norm_weight": False},
        defaults={"vocab_size": 50304},
        aliases={"hf_olmo": ()},
        ignores_other_modalities=True,
    ),
    Family(
        name="olmo2",
        architectures=("Olmo2ForCausalLM",),
        settings=(one_rope(), *_OLMO2_SETTINGS),
        fields=_OLMO2_FIELDS,
        defaults={"vocab_size": 50304},
        renamed=_OLMO2_NORMS,
    ),
    Family(
        name="olmo3",
        architectures=("Olmo3ForCausalLM",),
        settings=(layers.OLMO3, *_OLMO2_SETTINGS),
        fields=_OLMO2_FIELDS,
        defaults={"vocab_size": 50304, "sliding_window": 4096},
        renamed=_OLMO2_NORMS,
    ),
    Family(
        name="mistral",
        architectures=("MistralForCausalLM",),
        settings=(one_rope(), _EPS, layers.MISTRAL),
        defaults=_MISTRAL_DEFAULTS,
    ),
    Family(
        name="ministral",
        architectures=("MinistralForCausalLM", "MistralForCausalLM"),
        settings=(one_rope(), _EPS, layers.MINISTRAL),
        defaults=_MISTRAL_DEFAULTS,
        aliases={"mistral": ("layer_types",)},  # as in transformers
    ),
    Family(
        name="qwen2",
        architectures=("Qwen2ForCausalLM",),
        settings=(one_rope(), _EPS, layers.QWEN),
        fields={"qkv_bias": True},
        defaults=_QWEN_DEFAULTS,
    ),
    Family(
        name="qwen3",
        architectures=("Qwen3ForCausalLM",),
        settings=(one_rope(), _EPS, _ATTENTION_BIAS, layers.QWEN),
        fields={"qk_norm": "head"},
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
    ),
    Family(
        name="smollm3",
        architectures=("SmolLM3ForCausalLM",),
        settings=(one_rope(2e6), _EPS, _ATTENTION_BIAS, _MLP_BIAS, layers.SMOLLM3),
        defaults={
            "vocab_size": 128256,
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "tie_word_embeddings": True,
        },
    ),
    Family(
        name="granite",
        architectures=("GraniteForCausalLM",),
        settings=(
            one_rope(),
            _EPS,
            _ATTENTION_BIAS,
            _MLP_BIAS,
            number("embedding_multiplier", "embed_scale", 1.0),
            number("residual_multiplier", "branch_scale", 1.0),
            number("attention_multiplier", "attention_scale", 1.0),
            divisor("logits_scaling", "logit_scale"),
        ),
    ),
)
FAMILIES = {family.name: family for family in _RECORDS}

SUPPORTED = f"Use a dense text model whose model_type is one of: {', '.join(FAMILIES)}."
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_OTHER_MODALITIES = ("vision_config", "audio_config")
# Keys that change some model's results, each with the value that changes nothing. One that adds
# tensors need not be here, since the tensors are checked.
_NEUTRAL = {
    "sliding_window": None,
    "layer_types": layers.FULL,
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


def recognize(file: ConfigFile) -> Family:
    """The family of a config.json, by its model_type. Any other kind of model is refused."""
    if "model_type" not in file:
        raise CheckpointError(f"model_type is missing. {SUPPORTED}")
    name = file.values["model_type"]
    family = FAMILIES.get(str(name))
    for other in FAMILIES.values():
        if (keys := other.aliases.get(str(name))) is not None and all(key in file for key in keys):
            family = other
    if kind := _other_kind(file, family):
        raise CheckpointError(f"This {show(name)} is {kind}, which is not supported. {SUPPORTED}")
    if family is None:
        raise CheckpointError(f"model_type is {show(name)}, which is not supported. {SUPPORTED}")
    architectures = file.values.get("architectures", [])
    for given in architectures if isinstance(architectures, list) else [architectures]:
        if str(given).lower() not in map(str.lower, family.architectures):
            raise CheckpointError(
                f"The architecture {show(given)} is not supported with model_type {family.name}, "
                f"which needs {family.architectures[0]}. {SUPPORTED}"
            )
    return family


def _other_kind(file: ConfigFile, family: Family | None) -> str | None:
    for key in _EXPERT_COUNTS:
        if file.values.get(key, 1) not in (0, 1):
            return f"a mixture of experts ({key})"
    for key in _OTHER_MODALITIES:
        if file.values.get(key) and not (family and family.ignores_other_modalities):
            return f"a vision or audio model ({key})"
    return None


def check_honoured(file: ConfigFile, family: Family) -> None:
    """Refuses a key that would change the results, and that this family does not read."""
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
