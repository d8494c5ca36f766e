"""Reading one rank's file of a checkpoint, and checking every byte that is read.

The safetensors library maps a file, so that a failed read kills the process, and it hides the system's error codes.
"""

import json
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, BinaryIO, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from framework.checkpoint.manifest import damage
from framework.checkpoint.tensors import BLOCK_BYTES, CHECKSUM_BYTES, DTYPES_BY_NAME
from framework.storage.remote import Location
from framework.storage.retry import retry

T = TypeVar("T")

READ_BYTES = 2**23
"""Neighbouring slices are read together, up to this size."""


class RankFile:
    """Places are counted in bytes from the end of the header."""

    edges: Sequence[int]
    """The bounds of the stretches that each have a checksum."""
    _checksums: bytes
    _header_bytes: int

    def __init__(self, path: Location) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def read(self, start: int, stop: int, room: Callable[[int], memoryview]) -> int:
        """Read the stretches that hold these bytes into `room(size)`, and return where the first one starts."""
        first, last = bisect_right(self.edges, start) - 1, bisect_left(self.edges, stop)
        edges = [edge - self.edges[first] for edge in self.edges[first : last + 1]]
        content, expected = room(edges[-1]), self._checksums[CHECKSUM_BYTES * first : CHECKSUM_BYTES * last]

        def fill(file: Any) -> None:
            file.seek(self._header_bytes + self.edges[first])
            if file.readinto(content) != len(content):
                raise ValueError("it is cut short")
            if b"".join([xxhash.xxh3_64_digest(content[at:end]) for at, end in pairwise(edges)]) != expected:
                raise ValueError("its content does not match its checksum")

        self._attempt(fill)
        return self.edges[first]

    def verify(self, room: Callable[[int], memoryview]) -> None:
        at = 0
        while at < self.edges[-1]:
            stop = self.edges[bisect_left(self.edges, min(at + READ_BYTES, self.edges[-1]))]
            self.read(at, stop, room)
            at = stop

    def _attempt(self, work: Callable[[BinaryIO], T]) -> T:
        """A file that is missing or has wrong content is damage. One that cannot be read just now is not."""

        def with_file() -> T:
            try:
                self._file = self._file or self._path.open("rb")
                return work(self._file)
            except OSError:
                self.close()  # A stale handle stays stale.
                raise

        try:
            return retry(with_file, f"read {self._path}")
        except (FileNotFoundError, IsADirectoryError):
            raise damage(self._path.parent, f"{self._path.name} is missing") from None
        except ValueError as error:
            self.close()
            raise damage(self._path.parent, f"cannot read {self._path.name}, because {error}") from None

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):  # Nothing was written to it.
                file.close()


class BlockFile(RankFile):
    """Version 2. The file ends in the checksums of its blocks, and the manifest has that of those and the header."""

    def __init__(self, folder: Location, entry: Mapping[str, Any]) -> None:
        super().__init__(folder / entry["name"])
        self._entry, self.edges = entry, np.append(np.arange(0, entry["bytes"], BLOCK_BYTES), entry["bytes"]).data
        self._attempt(self._read_checksums)

    def _read_checksums(self, file: BinaryIO) -> None:
        header = read_header(file)
        file.seek(len(header) + self._entry["bytes"])
        self._header_bytes, self._checksums = len(header), file.read(CHECKSUM_BYTES * (len(self.edges) - 1))
        if len(self._checksums) < CHECKSUM_BYTES * (len(self.edges) - 1):
            raise ValueError("it is cut short")
        if xxhash.xxh3_64_hexdigest(header + self._checksums) != self._entry["checksum"]:
            raise ValueError("its index does not match its checksum")


class SliceFile(RankFile):
    """Version 1. The manifest has a checksum for each slice, and none for the header."""

    def __init__(self, path: Location, slices: Sequence[tuple[str, str, int, str]]) -> None:
        """Each slice has its key, type, length and checksum."""
        super().__init__(path)
        self._slices = slices
        self._attempt(self._locate)

    def _locate(self, file: BinaryIO) -> None:
        header = read_header(file)
        try:
            entries = json.loads(header[8:])
            found = [(entries[key]["dtype"], *entries[key]["data_offsets"]) for key, *_ in self._slices]
            sizes = [(dtype, stop - start) for dtype, start, stop in found]
        except (ValueError, KeyError, TypeError):
            raise ValueError("its header does not list the manifest's tensors") from None
        spans = sorted((*place[1:], each[3]) for place, each in zip(found, self._slices, strict=True) if each[2])
        self.edges = np.array([0, *(stop for _, stop, _ in spans)]).data
        expected = [(dtype, length * DTYPES_BY_NAME[dtype].itemsize) for _, dtype, length, _ in self._slices]
        if sizes != expected or [start for start, *_ in spans] != self.edges.tolist()[:-1]:
            raise ValueError("its header does not agree with the manifest")
        self._header_bytes, self._starts = len(header), np.array([start for _, start, _ in found])
        self._checksums = bytes.fromhex("".join(checksum for *_, checksum in spans))

    def places(self, numbers: Mapping[str, int]) -> NDArray[np.int64]:
        """Where the slice of each tensor starts, by the tensor's number."""
        places = np.full(len(numbers), -1)
        places[[numbers[key] for key, *_ in self._slices]] = self._starts
        return places


def read_header(file: BinaryIO) -> bytes:
    """The header's length, in 8 bytes, and its JSON."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(prefix := file.read(8), "little")
    if 8 + length > size:
        raise ValueError("it is cut short")
    return prefix + file.read(length)
