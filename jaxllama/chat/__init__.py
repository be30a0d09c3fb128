"""Chat templates, tool calls and reasoning: conversations in, replies out."""
