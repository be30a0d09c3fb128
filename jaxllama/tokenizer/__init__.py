"""Three kinds of tokenizer behind one interface, with the detokenizer and chat encoding."""

from jaxllama.chat.messages import Message, ToolCall, ToolCallDelta
from jaxllama.tokenizer.detokenizer import Detokenizer
from jaxllama.tokenizer.export import export_for_transformers
from jaxllama.tokenizer.loading import find_tokenizer, load_tokenizer
from jaxllama.tokenizer.tokenizer import Tokenizer

__all__ = [
    "Detokenizer",
    "Message",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
    "export_for_transformers",
    "find_tokenizer",
    "load_tokenizer",
]
