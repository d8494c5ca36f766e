"""These names have moved to `framework.run.upload`."""

from framework.run.upload import Mirroring

__all__ = ["Mirroring"]
