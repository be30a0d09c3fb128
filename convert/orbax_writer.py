"""Writes the converted folder's weights: one Orbax checkpoint per group of tensors."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from jaxllama.checkpoint import Checkpoint, LazyTensor, converted
from jaxllama.checkpoint.lazy import bits, row_blocks

from .sizes import in_groups, n_bytes

# Orbax holds all of a tree in memory while it saves, so the group's size bounds the memory used.
GROUP_BYTES = 2**28


def write_weights(checkpoint: Checkpoint, folder: Path, advance: Callable[[int], object]) -> None:
    import orbax.checkpoint as ocp

    logging.getLogger("absl").addFilter(_is_not_about_ocdbt)
    uncopied = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, uncopied))
    # So each tensor is one file of its plain bytes, which the reader can map.
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, use_compression=False, type_handler_registry=registry
    )
    with ocp.Checkpointer(handler) as checkpointer:
        for i, group in enumerate(in_groups(checkpoint.tensors, GROUP_BYTES)):
            path = folder / converted.WEIGHTS / f"{i:04}"
            try:
                checkpointer.save(path, args=ocp.args.PyTreeSave(_read(group)))
            except ValueError as e:
                if "os_error_code" not in str(e):
                    raise
                # TensorStore reports a full disk, and any other fault of the system, this way.
                raise OSError(str(e).partition(" [source")[0]) from e
            advance(n_bytes(*group.values()))


def _read(group: Mapping[str, LazyTensor]) -> dict[str, np.ndarray]:
    arrays = {name: np.empty(tensor.shape, tensor.dtype) for name, tensor in group.items()}
    for name, tensor in group.items():
        for index in row_blocks(tensor):
            bits(arrays[name])[index] = bits(tensor[index])
    return arrays


def _is_not_about_ocdbt(record: logging.LogRecord) -> bool:
    """Orbax warns at every save that it has no OCDBT files to merge, though it was told so."""
    return "Skipping merge of OCDBT" not in str(record.msg)
