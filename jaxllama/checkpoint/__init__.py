"""Finds, reads and writes models' files. Every format opens as the same lazy, named tensors."""

from jaxllama.checkpoint.base import (
    Checkpoint,
    LazyTensor,
    QuantizedTensor,
    format_name,
    stored_formats,
)
from jaxllama.checkpoint.sources import (
    locate,
    open_checkpoint,
    open_reader,
    open_tokenizer,
    read_config,
    read_tokenizer,
)

__all__ = [
    "Checkpoint",
    "LazyTensor",
    "QuantizedTensor",
    "format_name",
    "locate",
    "open_checkpoint",
    "open_reader",
    "open_tokenizer",
    "read_config",
    "read_tokenizer",
    "stored_formats",
]
