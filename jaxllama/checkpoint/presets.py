"""The configs of published models, by names such as llama3-8b, which `load` and `plan` take."""

from dataclasses import replace
from typing import Any

from jaxllama.config import Layer, ModelConfig, MoE, QueryScaling, Rope, RopeScaling

_LLAMA1 = {"vocab_size": 32000, "context_length": 2048, "norm_eps": 1e-6}
_LLAMA2 = {"vocab_size": 32000, "context_length": 4096}
_CODE = {"vocab_size": 32016, "context_length": 16384, "rope_theta": 1e6}
_CODE_WITHOUT_INFILLING = _CODE | {"vocab_size": 32000}
_LLAMA3: dict[str, Any] = {"vocab_size": 128256, "context_length": 8192, "rope_theta": 5e5}
_SCALING = RopeScaling(kind="llama3", factor=8.0)
_LLAMA31 = _LLAMA3 | {"context_length": 131072, "rope_scaling": _SCALING}
_LLAMA32 = _LLAMA31 | {"tied": True, "rope_scaling": replace(_SCALING, factor=32.0)}
_OLMO = {
    "family": "olmo",
    "vocab_size": 50304,
    "n_tokens": 50280,
    "context_length": 2048,
    "norm": "layer",
    "norm_weight": False,
    "eos_ids": (50279,),
}
_OLMO2 = {
    "family": "olmo2",
    "vocab_size": 100352,
    "context_length": 4096,
    "norm_eps": 1e-6,
    "norm_after": True,
    "qk_norm": "all_heads",
    "rope_theta": 5e5,
}
_OLMO3 = _OLMO2 | {
    "family": "olmo3",
    "vocab_size": 100278,
    "context_length": 65536,
    "rope_scaling": RopeScaling(kind="yarn", factor=8.0, attention_factor=1.2079441541679836),
    "layer_pattern": (*[Layer(window=4096, rope=Rope(theta=5e5))] * 3, Layer()),
}
_MISTRAL = {
    "family": "mistral",
    "vocab_size": 32000,
    "context_length": 32768,
    "layer_pattern": (Layer(window=4096),),
}
_MINISTRAL = {
    "family": "ministral",
    "vocab_size": 131072,
    "context_length": 32768,
    "rope_theta": 1e8,
    "layer_pattern": (Layer(), *[Layer(window=32768)] * 3),
}
_QWEN2 = {
    "family": "qwen2",
    "vocab_size": 152064,
    "context_length": 32768,
    "norm_eps": 1e-6,
    "qkv_bias": True,
    "rope_theta": 1e6,
}
_QWEN3 = {
    "family": "qwen3",
    "vocab_size": 151936,
    "context_length": 40960,
    "norm_eps": 1e-6,
    "qk_norm": "head",
    "rope_theta": 1e6,
}
_SMOLLM3 = {
    "family": "smollm3",
    "vocab_size": 128256,
    "context_length": 65536,
    "norm_eps": 1e-6,
    "tied": True,
    "rope_theta": 5e6,
    "layer_pattern": (*[Layer()] * 3, Layer(rope="none")),
}
_GRANITE = {
    "family": "granite",
    "vocab_size": 49159,
    "context_length": 131072,
    "tied": True,
    "rope_theta": 1e7,
    "embed_scale": 12.0,
    "branch_scale": 0.22,
    "attention_scale": 1 / 64,
    "logit_scale": 1 / 8,
}
_LLAMA4_MOE = MoE(n_experts=16, top_k=1, ffn_dim=8192, routing="sigmoid", shared_ffn_dim=8192)
_LLAMA4 = {
    "family": "llama4_text",
    "vocab_size": 202048,
    "rope_theta": 5e5,
    "layer_pattern": (*[Layer(window=8192)] * 3, Layer(rope="none")),
    "chunked_attention": True,
    "query_scaling": QueryScaling(),
}
_SCOUT = _LLAMA4 | {
    "context_length": 10485760,
    "rope_scaling": RopeScaling(kind="llama3", factor=16.0, high_freq_factor=1.0),
    "qk_norm": "rope_layers",
    "moe": _LLAMA4_MOE,
}
_MAVERICK = _LLAMA4 | {
    "context_length": 1048576,
    "moe": replace(_LLAMA4_MOE, n_experts=128, dense_layers=tuple(range(0, 48, 2))),
}
_OLMOE = {
    "family": "olmoe",
    "vocab_size": 50304,
    "n_tokens": 50280,
    "context_length": 4096,
    "eos_ids": (50279,),
    "qk_norm": "all_heads",
    "moe": MoE(n_experts=64, top_k=8, ffn_dim=1024, routing="softmax"),
}
_MIXTRAL = {
    "family": "mixtral",
    "vocab_size": 32000,
    "context_length": 32768,
    "rope_theta": 1e6,
    "moe": MoE(n_experts=8, top_k=2, ffn_dim=14336, routing="renormalized"),
}
_QWEN3_MOE = _QWEN3 | {
    "family": "qwen3_moe",
    "head_dim": 128,
    "moe": MoE(n_experts=128, top_k=8, ffn_dim=768, routing="renormalized"),
}


