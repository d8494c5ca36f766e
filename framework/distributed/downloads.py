"""Forwards to `world`."""

from framework.distributed.world import load_in_turns

__all__ = ["load_in_turns"]
