"""A run's folder: its log, its Orbax checkpoints and, at the end, its adapter.

log.jsonl
checkpoints/run.json     format_version, and all that decides the result
checkpoints/STEP/        a `RunCheckpoint` in Orbax, and a manifest; only the newest is kept
checkpoints/run.lock     only while a run lasts, or after it was killed
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxllama.checkpoint import legacy, manifest, placement
from jaxllama.checkpoint.base import Tensor
from jaxllama.checkpoint.config_file import read_config_file
from jaxllama.checkpoint.fingerprint import fingerprint
from jaxllama.checkpoint.writers.orbax_writer import restore_arrays, save_arrays
from jaxllama.distributed import sharding
from jaxllama.errors import CheckpointError, SettingError
from jaxllama.lora import attaching
from jaxllama.model import Transformer
from jaxllama.model.gathering import stored_tensors
from jaxllama.ops.quantized import Quantized
from jaxllama.utils.files import (
    PARTIAL_SUFFIX,
    append_whole,
    atomic_write,
    locked,
    made_folder,
    read_json,
    write_json,
    writing,
)
from jaxllama.utils.interrupts import uninterrupted

FORMAT_VERSION = 2  # version 1 has a weaker digest as its `model`
_UNFINISHED = r"\d+\.partial.*"  # Orbax works under a longer name of its own


class RunCheckpoint(NamedTuple):
    """A run's checkpoint, whose fields are the names of its Orbax arrays.

    The first three are vectors: `a` then `b` of each module by name, unpadded, for any mesh.
    """

    factors: np.ndarray
    means: np.ndarray  # this and the next are Adam's moments
    variances: np.ndarray
    losses: np.ndarray  # one for each step so far
    held_out: np.ndarray  # rows of (step, loss) after a dummy one: Orbax saves no empty array


class RunFolder:
    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self._resume = path, resume
        self._checkpoints, self._log = path / "checkpoints", path / "log.jsonl"
        self._run = self._checkpoints / "run.json"
        self._lock = self._checkpoints / "run.lock"

    @property
    def is_resumed(self) -> bool:
        return self._resume and os.path.isfile(self._run)  # noqa: PTH113 (Path's can raise)

    def check(self, identity: dict[str, Any]) -> None:
        """Refuses a folder that is neither unused nor, with `resume`, this same run's."""
        with self._writing():
            if not self._run.exists():
                used = [p for p in self.path.rglob("*") if p not in (self._checkpoints, self._lock)]
                if self.path.is_file() or any(p.suffix != PARTIAL_SUFFIX for p in used):
                    raise SettingError(
                        f"output={self.path} holds other files, and no run to resume. "
                        "Choose a new or empty folder."
                    )
                nearest = next(p for p in (self.path, *self.path.parents) if p.exists())
                if not os.access(nearest, os.W_OK):
                    raise SettingError(f"output={self.path} cannot be written. Choose another.")
                return
        if not self._resume:
            raise SettingError(
                f"output={self.path} holds a run. Pass resume to continue it, or choose another."
            )
        with read_config_file(self._run) as file:
            file.format_version(FORMAT_VERSION, "choose another output")
        stored = file.values
        for name, value in identity.items():
            # A run that began with a fresh adapter leaves the model carrying it, so a notebook's
            # cell that is run again comes with one.
            if stored.get(name) != value and (name != "adapter" or stored.get(name)):
                raise SettingError(
                    f"The run in {self.path} differs in {name}: it has {stored.get(name)}, and "
                    f"this one {value}. Resume it as it began, or choose another output."
                )

    @contextlib.contextmanager
    def claimed(
        self, identity: dict[str, Any], model_in_version_1: Callable[[], str] | None = None
    ) -> Iterator[None]:
        """Keeps other runs out. A run of version 1 gets the model's fingerprint from here on."""
        busy = SettingError(f"Another run is writing {self.path}. Wait for it.")
        with contextlib.ExitStack() as stack:
            with self._writing():
                stack.enter_context(made_folder(self._checkpoints))
            stack.enter_context(locked(self._lock, busy))
            stored = read_json(self._run, CheckpointError) if self._run.exists() else {}
            if stored.get("format_version") == 1 and model_in_version_1:
                self.check(identity | {"model": model_in_version_1()})
                self._write_identity(stored | {"model": identity["model"]})
            else:
                self.check(identity)
                if not stored:
                    self._write_identity(identity)
            yield

    def _write_identity(self, identity: dict[str, Any]) -> None:
        with self._writing(), atomic_write(self._run) as (partial,):
            write_json(partial, identity | {"format_version": FORMAT_VERSION})

    def restore(self, size: int) -> RunCheckpoint | None:
        """The newest checkpoint, of `size` parameters. The log is cut back to it."""
        saved = None
        steps = [int(p.name) for p in self._checkpoints.iterdir() if p.name.isdecimal()]
        if steps:
            path = self._checkpoints / str(max(steps))
            try:
                listing = manifest.find(path)
                for name in listing.checksums:
                    if not ((path / name).is_file() and listing.matches(name)):
                        raise ValueError(f"{name} is lost or changed")
                saved = RunCheckpoint(**restore_arrays(path))
                if {len(x) for x in saved[:3]} != {size} or len(saved.losses) != max(steps):
                    raise ValueError("it has the wrong size")
            except Exception as e:  # Orbax and TensorStore raise many types
                raise CheckpointError(
                    f"{path} is damaged ({str(e).partition(chr(10))[0]:.120}). "
                    "Restore it, or delete it to train again from the start."
                ) from None
        with self._writing():
            lines = self._log.read_bytes().splitlines(keepends=True) if self._log.exists() else []
            found = [(line, re.match(rb'{"step": (\d+),.*}\n', line)) for line in lines]
            kept = [line for line, m in found if m and steps and int(m[1]) <= max(steps)]
            with atomic_write(self._log) as (partial,):
                partial.write_bytes(b"".join(kept))
        return saved

    @uninterrupted()
    def save(self, saved: RunCheckpoint) -> None:
        path = self._checkpoints / str(len(saved.losses))
        if path.exists():
            return
        self._clear(_UNFINISHED)
        try:
            with self._writing(), atomic_write(path) as (partial,):
                save_arrays(partial, saved._asdict(), compress=True)
                manifest.write(partial)
        finally:
            self._clear(_UNFINISHED)
        self._clear(rf"(?!{path.name}$)\d+")

    def log(self, step: int, **values: float) -> None:
        with self._writing():
            append_whole(self._log, json.dumps({"step": step, **values}) + "\n")

    def _clear(self, pattern: str) -> None:
        for path in list(self._checkpoints.iterdir()):
            if re.fullmatch(pattern, path.name):
                shutil.rmtree(path, ignore_errors=True)

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return writing(self.path, "Mend that and resume, or use another output.")


