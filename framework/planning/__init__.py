"""Estimates of a run's memory, time and data, made without running it."""