def _model(
    family: dict[str, Any], dim: int, layers: int, heads: int, kv_heads: int, ffn: int
) -> ModelConfig:
    return ModelConfig(
        dim=dim,
        n_layers=layers,
        n_heads=heads,
        n_kv_heads=kv_heads,
        ffn_dim=ffn,
        **{"head_dim": dim // heads, **family},
    )


PRESETS: dict[str, ModelConfig] = {
    "7B": _model(_LLAMA1, 4096, 32, 32, 32, 11008),
    "13B": _model(_LLAMA1, 5120, 40, 40, 40, 13824),
    "30B": _model(_LLAMA1, 6656, 60, 52, 52, 17920),
    "65B": _model(_LLAMA1 | {"norm_eps": 1e-5}, 8192, 80, 64, 64, 22016),
    "llama2-7b": _model(_LLAMA2, 4096, 32, 32, 32, 11008),
    "llama2-13b": _model(_LLAMA2, 5120, 40, 40, 40, 13824),
    "llama2-70b": _model(_LLAMA2, 8192, 80, 64, 8, 28672),
    "codellama-7b": _model(_CODE, 4096, 32, 32, 32, 11008),
    "codellama-13b": _model(_CODE, 5120, 40, 40, 40, 13824),
    "codellama-34b": _model(_CODE_WITHOUT_INFILLING, 8192, 48, 64, 8, 22016),
    "codellama-70b": _model(_CODE, 8192, 80, 64, 8, 28672),
    "codellama-7b-python": _model(_CODE_WITHOUT_INFILLING, 4096, 32, 32, 32, 11008),
    "codellama-13b-python": _model(_CODE_WITHOUT_INFILLING, 5120, 40, 40, 40, 13824),
    "llama3-8b": _model(_LLAMA3, 4096, 32, 32, 8, 14336),
    "llama3-70b": _model(_LLAMA3, 8192, 80, 64, 8, 28672),
    "llama3.1-8b": _model(_LLAMA31, 4096, 32, 32, 8, 14336),
    "llama3.1-70b": _model(_LLAMA31, 8192, 80, 64, 8, 28672),
    "llama3.1-405b": _model(_LLAMA31, 16384, 126, 128, 8, 53248),
    "llama3.2-1b": _model(_LLAMA32, 2048, 16, 32, 8, 8192),
    "llama3.2-3b": _model(_LLAMA32, 3072, 28, 24, 8, 8192),
    "olmo-1b": _model(_OLMO | {"tied": True}, 2048, 16, 16, 16, 8192),
    "olmo-7b": _model(_OLMO, 4096, 32, 32, 32, 11008),
    "olmo2-1b": _model(_OLMO2, 2048, 16, 16, 16, 8192),
    "olmo3-7b": _model(_OLMO3, 4096, 32, 32, 32, 11008),
    "mistral-7b": _model(_MISTRAL, 4096, 32, 32, 8, 14336),
    "ministral-8b": _model(_MINISTRAL, 4096, 36, 32, 8, 12288),
    "qwen2.5-7b": _model(_QWEN2, 3584, 28, 28, 4, 18944),
    "qwen3-8b": _model(_QWEN3, 4096, 36, 32, 8, 12288),
    "smollm3-3b": _model(_SMOLLM3, 2048, 36, 16, 4, 11008),
    "granite3.3-2b": _model(_GRANITE, 2048, 40, 32, 8, 8192),
    "llama4-scout": _model(_SCOUT, 5120, 48, 40, 8, 16384),
    "llama4-maverick": _model(_MAVERICK, 5120, 48, 40, 8, 16384),
    "olmoe-1b-7b": _model(_OLMOE, 2048, 16, 16, 16, 1024),
    "mixtral-8x7b": _model(_MIXTRAL, 4096, 32, 32, 8, 14336),
    "qwen3-30b-a3b": _model(_QWEN3_MOE, 2048, 48, 32, 4, 6144),
}
