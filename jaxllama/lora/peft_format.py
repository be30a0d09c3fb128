"""Reads a PEFT LoRA folder and checks it against a model, and writes one that peft loads."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from jaxllama.checkpoint import manifest
from jaxllama.checkpoint.config_file import GENERATION_CONFIG, ConfigFile, read_config_file
from jaxllama.checkpoint.readers import find_reader
from jaxllama.checkpoint.readers.pth import read_pth
from jaxllama.checkpoint.readers.safetensors_file import read_safetensors
from jaxllama.checkpoint.sources import hub_id
from jaxllama.checkpoint.writers.hf_writer import write_safetensors
from jaxllama.config import ModelConfig
from jaxllama.errors import CheckpointError, SettingError
from jaxllama.lora.adapter import Adapter
from jaxllama.lora.folder import CONFIG, PICKLED, WEIGHTS, current_folder, kept_settings, staged
from jaxllama.lora.peft_layout import (
    Names,
    reorder_rows,
)
from jaxllama.lora.peft_reader import TensorReader
from jaxllama.lora.peft_writer import describe, peft_targets
from jaxllama.tokenizer import export_for_transformers
from jaxllama.utils.files import PathLike, as_path, is_path, write_json, writing

# peft ignores what we add to the safetensors header under this key.
METADATA_KEY, FORMAT_VERSION = "jaxllama", 1

# These are honoured, or change nothing once the tensors exist. Any other key must be off.
_UNDERSTOOD = """peft_type task_type r lora_alpha lora_dropout use_rslora rank_pattern alpha_pattern
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias
    init_lora_weights eva_config ensure_weight_tying fan_in_fan_out inference_mode auto_mapping
    base_model_name_or_path revision peft_version megatron_core qalora_group_size runtime_config
    target_parameters"""
# The others, such as PiSSA and LoftQ, also rewrite the base.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class _Notes(NamedTuple):
    """What we add to the safetensors header."""

    base_sample: np.ndarray | None = None
    dropout: float = 0.0  # where the config cannot state it
    gate_ranks: Mapping[str, int] = {}  # by the gate's module; see `Fused`


def as_folder(path: Any) -> Path:
    if not is_path(path):
        raise SettingError(f"Expected the path of an adapter's folder, got {path!r:.60}.")
    return as_path(path)


def read_adapter(path: PathLike, config: ModelConfig) -> Adapter:
    folder = current_folder(as_folder(path))
    if not os.path.isfile(folder / CONFIG):  # noqa: PTH113 (Path's raises on a name too long)
        if os.path.isfile(folder / "checkpoints" / "run.json"):  # noqa: PTH113
            if find_reader(folder):
                raise CheckpointError(f"{folder} holds a whole model. Pass it as the model.")
            raise CheckpointError(f"{folder} holds an unfinished run. Finish it with --resume.")
        raise CheckpointError(
            f"{folder} is not an adapter's folder: it has no {CONFIG}. Pass the folder that "
            "finetune or peft wrote; download one from the hub with `hf download`."
        )
    listing = manifest.find(folder)
    listing.check(listing.files)
    with read_config_file(folder / CONFIG) as config_file:
        _check_supported(config_file)
        dropout = config_file.values.get("lora_dropout", 0.0)
        if type(dropout) not in (int, float) or not 0 <= dropout < 1:
            raise CheckpointError(f"lora_dropout must be from 0 to below 1, got {dropout!r}.")
    tensors, notes = _read_tensors(folder)
    if manifest.find(folder) != listing:  # the config could be the old one, and the tensors new
        raise CheckpointError(f"{folder} was replaced while it was being read. Load it again.")
    loras, saved = TensorReader(folder, config_file, config, tensors).read(notes.gate_ranks)
    dropout = dropout or notes.dropout
    adapter = Adapter(loras, saved, dropout, notes.base_sample, str(folder), folder)
    return reorder_rows(adapter, config, to_peft=False)


def _check_supported(config_file: ConfigFile) -> None:
    values = config_file.values
    plain: dict[str, Any] = {
        "peft_type": ("LORA",),
        "task_type": ("CAUSAL_LM",),
        "init_lora_weights": _PLAIN_INITS,
    }
    unknown: dict[str, Any] = {key: (False, [], {}) for key in values.keys() - _UNDERSTOOD.split()}
    for key, supported in (plain | dict(sorted(unknown.items()))).items():
        if values.get(key, supported[0]) not in supported:
            raise CheckpointError(
                f"{key} is {json.dumps(values[key]):.60}, which is not supported. Use a plain "
                "LoRA adapter, or merge this one with peft and load the merged model."
            )


def _read_tensors(folder: Path) -> tuple[dict[str, np.ndarray], _Notes]:
    path, pickled = folder / WEIGHTS, folder / PICKLED
    if not path.exists():
        if pickled.exists():
            return dict(read_pth(pickled)), _Notes()
        raise CheckpointError(f"{folder} has no {WEIGHTS} or {pickled.name}. Copy all its files.")
    tensors = read_safetensors(path)
    with safetensors.safe_open(path, "numpy") as file:
        ours = (file.metadata() or {}).get(METADATA_KEY)
    if ours is None:
        return tensors, _Notes()
    try:
        notes = json.loads(ours)
        if (version := notes["format_version"]) <= FORMAT_VERSION:
            base_sample = notes["base"] and np.array(notes["base"], np.float32)
            gate_ranks = {key: int(x) for key, x in dict(notes.get("gate_ranks", {})).items()}
            if not 0 <= (dropout := float(notes.get("dropout", 0))) < 1:
                raise ValueError(dropout)
            return tensors, _Notes(base_sample, dropout, gate_ranks)
    except (ValueError, TypeError, KeyError):
        raise CheckpointError(f"{path} has damaged metadata. Copy it again.") from None
    raise CheckpointError(
        f"{path} has format_version {version}, and this jaxllama reads up to {FORMAT_VERSION}. "
        "Upgrade jaxllama."
    )


def write_adapter(
    adapter: Adapter, config: ModelConfig, path: PathLike, base: str | None, overwrite: bool
) -> None:
    """`base` is the model's source. Other files in the folder stay."""
    folder = as_folder(path)
    adapter, names = reorder_rows(adapter, config, to_peft=True), Names.of(config)
    targets, gate_ranks = peft_targets(adapter, names)
    tensors = {
        names.saved_key(name, name.rpartition(".")[0] in adapter.loras): tensor
        for name, tensor in adapter.saved.items()
    }
    for target in targets:
        tensors |= target.tensors
    for key, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise SettingError(f"{key} holds NaN or infinity. Train with a lower learning rate.")
    base_sample = None if adapter.base_sample is None else adapter.base_sample.ravel().tolist()
    notes: dict[str, Any] = {"format_version": FORMAT_VERSION, "base": base_sample}
    if any(target.is_parameter for target in targets):
        notes |= {"dropout": float(f"{adapter.dropout:.7g}"), "gate_ranks": gate_ranks}
    metadata: dict[str, Any] = {METADATA_KEY: json.dumps(notes)}
    with writing(folder):
        if folder.is_dir() and find_reader(folder):
            raise SettingError(f"{folder} holds a model. Give the adapter a folder of its own.")
        old = current_folder(folder)
        if not overwrite and any((old / name).exists() for name in (WEIGHTS, PICKLED, CONFIG)):
            raise SettingError(f"{folder} holds an adapter. Pass overwrite=True to replace it.")
        with staged(folder) as new:
            write_safetensors(new / WEIGHTS, tensors, **metadata)
            # Not even a folder's own name, which peft would look up on the hub.
            source = hub_id(base) if base else None
            write_json(new / CONFIG, describe(adapter, names, targets, source))
            _write_settings(adapter, new)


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
