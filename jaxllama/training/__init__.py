"""Trains LoRA adapters. Only `step` and `loop` import optax, so inference does without it."""
