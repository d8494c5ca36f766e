"""The training loss of any causal model, as one module."""
