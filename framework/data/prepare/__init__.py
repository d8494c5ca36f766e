"""Tokenize sources into the token store, once, before training."""
