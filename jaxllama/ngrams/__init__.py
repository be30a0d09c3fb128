"""Exact n-gram counts of a corpus, in one memory-mapped file. Nothing here needs JAX."""

from jaxllama.ngrams.store import MAX_ORDER, NGrams

__all__ = ["MAX_ORDER", "NGrams"]
