"""Tells which format a folder is in."""

import contextlib
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

from jaxllama.checkpoint.readers import converted, huggingface, meta
from jaxllama.checkpoint.readers.base import GGUF_ADVICE
from jaxllama.errors import CheckpointError
from jaxllama.utils.files import read_json

CONFIG_FILES = ("config.json", "params.json")


def reader_for(folder: Path, names: Collection[str] | None = None) -> ModuleType:
    """The module that reads a folder, given its files' names if some are yet to be downloaded."""
    if names is None:
        names = [path.name for path in folder.iterdir()]
    has_hf_weights = huggingface.has_standard(names)
    has_shards = any(name.endswith(".pth") for name in names)
    if "consolidated.safetensors" in names and not (has_hf_weights or has_shards):
        raise CheckpointError(
            f"{folder} has only Mistral's own consolidated.safetensors, which is not supported. "
            "Download the same model's config.json and model*.safetensors files."
        )
    if "params.json" in names and not has_hf_weights and not _is_mistrals(folder, names):
        return meta
    if "config.json" in names:
        config = read_json(folder / "config.json", CheckpointError)
        return converted if "format_version" in config else huggingface
    raise not_a_model(str(folder), names)


def _is_mistrals(folder: Path, names: Collection[str]) -> bool:
    """Its releases have a params.json of their own beside config.json."""
    if "config.json" not in names:
        return False
    with contextlib.suppress(CheckpointError):  # Meta's reader has no use for this file
        config = read_json(folder / "config.json", CheckpointError)
        return config.get("model_type") in ("mistral", "ministral")
    return False


def not_a_model(where: str, names: Collection[str]) -> CheckpointError:
    """Says what a folder or repository with no config seems to hold."""
    if any(name.lower().endswith(".gguf") for name in names):
        return CheckpointError(f"{where} holds a GGUF file. {GGUF_ADVICE}")
    if "adapter_config.json" in names:
        return CheckpointError(f"{where} holds a LoRA adapter, not a model. Pass its base model.")
    return CheckpointError(
        f"{where} has neither config.json nor params.json. "
        "Pass the folder that holds one of them and the weights."
    )
