"""Launchers, schedulers, and keeping a job honest about being alive."""
