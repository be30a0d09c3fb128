"""Structured outputs: JSON schemas, regexes and grammars, enforced with llguidance."""
