"""Sending metrics to TensorBoard and wandb."""
