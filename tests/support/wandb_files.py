"""Reads what an offline run of wandb has stored."""

import struct

_BLOCK_BYTES = 32768


def offline_records(file):
    """The complete records of an offline run. Its file is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    header = struct.Struct("<IHB")
    full, first, last = 1, 2, 4
    with file.open("rb") as log_file:
        at, parts = 7, b""
        while block := log_file.read(_BLOCK_BYTES):
            while at + header.size <= len(block):
                _, length, kind = header.unpack_from(block, at)
                at += header.size + length
                if at > len(block):
                    return
                parts = (b"" if kind in (full, first) else parts) + block[at - length : at]
                if kind in (full, last):
                    yield Record.FromString(parts)
            at = 0
