"""Reads a PEFT LoRA folder and checks it against a model, and writes one that peft loads."""

import collections
import json
import math
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
from jaxllama.lora.adapter import Adapter, LowRank, matrices, param_specs, peft_path
from jaxllama.lora.folder import CONFIG, PICKLED, WEIGHTS, current_folder, kept_settings, staged
from jaxllama.tokenizer import export_for_transformers
from jaxllama.utils.files import PathLike, as_path, is_path, write_json, writing

PREFIX = "base_model.model."
# peft ignores what we add to the safetensors header under this key.
METADATA_KEY, FORMAT_VERSION = "jaxllama", 1

# These are honoured, or change nothing once the tensors exist. Any other key must be off.
_UNDERSTOOD = """peft_type task_type r lora_alpha lora_dropout use_rslora rank_pattern alpha_pattern
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias
    init_lora_weights eva_config ensure_weight_tying fan_in_fan_out inference_mode auto_mapping
    base_model_name_or_path revision peft_version megatron_core qalora_group_size runtime_config"""
# The others, such as PiSSA and LoftQ, also rewrite the base.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def factor_keys(config: ModelConfig, module: str) -> tuple[str, str]:
    path = PREFIX + peft_path(config, module)
    if module == "embed":
        return f"{path}.lora_embedding_A", f"{path}.lora_embedding_B"
    return f"{path}.lora_A.weight", f"{path}.lora_B.weight"


def saved_key(config: ModelConfig, name: str, has_lora: bool) -> str:
    module, _, leaf = name.rpartition(".")
    return f"{PREFIX}{peft_path(config, module)}.{'base_layer.' * has_lora}{leaf}"


def as_folder(path: Any) -> Path:
    if not is_path(path):
        raise SettingError(f"Expected the path of an adapter's folder, got {path!r:.60}.")
    return as_path(path)


def read_adapter(path: PathLike, config: ModelConfig) -> Adapter:
    folder = current_folder(as_folder(path))
    if not os.path.isfile(folder / CONFIG):  # noqa: PTH113 (Path's raises on a name too long)
        if os.path.isfile(folder / "checkpoints" / "run.json"):  # noqa: PTH113
            raise CheckpointError(f"{folder} holds an unfinished run. Finish it with --resume.")
        raise CheckpointError(
            f"{folder} is not an adapter's folder: it has no {CONFIG}. Pass the folder that "
            "finetune or peft wrote; download one from the hub with `hf download`."
        )
    listing = manifest.find(folder)
    listing.check(listing.files)
    with read_config_file(folder / CONFIG) as config_file:
        _check_supported(config_file)
        paths = {module: peft_path(config, module) for module in matrices(config)}
        sizes = {module: _rank_and_scale(config_file, path) for module, path in paths.items()}
        dropout = config_file.values.get("lora_dropout", 0.0)
        if type(dropout) not in (int, float) or not 0 <= dropout < 1:
            raise CheckpointError(f"lora_dropout must be from 0 to below 1, got {dropout!r}.")
        in_blocks = [module for module in paths if module.startswith("blocks.")]
        expected = [module for module in in_blocks if _is_target(config_file, paths[module])]
        own_copies = _names(config_file, "modules_to_save")
    tensors, base_sample = _read_tensors(folder)
    if manifest.find(folder) != listing:  # the config could be the old one, and the tensors new
        raise CheckpointError(f"{folder} was replaced while it was being read. Load it again.")
    _unwrap(config, tensors)
    base = config_file.values.get("base_model_name_or_path")

    def misfit(problem: str) -> CheckpointError:
        return CheckpointError(
            f"{folder} is for another base, or is damaged: {problem}. Load the model that it was "
            f"trained on{f' ({base})' if base else ''}."
        )

    def take(key: str, shape: tuple[int, ...]) -> np.ndarray:
        if key not in tensors:
            raise misfit(f"it lacks {key}")
        if (tensor := tensors.pop(key)).shape != shape:
            raise misfit(f"{key} is {tensor.shape}, where this model and its config need {shape}")
        if "float" not in tensor.dtype.name or not np.isfinite(tensor).all():
            raise CheckpointError(f"{folder}: {key} must hold finite floats. Train it again.")
        return tensor

    rows = _vocab_size(config, tensors) or config.vocab_size
    widths, loras, saved = config.axis_sizes() | {"vocab": rows}, {}, {}
    for module, (outputs, inputs) in matrices(config).items():
        (a, b), (rank, scale) = factor_keys(config, module), sizes[module]
        if a in tensors or b in tensors or module in expected:
            first, second = take(a, (rank, widths[inputs])), take(b, (widths[outputs], rank))
            loras[module] = LowRank(first.astype(np.float32), second.astype(np.float32), scale)
    for name, spec in param_specs(config).items():
        if (key := saved_key(config, name, name.rpartition(".")[0] in loras)) in tensors:
            saved[name] = take(key, tuple(widths[axis] for axis in spec.axes))
    if tensors:
        raise misfit(f"this model has no place for {next(iter(tensors))}")
    if not (loras or saved):
        raise misfit("it holds no tensor")
    if config.tied:
        # Only `modules_to_save` makes a copy. peft loads anything else into the shared matrix.
        for one, other in (("unembed", "embed"), ("embed", "unembed")):
            copied = any(paths[one].endswith(name) for name in own_copies)
            if f"{one}.weight" in saved and (not copied or config_file.flag("ensure_weight_tying")):
                saved.setdefault(f"{other}.weight", saved[f"{one}.weight"])
    over_vocab = [name for name, spec in param_specs(config).items() if "vocab" in spec.axes]
    if rows != config.vocab_size and (lost := [name for name in over_vocab if name not in saved]):
        key = saved_key(config, lost[0], has_lora=False)
        # peft fills the gap with random rows, and so never gives the trained model back.
        raise CheckpointError(
            f"{folder} has a vocabulary of {rows} where the model has {config.vocab_size}, but "
            f"lacks {key} of that size. Load the model that it was "
            "trained on, or save it again with both embed_tokens and lm_head in modules_to_save."
        )
    return Adapter(loras, saved, dropout, base_sample, str(folder), folder)


