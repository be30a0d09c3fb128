"""Reads users' files of prompts and training examples."""
