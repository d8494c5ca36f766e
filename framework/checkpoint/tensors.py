"""A checkpoint's tensors on disk: safetensors files with checksums, and the index of which file holds which slice.

The safetensors library's own writer wants all tensors in host memory, and hides error codes. A model's layers are split
alike, so the manifest lists each way of splitting once, as a layout that tensors name.
"""

import json
import os
import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from framework.distributed.regions import Region, Window, overlaps
from framework.engine import TensorShard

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
    """Write a plain safetensors file, and return the checksum of all of it."""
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
    """A safetensors header with its length before it, and the order in which the tensors follow."""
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
        file.writelines(content)
        file.flush()
        os.fsync(file.fileno())


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data


RankIndex = list[tuple[bytes, Region]]
"""Each region that a rank writes, after the numbers of the tensors of which it writes that region."""


def in_file_order(shards: Iterable[TensorShard]) -> list[TensorShard]:
    """Wide types come first, which keeps each slice aligned. Within a type the weights do, which an export reads."""
    return sorted(shards, key=lambda shard: (-shard.values.element_size(), shard.kind != "weight"))


def index_of_rank(shards: Sequence[TensorShard], written: Container[str]) -> RankIndex:
    alike: dict[tuple[tuple[int, ...], Region], array[int]] = defaultdict(lambda: array("I"))
    for number, shard in enumerate(shards):
        if shard.key in written:
            alike[shard.shape, shard.region].append(number)
    return [(numbers.tobytes(), region) for (_, region), numbers in alike.items()]


def merge_indexes(shards: Sequence[TensorShard], indexes: Sequence[RankIndex]) -> dict[str, Any]:
    """The manifest's `tensors` and `layouts`. Every rank has a shard of each tensor, if only an empty one."""
    layouts = defaultdict(list)
    for file, index in enumerate(indexes):
        for numbers, region in index:
            layouts[numbers].append([file, *region.start, *region.size])
    named: list[list[int]] = [[] for _ in shards]
    for layout, numbers in enumerate(layouts):
        for number in array("I", numbers):
            named[number].append(layout)
    tensors = {
        shard.key: {"shape": shard.shape, "dtype": DTYPE_NAMES[shard.values.dtype], "layouts": own}
        for shard, own in zip(shards, named, strict=True)
    }
    return {"tensors": tensors, "layouts": list(layouts.values())}


class Overlap(NamedTuple):
    """Values that a saved slice has in common with a wanted region."""

    file: int
    saved: Window
    stop: int
    """The end of `saved`."""
    wanted: Window


class SliceIndex:
    def __init__(self, tensors: Mapping[str, Any], layouts: Sequence[Any]) -> None:
        self._tensors, self._layouts = tensors, layouts
        self._found: dict[object, list[Overlap]] = {}

    def overlaps(self, key: str, wanted: Region) -> list[Overlap]:
        shape, layouts = self._tensors[key]["shape"], tuple(self._tensors[key]["layouts"])
        if (question := (layouts, *shape, wanted)) not in self._found:
            self._found[question] = [
                Overlap(file, saved, saved.stop, mine)
                for layout in layouts
                for file, *place in self._layouts[layout]
                for saved, mine in overlaps(shape, _region(place), wanted)
            ]
        return self._found[question]

    def starts_in(self, file: int) -> Sequence[int]:
        """Where each tensor's slice starts in a file, which has them in the manifest's order."""
        sizes = np.zeros(len(self._tensors), np.int64)
        for numbers, itemsizes, length in self._layouts_by_file[file]:
            sizes[numbers] = length * itemsizes
        return (sizes.cumsum() - sizes).data

    @cached_property
    def _layouts_by_file(self) -> dict[int, list[tuple[NDArray[np.int64], NDArray[np.int64], int]]]:
        """Each file's layouts, as the numbers and item sizes of their tensors, and the length of the file's slice."""
        members, found = defaultdict(list), defaultdict(list)
        for number, entry in enumerate(self._tensors.values()):
            for layout in entry["layouts"]:
                members[layout].append((number, DTYPES_BY_NAME[entry["dtype"]].itemsize))
        for layout, slices in enumerate(self._layouts):
            numbers, itemsizes = np.array(members[layout]).T
            for file, *place in slices:
                found[file].append((numbers, itemsizes, _region(place).numel))
        return found


def _region(place: list[int]) -> Region:
    return Region(tuple(place[: len(place) // 2]), tuple(place[len(place) // 2 :]))
