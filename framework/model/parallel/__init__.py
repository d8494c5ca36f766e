"""Splitting a transformers model, or its rows, over the ranks."""
