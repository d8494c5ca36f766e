"""Loaders, which give each rank its rows of each step's batch."""
