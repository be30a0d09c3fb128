"""Converts a checkpoint to jaxllama's Orbax folder, or exports it for transformers."""

from .conversion import convert

__all__ = ["convert"]
