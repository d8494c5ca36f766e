"""Hugging Face folders, made from checkpoints."""
