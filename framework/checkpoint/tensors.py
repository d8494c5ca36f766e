"""Writing and reading safetensors files."""

import json
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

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


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Write and sync the file, and return each tensor's checksum.

    The library's own writer wants all tensors in host memory at once, and hides the system's error codes.
    """
    order = sorted(tensors, key=lambda name: -tensors[name].element_size())  # This keeps each one aligned.
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in order:
        tensor = tensors[name]
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    checksums = {}
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in order:
            values = tensors[name].detach().cpu()
            checksums[name] = checksum(values)
            file.write(_bytes_of(values))
        file.flush()
        os.fsync(file.fileno())
    return checksums


def read_header(file: BinaryIO) -> dict[str, Any]:
    """Each tensor's entry, with `data_offsets` counted from the file's start. Wrong content raises ValueError.

    The library's own reader maps the file, so that a failed read kills the process, and it hides the error codes too.
    """
    length = int.from_bytes(file.read(8), "little")
    if 8 + length > os.fstat(file.fileno()).st_size:
        raise ValueError("it is cut short")
    try:
        header = json.loads(file.read(length))
        del header["__metadata__"]
        return {
            name: entry | {"data_offsets": [8 + length + offset for offset in entry["data_offsets"]]}
            for name, entry in header.items()
        }
    except (ValueError, KeyError, TypeError):
        raise ValueError("its header is not that of safetensors") from None


def read_tensor(file: BinaryIO, entry: Mapping[str, Any], dtype: torch.dtype, length: int) -> Tensor:
    values, offsets = torch.empty(length, dtype=dtype), entry["data_offsets"]
    if (
        entry.get("dtype") != DTYPE_NAMES[dtype]
        or len(offsets) != 2
        or not 0 <= offsets[0] == offsets[1] - values.nbytes
    ):
        raise ValueError("its header does not agree with the manifest")
    file.seek(offsets[0])
    if file.readinto(_bytes_of(values)) != values.nbytes:  # type: ignore[attr-defined]
        raise ValueError("it is cut short")
    return values


def checksum(tensor: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(_bytes_of(tensor))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data
