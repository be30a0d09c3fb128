"""The caller's side of the engine: prompts in, text and results out."""
