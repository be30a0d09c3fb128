"""Guesses, from the weights alone, the mean square of the input to each column of a matrix.

A few inputs of a trained model are far larger than the rest, and rounding their columns causes
most of the loss. Calibration text would find them, but the neighbouring weights nearly do.
"""

from collections.abc import Iterator

import numpy as np

from jaxllama.checkpoint.base import Checkpoint
from jaxllama.checkpoint.lazy import row_blocks, whole
from jaxllama.errors import CheckpointError

_FLOOR = 0.03  # of the mean: a wrong guess must not leave a column rounded arbitrarily badly


def column_importance(checkpoint: Checkpoint, name: str) -> np.ndarray:
    """Positive weights, with a mean near 1."""
    prefix, _, matrix = name.removesuffix(".weight").rpartition(".")
    part, guess = prefix.rpartition(".")[2], np.ones(checkpoint.tensors[name].shape[1])
    if part == "attention" and matrix != "out":
        # Training shrinks v's columns where the input is large. q and k share that input.
        columns = sum(rows.sum(0, np.float64) for rows in _squares(checkpoint, f"{prefix}.v"))
        if np.any(columns):
            guess = _squared_gains(checkpoint, prefix) / (columns + 1e-3 * np.mean(columns)) ** 2
    elif part == "mlp" and matrix != "down":
        guess = _squared_gains(checkpoint, prefix)
    elif part == "mlp":
        # A unit's output is the product of its gate's and its up's.
        gains = _squared_gains(checkpoint, prefix)
        for source in (f"{prefix}.gate", f"{prefix}.up"):
            sums = [np.einsum("oi,i->o", rows, gains) for rows in _squares(checkpoint, source)]
            guess *= np.concatenate(sums)
    return (guess / (guess.mean() or 1) + _FLOOR).astype(np.float32)


def not_finite(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} holds NaN or infinite values, so the model cannot be quantised. "
        "Download it again, or use an earlier checkpoint."
    )


def _squared_gains(checkpoint: Checkpoint, prefix: str) -> np.ndarray:
    if checkpoint.config.norm_after or not checkpoint.config.norm_weight:
        return np.ones(checkpoint.config.dim)
    return whole(checkpoint.floats(f"{prefix}_norm.weight")).astype(np.float64) ** 2


def _squares(checkpoint: Checkpoint, module: str) -> Iterator[np.ndarray]:
    matrix = checkpoint.floats(f"{module}.weight")
    for index in row_blocks(matrix, 2**16):
        squares = np.square(matrix[index].astype(np.float32), dtype=np.float64)
        if not np.isfinite(squares.max()):
            raise not_finite(f"{module}.weight")
        yield squares
