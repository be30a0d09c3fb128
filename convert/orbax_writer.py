"""Writes the converted folder's weights: one Orbax checkpoint per group of tensors."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from jaxllama.checkpoint import Checkpoint, LazyTensor, converted, packed
from jaxllama.checkpoint.lazy import bits, row_blocks

from .sizes import in_groups, n_bytes

# Orbax holds all of a tree in memory while it saves, so the group's size bounds the memory used.
GROUP_BYTES = 2**28


@contextlib.contextmanager
def _quiet_orbax() -> Iterator[None]:
    """Orbax warns of every feature that is turned off, and logs the traceback of what it raises."""
    logger = logging.getLogger("absl")
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


@_quiet_orbax()
def write_weights(checkpoint: Checkpoint, folder: Path, advance: Callable[[int], object]) -> None:
    import orbax.checkpoint as ocp

    uncopied = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, uncopied))
    # So each tensor is one file of its plain bytes, which the reader can map.
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, use_compression=False, type_handler_registry=registry
    )
    with ocp.Checkpointer(handler) as checkpointer:
        for i, group in enumerate(in_groups(packed.flatten(checkpoint.tensors), GROUP_BYTES)):
            path = folder / converted.WEIGHTS / f"{i:04}"
            try:
                checkpointer.save(path, args=ocp.args.PyTreeSave(_read(group)))
            except ValueError as e:
                # TensorStore reports a full disk, and any other fault of the system, this way.
                if cause := re.search(r"os_error_code='(\d+)'", str(e)):
                    raise OSError(int(cause[1]), os.strerror(int(cause[1])), str(folder)) from e
                raise
            advance(n_bytes(*group.values()))


def _read(group: Mapping[str, LazyTensor]) -> dict[str, np.ndarray]:
    arrays = {name: np.empty(tensor.shape, tensor.dtype) for name, tensor in group.items()}
    for name, tensor in group.items():
        for index in row_blocks(tensor):
            bits(arrays[name])[index] = bits(tensor[index])
    return arrays
