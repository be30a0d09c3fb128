"""Three kinds of tokenizer behind one interface, with incremental decoding and chat formats."""

from jaxllama.tokenizer.base import Tokenizer
from jaxllama.tokenizer.chat import Message
from jaxllama.tokenizer.export import export_for_transformers
from jaxllama.tokenizer.loading import find_tokenizer, load_tokenizer
from jaxllama.tokenizer.notations import ToolCall
from jaxllama.tokenizer.stream import TextStream

__all__ = [
    "Message",
    "TextStream",
    "Tokenizer",
    "ToolCall",
    "export_for_transformers",
    "find_tokenizer",
    "load_tokenizer",
]
