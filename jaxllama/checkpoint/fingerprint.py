"""Tells models apart by their contents, in any format and folder, and on any mesh."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import xxhash

from jaxllama.checkpoint.base import LazyTensor, QuantizedTensor, Tensor
from jaxllama.checkpoint.lazy import bits, matrices, row_blocks, whole
from jaxllama.config import ModelConfig

# These change no logit, and the formats disagree on them.
_IGNORED = ("context_length", "eos_ids", "n_tokens", "family")
_BLOCK_BYTES = 2**22
_WHOLE_UP_TO = 2**16  # values
_CORNER = 16, 256


def fingerprint(config: ModelConfig, tensors: Iterable[tuple[str, Tensor]], dtype: np.dtype) -> str:
    """A hash of the config and of every weight, as a model of this `dtype` holds it.

    Runs and results files store it, so a change here needs a new version of their formats.
    """
    held = {name: dtype for name, spec in config.param_specs().items() if not spec.role.is_float32}
    digests = sorted((name, _digest(t, held.get(name, np.dtype("f4")))) for name, t in tensors)
    return f"#{xxhash.xxh3_64_hexdigest(repr((_settings(config), digests)).encode())}"


def _digest(tensor: Tensor, dtype: np.dtype) -> str:
    digest = xxhash.xxh3_64()
    for block in _values(tensor, dtype):
        digest.update(bits(np.ascontiguousarray(block)).data)
    return digest.hexdigest()


def _values(tensor: Tensor, dtype: np.dtype) -> Iterator[np.ndarray]:
    if not isinstance(tensor, QuantizedTensor):
        for index in row_blocks(tensor, _BLOCK_BYTES):
            with np.errstate(over="ignore"):
                block = tensor[index].astype(dtype, copy=False)
            yield block
        return
    for matrix in matrices(tensor):
        codes = matrix.arrays["codes"]
        yield from (codes[index] for index in row_blocks(codes, _BLOCK_BYTES))
        yield from matrix.format.fingerprinted(matrix.arrays)


def sample(config: ModelConfig, tensors: Mapping[str, Tensor]) -> str:
    """A digest of the config and of a few values of each tensor, by which processes quickly check
    that they have opened the same model. Results files of version 1 hold it too."""
    chunks = [repr(_settings(config)).encode()]
    for _, x in sorted(tensors.items()):
        parts = [x.arrays["codes"], x.arrays["scales"]] if isinstance(x, QuantizedTensor) else [x]
        chunks += [corner.astype("<f4").tobytes() for part in parts for corner in _corners(part)]
    return short_digest(chunks)


def short_digest(chunks: Iterable[bytes]) -> str:
    """Stands in a run's folder or a results file for a setting that is too long to store."""
    digest = hashlib.blake2b(digest_size=6)
    for chunk in chunks:
        digest.update(chunk)
    return f"#{digest.hexdigest()}"


def _settings(config: ModelConfig) -> list[tuple[str, object]]:
    """Defaults are left out, so that a new field does not change the digest of every model."""
    return sorted(
        (field.name, value)
        for field in dataclasses.fields(config)
        if (value := getattr(config, field.name)) != field.default and field.name not in _IGNORED
    )


def _corners(tensor: LazyTensor) -> Iterator[np.ndarray]:
    """Not rows, since one of a matrix that is stored transposed would touch all of its pages."""
    if len(tensor.shape) == 1 or math.prod(tensor.shape) <= _WHOLE_UP_TO:
        yield whole(tensor)
        return
    corner = (*(1 for _ in tensor.shape[2:]), *_CORNER)
    sizes = [(n, min(n, most)) for n, most in zip(tensor.shape, corner, strict=True)]
    yield tensor[tuple(slice(0, size) for _, size in sizes)]
    yield tensor[tuple(slice(n - size, n) for n, size in sizes)]
