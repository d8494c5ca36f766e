"""Writing safetensors files. The library's own writer wants all tensors in host memory, and hides error codes."""

import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES_BY_NAME = {name: dtype for dtype, name in DTYPE_NAMES.items()}
BLOCK_BYTES = 2**18
"""A checkpoint's file has a checksum for each block of this size, so that a reader hashes little more than it needs."""
CHECKSUM_BYTES = 8


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """It returns the checksum of the whole file."""
    header, order = _header(tensors)
    checksum = xxhash.xxh3_64(header)

    def content() -> Iterator[memoryview]:
        for name in order:
            checksum.update(part := bytes_of(tensors[name]))
            yield part

    _write(path, header, content())
    return checksum.hexdigest()


def write_slices(
    path: Path, tensors: Mapping[str, Tensor], read: Callable[[str], Iterable[Tensor]] | None = None
) -> dict[str, Any]:
    """Write the tensors and, as a last one, the checksums of their blocks. It returns the manifest's entry.

    If `read` gives each one's values in pieces, the tensors may be on the meta device.
    """
    size, checksums = sum(tensor.nbytes for tensor in tensors.values()), bytearray()
    room = torch.empty(CHECKSUM_BYTES * -(-size // BLOCK_BYTES), dtype=torch.uint8, device="meta")
    header, order = _header({**tensors, "checksums": room})

    def content() -> Iterator[Any]:
        block, filled = xxhash.xxh3_64(), 0
        for piece in (piece for name in order[:-1] for piece in (read(name) if read else [tensors[name]])):
            yield (rest := bytes_of(piece))
            while len(rest) >= BLOCK_BYTES - filled:
                block.update(rest[: BLOCK_BYTES - filled])
                checksums.extend(block.digest())
                block, filled, rest = xxhash.xxh3_64(), 0, rest[BLOCK_BYTES - filled :]
            block.update(rest)
            filled += len(rest)
        checksums.extend(block.digest() if filled else b"")
        yield checksums

    _write(path, header, content())
    return {"name": path.name, "bytes": size, "checksum": xxhash.xxh3_64_hexdigest(header + checksums)}


def _header(tensors: Mapping[str, Tensor]) -> tuple[bytes, list[str]]:
    """All that comes before the tensors, and their order."""
    order = sorted(tensors, key=lambda name: -tensors[name].element_size())  # This keeps each one aligned.
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in order:
        tensor = tensors[name]
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, order


def _write(path: Path, header: bytes, content: Iterable[Any]) -> None:
    with path.open("wb") as file:
        file.write(header)
        for part in content:
            file.write(part)
        file.flush()
        os.fsync(file.fileno())


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data
