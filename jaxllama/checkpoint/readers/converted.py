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
from jaxllama.checkpoint.lazy import Index, Lazy
from jaxllama.checkpoint.readers import packed
from jaxllama.checkpoint.readers.base import Reader
from jaxllama.config import Layer, ModelConfig, MoE, QueryScaling, Rope, RopeScaling
from jaxllama.errors import CheckpointError
from jaxllama.utils.files import reading

WEIGHTS = "weights"
_DTYPES: dict[str, np.dtype] = {n: np.dtype(n) for n in ("<f2", "<f4", "<f8", "|i1", "|u1", "<i4")}
_DTYPES["bfloat16"] = np.dtype(ml_dtypes.bfloat16)

FORMAT_VERSION = 3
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
        _check_file(folder / manifest.NAME)
        listing = manifest.read(folder)
        for name in listing.files:
            _check_file(folder / name)
        # A chunk, such as 0.0 or 0.0.0, is checked as it is read.
        listing.check(name for name in listing.files if not _CHUNK.fullmatch(Path(name).name))
        arrays = [Path(name).parent for name in listing.files if name.endswith("/.zarray")]
        stored = {name.name: _stored_tensor(listing, name) for name in arrays}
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


def _stored_tensor(listing: manifest.Manifest, name: Path) -> Lazy:
    with read_config_file(listing.folder / name / ".zarray") as array:
        shape, dtype = array.values.get("shape"), _DTYPES.get(str(array.values.get("dtype")))
        if dtype is None or not isinstance(shape, list) or any(type(n) is not int for n in shape):
            raise CheckpointError(f"shape or dtype is malformed. {manifest.ADVICE}")
        array.require("chunks", shape)
        array.require("order", "C")
        array.require("compressor", None)
        array.require("filters", None)
    chunk = name / ".".join("0" * len(shape))
    path, size = listing.folder / chunk, math.prod(shape) * dtype.itemsize
    _check_file(path, size)
    blocks = listing.blocks_of(chunk.as_posix())

    def read(index: Index) -> np.ndarray:
        _check_file(path, size)
        # Mapped anew for each read: a map holds a file open, and a model can have over a thousand.
        with reading(path, manifest.ADVICE, CheckpointError):
            file = np.asarray(np.memmap(path, np.uint8, "r"))
        view = file.view(dtype).reshape(shape)[index]
        return blocks.checked(view, file) if blocks else view

    return Lazy(tuple(shape), dtype, read)


def _check_file(path: Path, size: int | None = None) -> None:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. {manifest.ADVICE}")
    if size not in (None, found := path.stat().st_size):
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
    if "query_scaling" in model:
        fields["query_scaling"] = QueryScaling(**model.section("query_scaling").values)
    if "moe" in model:
        moe = dict(model.section("moe").values)
        fields["moe"] = MoE(dense_layers=tuple(moe.pop("dense_layers", ())), **moe)
    return ModelConfig(**fields)


def _layer(rope: Any = "model", **others: Any) -> Layer:
    if isinstance(rope, dict):
        fields: dict[str, Any] = rope | {"scaling": _scaling(ConfigFile(rope), "scaling")}
        rope = Rope(**fields)
    return Layer(rope=rope, **others)


def _scaling(owner: ConfigFile, key: str) -> RopeScaling | None:
    return RopeScaling(**owner.section(key).values) if key in owner else None
