"""Finding out by trial what a model does, so that no list of architectures is needed.

Every rank makes the same calls, as ZeRO-3 needs. Callers provide evaluation mode and turn gradients off.
"""
