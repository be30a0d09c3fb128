"""Reads the folder that the converter writes.

Its weights are Orbax checkpoints in which each tensor is a Zarr array of one uncompressed chunk.
Mapping those files reads any block alone, and spares the seconds that importing Orbax takes.
"""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxllama.checkpoint import manifest, matching
from jaxllama.checkpoint.base import Checkpoint, Formats
from jaxllama.checkpoint.config_file import ConfigFile, read_config_file
from jaxllama.checkpoint.families import FAMILIES
from jaxllama.checkpoint.readers import packed
from jaxllama.checkpoint.readers.base import Reader
from jaxllama.config import Layer, ModelConfig, Rope, RopeScaling
from jaxllama.errors import CheckpointError

WEIGHTS = "weights"
_DTYPES: dict[str, np.dtype] = {n: np.dtype(n) for n in ("<f2", "<f4", "<f8", "|i1", "|u1", "<i4")}
_DTYPES["bfloat16"] = np.dtype(ml_dtypes.bfloat16)

FORMAT_VERSION = 2
_CHUNK = re.compile(r"0(\.0)*")


class ConvertedReader(Reader):
    config_pattern = "config.json"

    def matches(self) -> bool:
        return "format_version" in self.peek("config.json")

    def read_config(self) -> ModelConfig:
        with read_config_file(self.folder / "config.json") as config_file:
            version = config_file.format_version(FORMAT_VERSION, "convert the model again")
            try:
                return _parse(config_file.section("model"), version)
            except TypeError as e:  # an unknown or missing field
                raise CheckpointError(f"{e}. {manifest.ADVICE}") from None

    def open(self) -> Checkpoint:
        folder, config = self.folder, self.read_config()
        _check_present(folder / manifest.NAME)
        listing = manifest.read(folder)
        for name in listing.files:
            _check_present(folder / name)
        # A chunk, such as 0.0, is checked as it is read.
        listing.check(name for name in listing.files if not _CHUNK.fullmatch(Path(name).name))
        arrays = [Path(name).parent for name in listing.files if name.endswith("/.zarray")]
        stored = {name.name: _StoredTensor(listing, name) for name in arrays}
        shapes = config.tensor_shapes()
        tensors = packed.unflatten(folder, stored, config.param_specs())
        matching.check_tensors(folder, tensors, shapes)
        return Checkpoint(config, {name: tensors[name] for name in shapes}, folder)

    def stored_formats(self) -> Formats:
        if manifest.NAME not in self.names:
            raise CheckpointError(
                f"Only the weights' files say whether {self.folder} is quantised, and they are not "
                "here. Download it, or plan the model that it was converted from."
            )
        return super().stored_formats()

    def weight_files(self) -> list[str]:
        self.read_config()
        return manifest.read(self.fetch(manifest.NAME).parent).files


def describe(config: ModelConfig) -> dict[str, Any]:
    """The contents of a converted folder's config.json."""
    return {"format_version": FORMAT_VERSION, "model": dataclasses.asdict(config)}


class _StoredTensor:
    """Mapped anew for each read: a map holds a file open, and a model can have over a thousand."""

    def __init__(self, listing: manifest.Manifest, name: Path) -> None:
        folder = listing.folder / name
        with read_config_file(folder / ".zarray") as array:
            shape = array.values.get("shape")
            if not isinstance(shape, list) or any(type(n) is not int for n in shape):
                raise CheckpointError(f"shape is malformed. {manifest.ADVICE}")
            array.require("chunks", shape)
            array.require("order", "C")
            array.require("compressor", None)
            array.require("filters", None)
            if (dtype := str(array.values.get("dtype"))) not in _DTYPES:
                raise CheckpointError(f"dtype is malformed. {manifest.ADVICE}")
        self.shape: tuple[int, ...] = tuple(shape)
        self.dtype = _DTYPES[dtype]
        self._path = folder / ".".join("0" * len(shape))
        self._size = math.prod(shape) * self.dtype.itemsize
        _check_size(self._path, self._size)
        self._blocks = listing.blocks_of((name / self._path.name).as_posix())

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        _check_size(self._path, self._size)
        file = np.asarray(np.memmap(self._path, np.uint8, "r"))
        view = file.view(self.dtype).reshape(self.shape)[index]
        return self._blocks.checked(view, file) if self._blocks else view


def _check_present(path: Path) -> None:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. {manifest.ADVICE}")


def _check_size(path: Path, size: int) -> None:
    _check_present(path)
    if (found := path.stat().st_size) != size:
        raise CheckpointError(
            f"{path} is truncated or damaged: it has {found:,} bytes, not {size:,}. "
            f"{manifest.ADVICE}"
        )


def _parse(model: ConfigFile, version: int) -> ModelConfig:
    fields: dict[str, Any] = model.values | {"eos_ids": model.token_ids("eos_ids")}
    if version == 1:  # which had two families, and only OLMo had LayerNorm
        fields.setdefault("family", "olmo" if fields.get("norm") == "layer" else "llama")
    if str(family := fields.get("family")) not in FAMILIES:
        raise CheckpointError(
            f"family is {family!r:.60}, and this jaxllama knows {', '.join(FAMILIES)}. "
            "Upgrade jaxllama, or convert the model again."
        )
    if "layer_pattern" in model:
        fields["layer_pattern"] = tuple(_layer(**layer) for layer in fields["layer_pattern"])
    fields["rope_scaling"] = _scaling(model, "rope_scaling")
    return ModelConfig(**fields)


def _layer(rope: Any = "model", **others: Any) -> Layer:
    if isinstance(rope, dict):
        fields: dict[str, Any] = rope | {"scaling": _scaling(ConfigFile(rope), "scaling")}
        rope = Rope(**fields)
    return Layer(rope=rope, **others)


def _scaling(owner: ConfigFile, key: str) -> RopeScaling | None:
    return RopeScaling(**owner.section(key).values) if key in owner else None
