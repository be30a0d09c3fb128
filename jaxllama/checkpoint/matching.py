"""Matches the tensors in a checkpoint's files with those that its config calls for."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from jaxllama.checkpoint.base import Checkpoint, LazyTensor
from jaxllama.checkpoint.lazy import identical
from jaxllama.config import ModelConfig
from jaxllama.errors import CheckpointError

_FLOATS = ("bfloat16", "float16", "float32", "float64")
_ADVICE = "Check that the config and all the weight files come from one model."


def stored_name(name: str, modules: Mapping[str, str]) -> str:
    """A tensor's name in a format, from a table of modules in which {} is the block's number."""
    module, _, leaf = name.rpartition(".")
    block = re.findall(r"\d+", module)
    return ".".join([modules[re.sub(r"\d+", "{}", module)].format(*block), leaf])


def without_rope_tables(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Drops the frequencies that some files store, which the original code computes again too."""
    tables = ("rope.freqs", "rotary_emb.inv_freq")
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(tables)}


def check_tensors(
    where: Path, found: Mapping[str, LazyTensor], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Refuses a tensor that is quantised, missing, extra or misshapen, by its name in the file."""
    for name, tensor in found.items():
        if tensor.dtype.name not in _FLOATS:
            raise CheckpointError(
                f"{where} stores {name} as {tensor.dtype.name}. Quantised checkpoints are not "
                "supported: use the model's 16-bit release."
            )
    if missing := [name for name in shapes if name not in found]:
        raise CheckpointError(f"{where} is missing {_some(missing)}. {_ADVICE}")
    if extra := [name for name in found if name not in shapes]:
        raise CheckpointError(f"{where} has {_some(extra)}, which its config lacks. {_ADVICE}")
    for name, shape in shapes.items():
        if found[name].shape != shape:
            raise CheckpointError(
                f"{where} has {name} with shape {found[name].shape}, but its config calls for "
                f"{shape}. {_ADVICE}"
            )


def as_stored(config: ModelConfig, has_output: bool) -> ModelConfig:
    """The config to check the files against: a tied model may store its output matrix too."""
    return dataclasses.replace(config, tied=False) if has_output else config


def tie_if_equal(checkpoint: Checkpoint, warn: bool) -> Checkpoint:
    """Drops an output matrix that repeats the embedding. One that differs is kept and used."""
    tensors = dict(checkpoint.tensors)
    if checkpoint.config.tied:
        return checkpoint
    if "unembed.bias" in tensors or not identical(
        tensors["embed.weight"], tensors.pop("unembed.weight")
    ):
        if warn:
            warnings.warn(
                f"{checkpoint.folder} is marked as tied, but stores an output matrix that differs "
                "from its embedding. Using the stored matrix.",
                stacklevel=2,
            )
        return checkpoint
    return Checkpoint(dataclasses.replace(checkpoint.config, tied=True), tensors, checkpoint.folder)


def _some(names: Collection[str]) -> str:
    first = next(iter(names))
    return f"the tensor {first}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
