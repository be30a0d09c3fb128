"""Reads the folder that the converter writes.

Its weights are Orbax checkpoints in which each tensor is a Zarr array of one uncompressed chunk.
Mapping those files reads any block alone, and spares the seconds that importing Orbax takes.
"""

import dataclasses
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxllama.checkpoint import manifest, matching
from jaxllama.checkpoint.base import Checkpoint
from jaxllama.checkpoint.config_file import ConfigFile, read_config_file
from jaxllama.checkpoint.families import FAMILIES
from jaxllama.checkpoint.readers import packed
from jaxllama.config import Layer, ModelConfig, Rope, RopeScaling
from jaxllama.errors import CheckpointError

WEIGHTS = "weights"
MANIFEST = manifest.NAME
_DTYPES: dict[str, np.dtype] = {n: np.dtype(n) for n in ("<f2", "<f4", "<f8", "|i1", "|u1", "<i4")}
_DTYPES["bfloat16"] = np.dtype(ml_dtypes.bfloat16)

FORMAT_VERSION = 2
_NEW_IN_2 = (
    "family",
    "norm_after",
    "qk_norm",
    "qkv_bias",
    "embed_scale",
    "branch_scale",
    "attention_scale",
    "layer_pattern",
)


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


def open_folder(folder: Path) -> Checkpoint:
    config = read_config(folder)
    _check_present(folder / MANIFEST)
    listing = manifest.read(folder)
    for name in listing.files:
        _check_present(folder / name)
    # A chunk, such as 0.0, is checked as it is read.
    listing.check(name for name in listing.files if not name.endswith(("/0", "/0.0")))
    arrays = [Path(name).parent for name in listing.files if name.endswith("/.zarray")]
    stored = {name.name: _StoredTensor(listing, name) for name in arrays}
    shapes = config.tensor_shapes()
    tensors = packed.unflatten(folder, stored, config.param_specs())
    matching.check_tensors(folder, tensors, shapes)
    return Checkpoint(config, {name: tensors[name] for name in shapes}, folder)


def listed_files(folder: Path) -> list[str]:
    """The files that the converter wrote, by their paths within the folder."""
    return manifest.read(folder).files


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


def describe(config: ModelConfig) -> dict[str, Any]:
    """In the oldest version that holds the model, so that older releases open what they can run."""
    fields = dataclasses.asdict(config)
    first = {name: value for name, value in fields.items() if name not in _NEW_IN_2}
    if _parse(ConfigFile(first | {"eos_ids": list(config.eos_ids)}), version=1) == config:
        return {"format_version": 1, "model": first}
    return {"format_version": 2, "model": fields}


def read_config(folder: Path) -> ModelConfig:
    with read_config_file(folder / "config.json") as config_file:
        version = config_file.size("format_version")
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"format_version is {version}, and this jaxllama reads up to {FORMAT_VERSION}. "
                "Upgrade jaxllama, or convert the model again."
            )
        try:
            return _parse(config_file.section("model"), version)
        except TypeError as e:  # an unknown or missing field
            raise CheckpointError(f"{e}. {manifest.ADVICE}") from None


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
