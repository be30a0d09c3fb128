"""One record for each family. The defaults are those of transformers' config classes."""

from jaxllama.checkpoint.families import layers
from jaxllama.checkpoint.families.family import Family
from jaxllama.checkpoint.families.rope import one_rope
from jaxllama.checkpoint.families.settings import divisor, flag, number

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
    ),
    Family(
        name="olmo",
        architectures=("OlmoForCausalLM", "OLMoModelForCausalLM"),
        settings=(one_rope(), _ATTENTION_BIAS, number("clip_qkv", "clip_qkv"), layers.LLAMA),
        fields={"norm": "layer", "norm_weight": False},
        defaults={"vocab_size": 50304},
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
