"""Errors, logs, files and the other plumbing that every package uses."""
