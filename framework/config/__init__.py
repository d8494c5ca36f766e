"""A run's config: its schema, and loading it from files and overrides."""

from framework.config.loading import dump_config, load_config
from framework.config.schema import Config

__all__ = ["Config", "dump_config", "load_config"]
