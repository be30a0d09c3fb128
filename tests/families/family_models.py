"""For each family, the config.json of a small model with every switch on."""

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
BIASES = {"attention_bias": True, "mlp_bias": True}
WINDOW = {"sliding_window": 11}
SWITCHED = WINDOW | {"use_sliding_window": True}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.11,
    "logits_scaling": 1.7,
}
# Three devices divide neither. They split these experts by expert, and those of 80 rows by width.
NARROW = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40}

# Two stages hold layers 0 and 2 in one block, and layer 1 beside padding. Three devices leave one
# without heads, unless there is one KV head, which they then copy.
ROWS = {
    "mistral": WINDOW | {"head_dim": 24, "rope_theta": 500.0},
    "ministral": WINDOW | {"head_dim": 8, "layer_types": [FULL, SLIDING, SLIDING]},
    "qwen2": SWITCHED | {"max_window_layers": 1, "rope_scaling": YARN, "tie_word_embeddings": True},
    "qwen3": SWITCHED | {"max_window_layers": 2, "head_dim": 24, "attention_bias": True},
    "olmo2": {"num_key_value_heads": 1, "attention_bias": True, "rope_scaling": YARN},
    "olmo3": WINDOW
    | {
        "layer_types": [SLIDING, SLIDING, FULL],
        "rope_theta": 500.0,
        "rope_scaling": YARN,
        "attention_bias": True,
    },
    "smollm3": SWITCHED | BIASES | {"no_rope_layers": [1, 1, 0], "pad_token_id": None},
    "granite": BIASES | MULTIPLIERS,
    # Layer 0 is dense and has chunks, beside layer 2, which is sparse and has no RoPE.
    "llama4_text": {
        "head_dim": 24,
        "attention_bias": True,
        "attention_chunk_size": 12,
        "no_rope_layer_interval": 3,
        "floor_scale": 7,
        "attn_scale": 0.5,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 16.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 1.0,
            "original_max_position_embeddings": 32,
        },
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "moe_layers": [1, 2],
        "intermediate_size": 80,
        "intermediate_size_mlp": 96,
    },
    "olmoe": NARROW | {"clip_qkv": 1.5, "attention_bias": True},
    "mixtral": NARROW | WINDOW | {"head_dim": 24, "intermediate_size": 80, "num_local_experts": 4},
    "qwen3_moe": SWITCHED
    | {
        "head_dim": 24,
        "attention_bias": True,
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "moe_intermediate_size": 40,
        "mlp_only_layers": [2],
    },
    "granitemoe": NARROW | MULTIPLIERS | {"attention_bias": True, "tie_word_embeddings": True},
}
MIXTURES = ["llama4_text", "olmoe", "mixtral", "qwen3_moe", "granitemoe"]


def options(family):
    return {"model_type": family, "num_hidden_layers": 3, "rms_norm_eps": 1e-3} | ROWS[family]
