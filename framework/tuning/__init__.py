"""Sweeps and scaling ladders, which are sets of ordinary runs."""
