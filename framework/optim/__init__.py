"""Optimizers, parameter groups, the learning-rate schedule and the loss scale."""
