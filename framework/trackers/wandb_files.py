"""Reads what an offline wandb run has logged.

wandb has no reader in all the releases that we support: 0.30 has neither `DataStore` nor `wandb leet history`.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_BLOCK_BYTES = 32768


def last_offline_step(file: Path) -> int:
    """The last logged step, or -1. The file may be large, so a growing part of its end is read."""
    blocks, count = file.stat().st_size // _BLOCK_BYTES + 1, 1
    while True:
        records = offline_records(file, max(0, blocks - count))
        step = max((record.history.step.num for record in records if record.HasField("history")), default=-1)
        if step >= 0 or count >= blocks:
            return step
        count *= 4


def offline_records(file: Path, first_block: int = 0) -> Iterator[Any]:
    """The complete records of an offline run. Its file is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    header = struct.Struct("<IHB")
    full, first, last = 1, 2, 4
    with file.open("rb") as log_file:
        log_file.seek(first_block * _BLOCK_BYTES)
        at, parts = 0 if first_block else 7, None
        while block := log_file.read(_BLOCK_BYTES):
            while at + header.size <= len(block):
                _, length, kind = header.unpack_from(block, at)
                at += header.size + length
                if at > len(block):
                    return
                parts = b"" if kind in (full, first) else parts
                if parts is not None:  # Otherwise the record began before the first block.
                    parts += block[at - length : at]
                    if kind in (full, last):
                        yield Record.FromString(parts)
            at = 0
