"""The families of models in transformers' layout: their config keys, tensor names and export."""

from jaxllama.checkpoint.families.family import ExpertLayout, Family
from jaxllama.checkpoint.families.registry import FAMILIES, read_honoured, recognize, text_model

__all__ = ["FAMILIES", "ExpertLayout", "Family", "read_honoured", "recognize", "text_model"]
