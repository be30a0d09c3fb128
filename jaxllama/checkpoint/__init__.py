"""One reader per format, all giving the same lazy, named tensors."""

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
    "open_tokenizer",
    "read_config",
    "read_tokenizer",
    "stored_formats",
]
