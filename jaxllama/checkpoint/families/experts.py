"""How each family's config.json describes its experts, and says which layers have them."""

from collections.abc import Collection

from jaxllama.checkpoint.config_file import ConfigFile, show
from jaxllama.checkpoint.families.family import Setting, Values
from jaxllama.config import ModelConfig, MoE
from jaxllama.errors import CheckpointError

COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_TOP_K = "num_experts_per_tok"
# The keys of other mixtures, each with the value that changes nothing.
_NEUTRAL = {
    "topk_method": "greedy",
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1,
    "swiglu_limit": None,
    "n_shared_experts": 0,
    "num_shared_experts": 0,
    "shared_intermediate_size": 0,
    "shared_expert_intermediate_size": 0,
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
    "decoder_sparse_step": 1,
    "interleave_moe_layer_step": 1,
    "mlp_only_layers": None,
}


def _read_mixtral(file: ConfigFile, config: ModelConfig) -> Values:
    """Granite's too: its softmax over the chosen logits is the same as renormalising."""
    moe = MoE(**_counts(file, 8, 2), ffn_dim=config.ffn_dim, routing="renormalized")
    return {"moe": moe}


def _read_olmoe(file: ConfigFile, config: ModelConfig) -> Values:
    return {"moe": MoE(**_counts(file, 64, 8), **_softmax(file), ffn_dim=config.ffn_dim)}


def _read_qwen3(file: ConfigFile, config: ModelConfig) -> Values:
    step, listed = file.size("decoder_sparse_step", 1), _layer_numbers(file, "mlp_only_layers")
    dense = tuple(i for i in range(config.n_layers) if (i + 1) % step or i in listed)
    if len(dense) == config.n_layers or _count(file, 128) == 0:
        return {}
    width = file.size("moe_intermediate_size", 768)
    return {
        "moe": MoE(**_counts(file, 128, 8), **_softmax(file), ffn_dim=width, dense_layers=dense)
    }


def _read_llama4(file: ConfigFile, config: ModelConfig) -> Values:
    """Here intermediate_size is an expert's width, and the dense layers have a key of their own."""
    if "moe_layers" in file:
        sparse = _layer_numbers(file, "moe_layers")
    else:
        step = file.size("interleave_moe_layer_step", 1)
        sparse = range(step - 1, config.n_layers, step)
    dense = tuple(i for i in range(config.n_layers) if i not in sparse)
    fields: Values = {"ffn_dim": file.size("intermediate_size_mlp", 16384)}
    if len(dense) < config.n_layers:
        fields["moe"] = MoE(
            **_counts(file, 16, 1),
            ffn_dim=config.ffn_dim,
            routing="sigmoid",
            shared_ffn_dim=config.ffn_dim,
            dense_layers=dense,
        )
    return fields


def _count(file: ConfigFile, default: int) -> int:
    """transformers reads it under several names, and its releases differ in which they write."""
    stated = {key: file.size(key, smallest=0) for key in COUNT_KEYS if key in file}
    if len(set(stated.values())) > 1:
        both = " and ".join(f"{key} ({count})" for key, count in stated.items())
        raise CheckpointError(f"{both} disagree. Remove the wrong one.")
    return next(iter(stated.values()), default)


def _counts(file: ConfigFile, default_count: int, default_top_k: int) -> Values:
    count, top_k = _count(file, default_count), file.size(_TOP_K, default_top_k)
    if top_k > count:
        raise CheckpointError(
            f"{_TOP_K} is {top_k}, but a layer has only {count} experts. Correct the one that is "
            "wrong, or download the file again."
        )
    return {"n_experts": count, "top_k": top_k}


def _softmax(file: ConfigFile) -> Values:
    return {"routing": "renormalized" if file.flag("norm_topk_prob") else "softmax"}


def _layer_numbers(file: ConfigFile, key: str) -> Collection[int]:
    """They may go past the last layer, as in a model whose later layers were cut off."""
    numbers = file.values.get(key, [])
    if not isinstance(numbers, list) or any(type(i) is not int or i < 0 for i in numbers):
        raise CheckpointError(f"{key} must be a list of layers, from 0, got {show(numbers)}.")
    return set(numbers)


def neutral_keys(moe: MoE) -> Values:
    """Keys that some mixtures read, each with the value that means what `moe` does anyway."""
    shared = {"n_shared_experts": 1, "num_shared_experts": 1} if moe.shared_ffn_dim else {}
    scoring = "sigmoid" if moe.routing == "sigmoid" else "softmax"
    routing = {"scoring_func": scoring, "norm_topk_prob": moe.routing == "renormalized"}
    return _NEUTRAL | shared | routing


def _write_counts(config: ModelConfig, key: str = "num_local_experts") -> Values:
    return {key: config.moe.n_experts, _TOP_K: config.moe.top_k} if config.moe else {}


def _write_olmoe(config: ModelConfig) -> Values:
    renormalized = config.moe is not None and config.moe.routing == "renormalized"
    return _write_counts(config, "num_experts") | {"norm_topk_prob": renormalized}


def _write_qwen3(config: ModelConfig) -> Values:
    return _write_olmoe(config) | {
        "moe_intermediate_size": (config.moe or config).ffn_dim,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [i for i in range(config.n_layers) if not config.is_sparse(i)],
    }


def _write_llama4(config: ModelConfig) -> Values:
    """With the step too, for programs that do not read `moe_layers`."""
    sparse = [i for i in range(config.n_layers) if config.is_sparse(i)]
    return _write_counts(config) | {
        "intermediate_size": (config.moe or config).ffn_dim,
        "intermediate_size_mlp": config.ffn_dim,
        "moe_layers": sparse,
        "interleave_moe_layer_step": min(sparse, default=config.n_layers) + 1,
    }


_KEYS = (*COUNT_KEYS[:2], _TOP_K)
MIXTRAL = Setting(_KEYS, _read_mixtral, _write_counts)
OLMOE = Setting((*_KEYS, "norm_topk_prob"), _read_olmoe, _write_olmoe)
QWEN3 = Setting(
    (*OLMOE.keys, "moe_intermediate_size", "decoder_sparse_step", "mlp_only_layers"),
    _read_qwen3,
    _write_qwen3,
)
LLAMA4 = Setting(
    (*_KEYS, "intermediate_size_mlp", "moe_layers", "interleave_moe_layer_step"),
    _read_llama4,
    _write_llama4,
)
