"""Forwards to `watchdog`."""

from framework.distributed.watchdog import write_records_in

__all__ = ["write_records_in"]
