"""Chat templates, tool calls and reasoning. All of it works on text, below the tokenizer."""
