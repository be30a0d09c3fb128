"""For each family, the config.json of a small model with every switch on."""

FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
BIASES = {"attention_bias": True, "mlp_bias": True}
WINDOW = {"sliding_window": 11}
SWITCHED = WINDOW | {"use_sliding_window": True}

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
    "granite": BIASES
    | {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.11,
        "logits_scaling": 1.7,
    },
}


def options(family):
    return {"model_type": family, "num_hidden_layers": 3, "rms_norm_eps": 1e-3} | ROWS[family]
