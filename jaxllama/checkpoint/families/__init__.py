"""The families of models in transformers' layout: their config keys, tensor names and export."""

from jaxllama.checkpoint.families.family import Family
from jaxllama.checkpoint.families.registry import FAMILIES, check_honoured, recognize

__all__ = ["FAMILIES", "Family", "check_honoured", "recognize"]
