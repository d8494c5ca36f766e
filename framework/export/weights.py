"""These names have moved to `framework.export.folder`."""

from framework.export.folder import SHARD_BYTES

__all__ = ["SHARD_BYTES"]
