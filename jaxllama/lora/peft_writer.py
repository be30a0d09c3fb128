"""Writes an adapter as a folder that peft loads."""

import collections
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxllama.checkpoint.generation_config import GENERATION_CONFIG
from jaxllama.checkpoint.sources import hub_id
from jaxllama.checkpoint.writers.hf_writer import write_safetensors
from jaxllama.config import ModelConfig
from jaxllama.errors import SettingError
from jaxllama.lora import peft_reader
from jaxllama.lora.adapter import Adapter, matrices, peft_path
from jaxllama.lora.folder import CONFIG, PICKLED, WEIGHTS, holding_adapter, kept_settings, staged
from jaxllama.tokenizer import export_for_transformers
from jaxllama.utils.files import PathLike, write_json


def write_adapter(
    adapter: Adapter, config: ModelConfig, path: PathLike, base: str | None, overwrite: bool
) -> None:
    """`base` is the model's source. Other files in the folder stay."""
    folder = peft_reader.as_folder(path)
    tensors = {
        peft_reader.saved_key(config, name, name.rpartition(".")[0] in adapter.loras): tensor
        for name, tensor in adapter.saved.items()
    }
    for module, lora in adapter.loras.items():
        tensors |= zip(peft_reader.factor_keys(config, module), (lora.a, lora.b), strict=True)
    for key, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise SettingError(f"{key} holds NaN or infinity. Train with a lower learning rate.")
    sketch = None if adapter.sketch is None else adapter.sketch.ravel().tolist()
    notes = {"format_version": peft_reader.FORMAT_VERSION, "base": sketch}
    metadata: dict[str, Any] = {peft_reader.METADATA_KEY: json.dumps(notes)}
    try:
        if (folder / "config.json").exists() or (folder / "params.json").exists():
            raise SettingError(f"{folder} holds a model. Give the adapter a folder of its own.")
        old = holding_adapter(folder)
        if not overwrite and any((old / name).exists() for name in (WEIGHTS, PICKLED, CONFIG)):
            raise SettingError(f"{folder} holds an adapter. Pass overwrite=True to replace it.")
        with staged(folder) as new:
            write_safetensors(new / WEIGHTS, tensors, **metadata)
            # Not even a folder's own name, which peft would look up on the hub.
            write_json(new / CONFIG, _describe(adapter, config, hub_id(base) if base else None))
            _write_settings(adapter, new)
    except OSError as e:
        raise SettingError(
            f"Cannot write {folder}: {e.strerror}. Free some space, or choose another folder."
        ) from None


def check_no_file_is_lost(adapter: Adapter, folder: Path) -> None:
    """Refuses now what `write_adapter` would refuse after a long run."""
    with tempfile.TemporaryDirectory() as trial:
        _write_settings(adapter, Path(trial))
        kept_settings(folder, Path(trial))


def _write_settings(adapter: Adapter, folder: Path) -> None:
    if adapter.tokenizer:
        export_for_transformers(adapter.tokenizer, folder)
    if adapter.generation_config:
        write_json(folder / GENERATION_CONFIG, adapter.generation_config)


def _describe(adapter: Adapter, config: ModelConfig, base: str | None) -> dict[str, Any]:
    ranks = {peft_path(config, module): lora.rank for module, lora in adapter.loras.items()}
    # Scales are held in float32, whose noise would turn an alpha of 10 into 9.9999998.
    alphas = {
        peft_path(config, m): float(f"{x.scale * x.rank:.7g}") for m, x in adapter.loras.items()
    }
    alphas = {path: int(alpha) if alpha.is_integer() else alpha for path, alpha in alphas.items()}
    rank, alpha = (_commonest(values) for values in (ranks, alphas))
    left_out = {
        peft_path(config, m).rpartition(".")[2] for m in matrices(config) if m not in adapter.loras
    }
    targets = [path if (end := path.rpartition(".")[2]) in left_out else end for path in ranks]
    replaced = [name.removesuffix(".weight") for name in adapter.saved if name.endswith(".weight")]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": float(f"{adapter.dropout:.7g}"),
        "rank_pattern": {path: own for path, own in ranks.items() if own != rank},
        "alpha_pattern": {path: own for path, own in alphas.items() if own != alpha},
        "target_modules": list(dict.fromkeys(targets)),
        "modules_to_save": [peft_path(config, m) for m in replaced if m not in adapter.loras]
        or None,
        "bias": "all" if any(name.endswith(".bias") for name in adapter.saved) else "none",
        "inference_mode": True,
    }


def _commonest(values: Mapping[str, float]) -> float:
    return collections.Counter(values.values() or [8]).most_common(1)[0][0]
