"""Forwards to `environment`."""

from framework.distributed.environment import spawn

__all__ = ["spawn"]
