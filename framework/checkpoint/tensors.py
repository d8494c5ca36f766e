"""Writing safetensors files."""

import json
import os
import struct
from collections.abc import Mapping
from pathlib import Path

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


def checksum(tensor: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(_bytes_of(tensor))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data