def _unwrap(config: ModelConfig, tensors: dict[str, np.ndarray]) -> None:
    """peft stores a resized matrix of `modules_to_save` again under its wrapper's name, and the
    untrained one beside it."""
    for path in (PREFIX + peft_path(config, module) for module in ("embed", "unembed")):
        if (trained := tensors.pop(f"{path}.modules_to_save.weight", None)) is not None:
            tensors.setdefault(f"{path}.weight", trained)
            tensors.pop(f"{path}.original_module.weight", None)


def _vocab_size(config: ModelConfig, tensors: dict[str, np.ndarray]) -> int | None:
    """By the first tensor that has a row or a column for each token."""
    names = ("embed.weight", "unembed.weight")
    axes = {saved_key(config, name, has_lora): 0 for name in names for has_lora in (False, True)}
    axes |= {factor_keys(config, "embed")[0]: 1, factor_keys(config, "unembed")[1]: 0}
    found = (key for key in axes if key in tensors and tensors[key].ndim == 2)
    return next((tensors[key].shape[axes[key]] for key in found), None)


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


def _rank_and_scale(config_file: ConfigFile, path: str) -> tuple[int, float]:
    def file_for(key: str, patterns: str) -> ConfigFile:
        for pattern, value in config_file.section(patterns).values.items():
            if _matches(rf"(.*\.)?({pattern})", path, patterns):
                return ConfigFile({key: value})
        return config_file

    rank = file_for("r", "rank_pattern").size("r", 8)
    alpha = file_for("lora_alpha", "alpha_pattern").number("lora_alpha", 8)
    return rank, alpha / (math.sqrt(rank) if config_file.flag("use_rslora") else rank)


def _is_target(config_file: ConfigFile, path: str) -> bool:
    """Whether the config promises a block's module a LoRA. A shallower base's adapter lacks it."""

    def named(key: str) -> bool:
        if isinstance(pattern := config_file.values.get(key), str):
            return _matches(pattern, path, key)
        names = _names(config_file, key)
        return any(f".{path}".endswith(f".{name}") for name in names)

    return (
        "layers_to_transform" not in config_file
        and named("target_modules")
        and not named("exclude_modules")
        and not any(f".{n}." in f".{path}." for n in _names(config_file, "modules_to_save"))
    )


def _matches(pattern: str, path: str, key: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, path))
    except re.error as e:
        raise CheckpointError(f"{key} holds a broken regular expression ({e}). Mend it.") from None


def _names(config_file: ConfigFile, key: str) -> list[str]:
    names = config_file.values.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CheckpointError(f"{key} must be a list of names, got {names!r:.60}.")
    return names


def _read_tensors(folder: Path) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    path, pickled = folder / WEIGHTS, folder / PICKLED
    if not path.exists():
        if pickled.exists():
            return dict(read_pth(pickled)), None
        raise CheckpointError(f"{folder} has no {WEIGHTS} or {pickled.name}. Copy all its files.")
    tensors = read_safetensors(path)
    with safetensors.safe_open(path, "numpy") as file:
        ours = (file.metadata() or {}).get(METADATA_KEY)
    if ours is None:
        return tensors, None
    try:
        notes = json.loads(ours)
        if (version := notes["format_version"]) <= FORMAT_VERSION:
            return tensors, notes["base"] and np.array(notes["base"], np.float32)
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
    tensors = {
        saved_key(config, name, name.rpartition(".")[0] in adapter.loras): tensor
        for name, tensor in adapter.saved.items()
    }
    for module, lora in adapter.loras.items():
        tensors |= zip(factor_keys(config, module), (lora.a, lora.b), strict=True)
    for key, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise SettingError(f"{key} holds NaN or infinity. Train with a lower learning rate.")
    base_sample = None if adapter.base_sample is None else adapter.base_sample.ravel().tolist()
    notes = {"format_version": FORMAT_VERSION, "base": base_sample}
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
            write_json(new / CONFIG, _describe(adapter, config, hub_id(base) if base else None))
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


def _describe(adapter: Adapter, config: ModelConfig, base: str | None) -> dict[str, Any]:
    ranks = {peft_path(config, module): lora.rank for module, lora in adapter.loras.items()}
    # Scales are held in float32, whose noise would turn an alpha of 10 into 9.9999998.
    alphas = {
        peft_path(config, m): float(f"{x.scale * x.rank:.7g}") for m, x in adapter.loras.items()
    }
    alphas = {path: int(alpha) if alpha.is_integer() else alpha for path, alpha in alphas.items()}
    rank, alpha = (_most_common(values) for values in (ranks, alphas))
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


def _most_common(values: Mapping[str, float]) -> float:
    return collections.Counter(values.values() or [8]).most_common(1)[0][0]
