"""The families of models in transformers' layout: their config keys, tensor names and export."""

from jaxllama.checkpoint.families.family import Family
from jaxllama.checkpoint.families.recognition import check_honoured, recognize
from jaxllama.checkpoint.families.records import FAMILIES

__all__ = ["FAMILIES", "Family", "check_honoured", "recognize"]
