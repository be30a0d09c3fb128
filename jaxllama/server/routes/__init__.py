"""Each protocol's requests and replies, as translations to and from the calls of `LLM`."""
