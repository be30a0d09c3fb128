"""The formats in which a matrix can be quantised. A new one is a file here and an entry below."""

from jaxllama.quantization.base import ArraySpec, QuantFormat
from jaxllama.quantization.int4 import Int4
from jaxllama.quantization.int8 import Int8

__all__ = ["FORMATS", "ArraySpec", "QuantFormat"]

# By the names that `quantize` takes.
FORMATS: dict[str, QuantFormat] = {each.name: each for each in (Int8(), Int4())}
