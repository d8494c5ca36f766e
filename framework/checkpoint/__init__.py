"""Checkpoints that are keyed by parameter name, so that any layout can load them."""
