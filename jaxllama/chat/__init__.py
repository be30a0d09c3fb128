"""Chat templates, tool calls and reasoning: conversations in, replies out."""

# The two packages import each other, and only this order works.
import jaxllama.tokenizer  # noqa: F401
