"""Measures a model: its perplexity on a text, and its scores in lm-evaluation-harness."""
