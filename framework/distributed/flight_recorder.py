"""NCCL's flight recorder, whose records of each rank's latest collectives tell which rank a hung job waits for.

A collective's own timeout has them written too, but only after it has waited for the GIL, which a stuck launch holds.
"""

import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from framework.distributed.environment import Launch

DUMP_KEY = "exception_dump"
"""A thread of torch's in each rank looks for this in the ranks' store, and needs no GIL."""
_DUMP_SECONDS = 10
"""Every rank gets this long to write, before the first exit makes the launcher end them all."""


def write_records_in(folder: Path) -> None:
    """Call this before the ranks join."""
    os.environ.setdefault("TORCH_FR_DUMP_TEMP_FILE", str(folder.absolute() / "nccl-trace-"))
    os.environ.setdefault("TORCH_INCLUDE_STACK_TRACE", "0")  # Python's frames cannot be read without the GIL.


def dump_command(launch: Launch) -> list[str]:
    """The command that has all ranks write their records. It has a time limit, since the store's host may be frozen."""
    store = [str(each) for each in (launch.store_address, launch.port, launch.rank)]
    return ["timeout", "--signal=KILL", "40", sys.executable, "-m", __name__, *store] if launch.port else []


def _dump_records(address: str, port: str, rank: str) -> None:
    with suppress(dist.DistError):
        store = dist.TCPStore(address, int(port), timeout=timedelta(seconds=_DUMP_SECONDS))
        store.set(DUMP_KEY, int(rank).to_bytes(4, sys.byteorder))  # type: ignore[arg-type]
        time.sleep(_DUMP_SECONDS)


if __name__ == "__main__":
    _dump_records(*sys.argv[1:])
