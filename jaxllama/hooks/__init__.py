"""Users' functions that run inside a step: hooks on activations, and logits processors."""
