"""Reading what an offline wandb run has logged."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def offline_steps(file: Path) -> Iterator[int]:
    return (record.history.step.num for record in offline_records(file) if record.HasField("history"))


def offline_records(file: Path) -> Iterator[Any]:
    """The whole records of an offline run, which wandb has no reader for. It is a LevelDB log after a short header."""
    from wandb.proto.wandb_internal_pb2 import Record

    block_bytes, header = 32768, struct.Struct("<IHB")
    whole, last = 1, 4
    with file.open("rb") as log_file:
        at, parts = 7, b""
        while block := log_file.read(block_bytes):
            while at + header.size <= len(block):
                _, length, kind = header.unpack_from(block, at)
                at += header.size + length
                if at > len(block):
                    return
                parts += block[at - length : at]
                if kind in (whole, last):
                    yield Record.FromString(parts)
                    parts = b""
            at = 0
