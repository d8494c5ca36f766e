"""These names have moved to `framework.export.folder`."""

from framework.export.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, base_of_adapter

__all__ = ["ADAPTER_CONFIG", "ADAPTER_WEIGHTS", "base_of_adapter"]
