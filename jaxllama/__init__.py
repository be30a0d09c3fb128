"""Llama and OLMo inference in JAX and Flax, sharded over a mesh of devices."""

from jaxllama.errors import Error

__all__ = ["Error"]
