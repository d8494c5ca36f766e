"""The callback interface, and the callbacks that every run has: evaluation, samples, stability, stopping and so on."""
