"""LoRA adapters, and their training. Only `step` and the modules above it import optax."""