def base_identity(model: Transformer) -> dict[str, str | None]:
    """What a resumed run's base must match. It is read from the devices, so an edit counts."""
    weight, backend = model.blocks[0].attention.v.weight.get_value(), model.backend
    return {
        "dtype": backend.dtype.name,
        "quantize": weight.format if isinstance(weight, Quantized) else "none",
        "cache_dtype": "int8" if backend.int8_cache else None,
        "model": fingerprint(model.config, _tensors(model), backend.dtype),
    }


def model_in_version_1(model: Transformer, longest: int) -> str:
    samples = [attaching.embedding_sample(model)]
    if not isinstance(weight := model.blocks[0].attention.v.weight.get_value(), Quantized):
        parameters = sharding.parameters(model.config, model.backend.mesh)
        samples += placement.collect_arrays(parameters["blocks.0.attention.v.weight"], weight)[:1]
    return legacy.run_base_digest(model.config, longest, samples)


def _tensors(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    """The base's tensors as they would be stored, one parameter or expert at a time."""
    base = model.copy()
    base.set_lora_weights({}, None)
    parameters = sharding.parameters(model.config, model.backend.mesh)
    for path, variable in nnx.to_flat_state(nnx.state(base)):
        name = ".".join(map(str, path))
        value = variable.get_value() if isinstance(variable, nnx.Variable) else variable
        if stored := name in parameters and _as_stored(name, parameters[name], value, model):
            yield from stored
            continue
        # No stored model has a user's own module, or padding in use. These are hashed as they are.
        for i, leaf in enumerate(jax.tree.leaves(value)):
            if not jax.dtypes.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key):
                yield f"{name}[{i}]", np.ravel(leaf)


def _as_stored(
    name: str, parameter: sharding.Parameter, value: jax.Array | Quantized, model: Transformer
) -> list[tuple[str, Tensor]]:
    shape = sharding.global_shape(parameter.local_shape, parameter.spec, model.backend.mesh)
    if not isinstance(value, Quantized) and value.shape != shape:
        return []
    try:
        return list(stored_tensors(name, parameter, value, model.backend.mesh).items())
    except SettingError:
        return []
