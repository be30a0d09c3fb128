"""Writes a checkpoint as a converted folder, or as one that transformers loads."""
