"""Writes the config and the safetensors files that transformers loads."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxllama.checkpoint import Checkpoint, LazyTensor, stored_bits
from jaxllama.checkpoint.formats import huggingface, transformers_config
from jaxllama.checkpoint.formats.config_file import ConfigFile
from jaxllama.checkpoint.formats.matching import stored_name
from jaxllama.checkpoint.formats.safetensors_file import DTYPES
from jaxllama.checkpoint.generation_config import GENERATION_CONFIG
from jaxllama.checkpoint.lazy import bits, row_blocks
from jaxllama.checkpoint.writing.sizes import in_groups, n_bytes
from jaxllama.config import ModelConfig, RopeScaling
from jaxllama.errors import SettingError
from jaxllama.files import write_json
from jaxllama.tokenizer import Tokenizer
from jaxllama.tokenizer.settings import plausible_ends

SHARD_BYTES = 5 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def describe(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> dict[str, dict[str, Any]]:
    """The config files by name. A model that transformers cannot express is refused."""
    if stored_bits(checkpoint):
        raise SettingError(
            f"{checkpoint.folder} is quantised, and --to=hf writes only float weights. "
            "Use --to=orbax, or convert the model's 16-bit release."
        )
    config = checkpoint.config
    family = "Llama" if config.norm == "rms" else "Olmo"
    values: dict[str, Any] = {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "hidden_size": config.dim,
        "intermediate_size": config.ffn_dim,
        "num_hidden_layers": config.n_layers,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.n_kv_heads,
        "head_dim": config.head_dim,
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.context_length,
        "hidden_act": "silu",
        "attention_bias": config.attention_bias,
        "tie_word_embeddings": config.tied,
        # These three are in the old spelling, which both transformers 4 and 5 read.
        "rope_theta": config.rope_theta,
        "rope_scaling": config.rope_scaling and _describe_scaling(config.rope_scaling),
        "torch_dtype": checkpoint.floats("embed.weight").dtype.name,
    }
    if family == "Llama":
        values |= {"rms_norm_eps": config.norm_eps, "mlp_bias": config.mlp_bias}
    else:
        values |= {"clip_qkv": config.clip_qkv}
    if lost := differences(config, transformers_config.parse_config(ConfigFile(values))):
        raise SettingError(
            f"transformers' {family} cannot express this model's {', '.join(lost)}. Use --to=orbax."
        )
    bos_id, own_ends = (tokenizer.bos_id, tokenizer.eos_ids) if tokenizer else (None, ())
    ends = list(dict.fromkeys((*plausible_ends(config.eos_ids, bos_id, own_ends), *own_ends)))
    tokens = {
        "bos_token_id": bos_id,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
    }
    return {GENERATION_CONFIG: tokens, "config.json": values | tokens}


def differences(config: ModelConfig, exported: ModelConfig) -> list[str]:
    """The fields that an export changed, but for those that only the tokenizer's files settle."""
    names = [f.name for f in dataclasses.fields(config) if f.name not in ("eos_ids", "n_tokens")]
    return [name for name in names if getattr(config, name) != getattr(exported, name)]


def write_weights(checkpoint: Checkpoint, folder: Path, advance: Callable[[int], object]) -> None:
    tensors = {
        stored_name(n, huggingface.MODULES): checkpoint.floats(n) for n in checkpoint.tensors
    }
    shards = in_groups(tensors, SHARD_BYTES)
    if len(shards) == 1:
        _write_safetensors(folder / "model.safetensors", tensors, advance)
        return
    weight_map: dict[str, str] = {}
    for i, shard in enumerate(shards, 1):
        name = f"model-{i:05}-of-{len(shards):05}.safetensors"
        _write_safetensors(folder / name, shard, advance)
        weight_map |= dict.fromkeys(shard, name)
    index = {"metadata": {"total_size": n_bytes(*tensors.values())}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)


def _describe_scaling(scaling: RopeScaling) -> dict[str, Any]:
    values = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind == "linear":
        return values
    keys = {
        "llama3": ("low_freq_factor", "high_freq_factor"),
        "yarn": ("beta_fast", "beta_slow", "truncate", "attention_factor"),
    }[scaling.kind]
    values["original_max_position_embeddings"] = scaling.original_context
    return values | {key: getattr(scaling, key) for key in keys}


def _write_safetensors(
    path: Path, tensors: Mapping[str, LazyTensor], advance: Callable[[int], object]
) -> None:
    """Streams the file block by block, where the library would need all of it in memory."""
    # With the widest dtype first, every tensor starts at a multiple of its item size.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        start, end = end, end + n_bytes(tensors[name])
        header[name] = {
            "dtype": _DTYPE_NAMES[tensors[name].dtype],
            "shape": tensors[name].shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in (tensors[name] for name in names):
            for index in row_blocks(tensor):
                advance(file.write(bits(tensor[index]).ravel().data))
