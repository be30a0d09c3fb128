"""Llama and OLMo inference in JAX and Flax, sharded over a mesh of devices."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxllama.config import ModelConfig
    from jaxllama.distributed.launch import join_processes
    from jaxllama.errors import Error
    from jaxllama.frontend.outputs import Chunk, Completion, Score, Timing
    from jaxllama.hooks.hook import Hook
    from jaxllama.llm import LLM
    from jaxllama.loading import load, load_tokenizer
    from jaxllama.superposed.ngrams import NGrams
    from jaxllama.superposed.results import Draft, Drafts
    from jaxllama.tokenizer import ToolCall
    from jaxllama.training.options import Finetuning

__version__ = "0.3.0"
__all__ = [
    "LLM",
    "Chunk",
    "Completion",
    "Draft",
    "Drafts",
    "Error",
    "Finetuning",
    "Hook",
    "ModelConfig",
    "NGrams",
    "Score",
    "Timing",
    "ToolCall",
    "join_processes",
    "load",
    "load_tokenizer",
]

# Names are imported on first use, so that `--help` and a mistyped flag do not wait for JAX.
_MODULES = {
    "config": ("ModelConfig",),
    "frontend.outputs": ("Chunk", "Completion", "Score", "Timing"),
    "errors": ("Error",),
    "hooks.hook": ("Hook",),
    "llm": ("LLM",),
    "loading": ("load", "load_tokenizer"),
    "distributed.launch": ("join_processes",),
    "superposed.ngrams": ("NGrams",),
    "superposed.results": ("Draft", "Drafts"),
    "tokenizer": ("ToolCall",),
    "training.options": ("Finetuning",),
}


if not TYPE_CHECKING:  # which would take any misspelt name for this function's

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"jaxllama.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'jaxllama' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
