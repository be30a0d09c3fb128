"""Reads the folder that the converter writes.

Its weights are Orbax checkpoints of uncompressed Zarr arrays. They are read with TensorStore, on
which Orbax is built: that reads a block alone, and spares the time that importing Orbax takes.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jaxllama.checkpoint import matching
from jaxllama.checkpoint.base import Checkpoint
from jaxllama.checkpoint.settings import read_settings
from jaxllama.config import ModelConfig, RopeScaling
from jaxllama.errors import CheckpointError

FORMAT_VERSION = 1
WEIGHTS = "weights"
MANIFEST = "manifest.json"
_ADVICE = "Copy the folder again, or convert the model again."


class _StoredTensor:
    def __init__(self, path: Path) -> None:
        import tensorstore

        self._path = path
        spec = {
            "driver": "zarr",
            "kvstore": {"driver": "file", "path": str(path.resolve())},
            "fill_missing_data_reads": False,  # or a lost chunk would read as zeros
        }
        try:
            self._store = tensorstore.open(spec, read=True).result()
        except ValueError as e:
            raise self._unreadable(e) from None
        self.shape: tuple[int, ...] = self._store.shape
        self.dtype: np.dtype = self._store.dtype.numpy_dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        # TensorStore refuses the bounds that NumPy clips.
        ranges = (range(n)[part] for n, part in zip(self.shape, index, strict=True))
        clipped = tuple(slice(r.start, r.start + len(r)) for r in ranges)
        try:
            return self._store[clipped].read().result()
        except ValueError as e:
            raise self._unreadable(e) from None

    def _unreadable(self, error: ValueError) -> CheckpointError:
        cause = str(error).partition(" [")[0]
        return CheckpointError(f"{self._path} is damaged ({cause}). {_ADVICE}")


def describe(config: ModelConfig) -> dict[str, Any]:
    """The contents of config.json."""
    return {"format_version": FORMAT_VERSION, "model": dataclasses.asdict(config)}


def read_config(folder: Path) -> ModelConfig:
    with read_settings(folder / "config.json") as settings:
        version = settings.size("format_version")
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"format_version is {version}, and this jaxllama reads up to {FORMAT_VERSION}. "
                "Upgrade jaxllama, or convert the model again."
            )
        model = settings.section("model")
        fields = model.values | {"eos_ids": model.token_ids("eos_ids")}
        try:
            if "rope_scaling" in model:
                fields["rope_scaling"] = RopeScaling(**model.section("rope_scaling").values)
            return ModelConfig(**fields)
        except TypeError as e:  # an unknown or missing field
            raise CheckpointError(f"{e}. {_ADVICE}") from None


def open_folder(folder: Path) -> Checkpoint:
    config = read_config(folder)
    arrays = [path.parent for path in _checked_files(folder) if path.name == ".zarray"]
    tensors = {path.name: _StoredTensor(path) for path in arrays}
    shapes = config.tensor_shapes()
    matching.check_tensors(folder, tensors, shapes)
    return Checkpoint(config, {name: tensors[name] for name in shapes}, folder)


def file_sizes(folder: Path) -> dict[str, int]:
    """The files that the converter wrote, by their paths within the folder."""
    with read_settings(folder / MANIFEST) as manifest:
        sizes = manifest.section("files").values
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in sizes):
            raise CheckpointError(f"it names a file outside its folder. {_ADVICE}")
    return sizes


def _checked_files(folder: Path) -> list[Path]:
    sizes = file_sizes(folder)
    for name, size in sizes.items():
        path = folder / name
        if not path.is_file():
            raise CheckpointError(f"{path} is missing. {_ADVICE}")
        # The other files, such as the chat template, may be edited.
        if name.startswith(f"{WEIGHTS}/") and path.stat().st_size != size:
            raise CheckpointError(
                f"{path} is truncated or damaged: it has {path.stat().st_size} bytes in place of "
                f"{size}. {_ADVICE}"
            )
    return [folder / name for name in sizes]
