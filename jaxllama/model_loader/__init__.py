"""Puts a checkpoint, its tokenizer and its adapter on a mesh, and saves a loaded model."""
