"""A run's config: the schema, and reading it from files and overrides."""

from framework.config.loading import dump_config, load_config
from framework.config.schema import Config

__all__ = ["Config", "dump_config", "load_config"]
