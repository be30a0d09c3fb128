"""Tells which format a folder is in."""

from collections.abc import Collection
from pathlib import Path
from types import ModuleType

from jaxllama.checkpoint.formats import converted, huggingface, meta, weight_files
from jaxllama.checkpoint.formats.mapped import GGUF_ADVICE
from jaxllama.errors import CheckpointError
from jaxllama.files import read_json

CONFIG_FILES = ("config.json", "params.json")


def reader_for(folder: Path, names: Collection[str] | None = None) -> ModuleType:
    """The module that reads a folder, given its files' names if some are yet to be downloaded."""
    if names is None:
        names = [path.name for path in folder.iterdir()]
    has_hf_weights = "config.json" in names and any(name in names for name in weight_files.STANDARD)
    if "params.json" in names and not has_hf_weights:
        return meta
    if "config.json" in names:
        config = read_json(folder / "config.json", CheckpointError)
        return converted if "format_version" in config else huggingface
    raise not_a_model(str(folder), names)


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
