"""Writes arrays with Orbax: a converted folder's weights, and a training run's checkpoints."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxllama.checkpoint import Checkpoint, LazyTensor
from jaxllama.checkpoint.lazy import bits, in_groups, row_blocks
from jaxllama.checkpoint.readers import converted, packed
from jaxllama.distributed import hosts
from jaxllama.utils.interrupts import uninterrupted

# Orbax restores all of a tree at once, so a model is stored as several.
GROUP_BYTES = 2**28


def write_weights(checkpoint: Checkpoint, folder: Path, advance: Callable[[int], object]) -> None:
    """Orbax saves only arrays that are whole in memory, and a stack of experts can have 10 GB.

    So it writes the metadata. Each array is one chunk of plain bytes, which is streamed here.
    """
    chunks: dict[str, Path] = {}
    for i, group in enumerate(in_groups(packed.flatten(checkpoint.tensors), GROUP_BYTES)):
        chunks |= _save_empty(folder / converted.WEIGHTS / f"{i:04}", group)
    for name, tensor in checkpoint.tensors.items():
        for key, array in packed.by_expert(name, tensor):
            with chunks[key].open("ab") as file:
                for index in row_blocks(array):
                    advance(file.write(bits(array[index]).ravel().data))


def _save_empty(path: Path, group: Mapping[str, LazyTensor]) -> dict[str, Path]:
    """An Orbax checkpoint for these arrays, and the empty file that is each one's chunk."""
    save_metadata(path, {name: (x.shape, x.dtype) for name, x in group.items()})
    chunks = {name: path / name / converted.chunk_name(x.shape) for name, x in group.items()}
    for chunk in chunks.values():
        chunk.touch()
    return chunks


def save_metadata(path: Path, arrays: Mapping[str, tuple[tuple[int, ...], np.dtype]]) -> None:
    """An Orbax checkpoint of arrays with these shapes and dtypes, whose chunks are yet to come."""
    single_values = {
        name: np.ones([1] * len(shape), dtype) for name, (shape, dtype) in arrays.items()
    }
    save_arrays(path, single_values)
    for name, (shape, _) in arrays.items():
        (path / name / converted.chunk_name(shape)).unlink()
        update_metadata(path / name, shape=shape, chunks=shape)


def update_metadata(array: Path, **values: Any) -> None:
    zarray = array / ".zarray"
    zarray.write_text(json.dumps(json.loads(zarray.read_text()) | values))


@contextlib.contextmanager
def _quiet_and_uninterrupted() -> Iterator[None]:
    """Orbax warns of every feature that is turned off, and logs the traceback of what it raises.

    If Ctrl-C stopped it, TensorStore's threads would go on, and print a traceback for each array.
    """
    logger = logging.getLogger("absl")
    disabled, logger.disabled = logger.disabled, True
    try:
        with uninterrupted():
            yield
    finally:
        logger.disabled = disabled


@_quiet_and_uninterrupted()
def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes a file for each array. When this returns or raises, nothing is still writing."""
    import orbax.checkpoint as ocp

    faults: list[Exception] = []

    class WaitingHandler(ocp.type_handlers.NumpyHandler):
        """Orbax gives up at the first fault, while the other writes go on behind its back."""

        async def _open_and_write(self, *arguments: Any, **options: Any) -> None:
            try:
                await super()._open_and_write(*arguments, **options)
            except Exception as e:
                faults.append(e)

    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, WaitingHandler(deepcopy_host_arrays=False))
    )
    alone = _alone()
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        use_compression=False,
        type_handler_registry=registry,
        multiprocessing_options=alone,
    )
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            checkpointer.save(path.absolute(), args=ocp.args.PyTreeSave(dict(arrays)))
    finally:
        # Also in place of Orbax's own complaint, which would be that an array is missing.
        if faults:
            raise _as_system_error(faults[0], path)
    # Orbax puts the absolute path in this file, and looks only at whether it is there.
    (path / "commit_success.txt").write_text("Checkpoint commit was successful")


@_quiet_and_uninterrupted()
def restore_arrays(path: Path) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=_alone())
    with ocp.Checkpointer(handler, multiprocessing_options=_alone()) as checkpointer:
        return checkpointer.restore(path.absolute())


def _alone() -> Any:
    """Otherwise Orbax would wait for every other process, even for one that has failed."""
    import orbax.checkpoint as ocp

    return ocp.options.MultiprocessingOptions(
        primary_host=hosts.index(), active_processes={hosts.index()} if hosts.count() > 1 else None
    )


def _as_system_error(error: Exception, path: Path) -> Exception:
    """TensorStore reports a full disk, and any other fault of the system, as a ValueError."""
    if found := re.search(r"os_error_code='(\d+)'", str(error)):
        code = int(found[1])
        return OSError(code, os.strerror(code), str(path))
    return error
