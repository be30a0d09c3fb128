"""Tells models apart by their contents, in any format and folder, without reading them whole."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Mapping

import numpy as np

from jaxllama.checkpoint.base import LazyTensor, QuantizedTensor, Tensor
from jaxllama.checkpoint.lazy import whole
from jaxllama.config import ModelConfig

# Results files store the digest, so other samples would need a new version of their format.
_WHOLE_UP_TO = 2**16  # values
_CORNER = 16, 256
# These change no logit, and the formats disagree on them.
_IGNORED = ("context_length", "eos_ids", "n_tokens", "family")


def fingerprint(config: ModelConfig, tensors: Mapping[str, Tensor]) -> str:
    """Every tensor is sampled, because fine-tuning may have changed only a few of them."""
    # Defaults are left out, so that a new field does not change the digest of every model.
    settings = sorted(
        (field.name, value)
        for field in dataclasses.fields(config)
        if (value := getattr(config, field.name)) != field.default and field.name not in _IGNORED
    )
    digest = hashlib.blake2b(repr(settings).encode(), digest_size=6)
    for _, tensor in sorted(tensors.items()):
        parts = (tensor.codes, tensor.scales) if isinstance(tensor, QuantizedTensor) else (tensor,)
        for part in parts:
            for sample in _samples(part):
                digest.update(sample.astype("<f4").tobytes())
    return f"#{digest.hexdigest()}"


def _samples(tensor: LazyTensor) -> Iterator[np.ndarray]:
    """Corners, since a row of a matrix that is stored transposed would touch all of its pages."""
    if len(tensor.shape) == 1 or math.prod(tensor.shape) <= _WHOLE_UP_TO:
        yield whole(tensor)
        return
    sizes = [(n, min(n, most)) for n, most in zip(tensor.shape, _CORNER, strict=True)]
    yield tensor[tuple(slice(0, size) for _, size in sizes)]
    yield tensor[tuple(slice(n - size, n) for n, size in sizes)]
