"""Llama and OLMo inference in JAX and Flax, sharded over a mesh of devices."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxllama.config import ModelConfig as ModelConfig
    from jaxllama.distributed.launch import join_processes as join_processes
    from jaxllama.errors import Error as Error
    from jaxllama.frontend.outputs import Chunk as Chunk
    from jaxllama.frontend.outputs import Completion as Completion
    from jaxllama.frontend.outputs import Score as Score
    from jaxllama.frontend.outputs import Timing as Timing
    from jaxllama.hooks.hook import Hook as Hook
    from jaxllama.llm import LLM as LLM
    from jaxllama.loading import load as load
    from jaxllama.loading import load_tokenizer as load_tokenizer
    from jaxllama.superposed.ngrams import NGrams as NGrams
    from jaxllama.superposed.results import Draft as Draft
    from jaxllama.superposed.results import Drafts as Drafts
    from jaxllama.tokenizer import ToolCall as ToolCall
    from jaxllama.tokenizer import ToolCallDelta as ToolCallDelta
    from jaxllama.training.options import Finetuning as Finetuning

__version__ = "0.10.0"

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
    "tokenizer": ("ToolCall", "ToolCallDelta"),
    "training.options": ("Finetuning",),
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of `__getattr__`'s
    __all__ = [name for names in _MODULES.values() for name in names]

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"jaxllama.{module}"), name)
        raise AttributeError(f"module 'jaxllama' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
