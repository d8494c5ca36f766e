"""Reading any region of a checkpoint's tensors, whichever ranks wrote it, and checking every byte that is read.

The safetensors library maps a file, so that a failed read kills the process, and it hides the system's error codes.
"""

import math
import os
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import pairwise
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from framework.checkpoint.manifest import Checkpoint, damage
from framework.checkpoint.tensors import BLOCK_BYTES, CHECKSUM_BYTES, DTYPES_BY_NAME, Overlap, SliceIndex, bytes_of
from framework.distributed.regions import Region
from framework.engine import TensorShard
from framework.migration.formats import locate_slices, migrate_index
from framework.model.structure import persistent_buffers
from framework.system.errors import UserError
from framework.system.remote import Location
from framework.system.retry import retry

T = TypeVar("T")

READ_BYTES = 2**23
"""Neighbouring slices are read together, up to this size."""


class RankFile:
    """One rank's file. Places in it are counted in bytes from the end of the header."""

    edges: Sequence[int]
    """The bounds of the stretches that each have a checksum."""
    starts: Sequence[int] | Mapping[int, int]
    """Where each tensor's slice starts, by the tensor's number."""

    def __init__(self, folder: Location, entry: dict[str, Any], starts: Sequence[int]) -> None:
        self._path = folder / entry["name"]
        self._file: BinaryIO | None = None
        self._header_bytes = len(header := self._attempt(read_header))
        self.edges, self._checksums, self.starts = self._attempt(
            lambda file: locate_slices(entry, header) or (*_read_checksums(file, header, entry), starts)
        )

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


def _read_checksums(file: BinaryIO, header: bytes, entry: Mapping[str, Any]) -> tuple[Sequence[int], bytes]:
    """The bounds and the checksums of a file's blocks. The manifest has the checksum of those and the header."""
    edges = np.append(np.arange(0, entry["bytes"], BLOCK_BYTES), entry["bytes"]).data
    file.seek(len(header) + entry["bytes"])
    if len(checksums := file.read(size := CHECKSUM_BYTES * (len(edges) - 1))) < size:
        raise ValueError("it is cut short")
    if xxhash.xxh3_64_hexdigest(header + checksums) != entry["checksum"]:
        raise ValueError("its index does not match its checksum")
    return edges, checksums


def read_header(file: BinaryIO) -> bytes:
    """A safetensors file's header: its length, in 8 bytes, and its JSON."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(prefix := file.read(8), "little")
    if 8 + length > size:
        raise ValueError("it is cut short")
    return prefix + file.read(length)


_SMALL_BYTES = 2**16


class _Target(NamedTuple):
    number: int
    dtype: torch.dtype
    """The type in which the tensor was saved."""
    values: Tensor
    content: memoryview | None
    """The bytes of values that are on the host."""


_Copy = tuple[int, int, _Target, Overlap]
"""The start and the stop of the bytes of a file that an overlap needs, and where they go."""


class CheckpointReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, manifest = checkpoint, checkpoint.manifest
        self._entries, self._tensors, layouts = migrate_index(
            checkpoint.files, manifest.files, manifest.tensors, manifest.layouts
        )
        self._index, self._numbers = SliceIndex(self._tensors, layouts), {key: n for n, key in enumerate(self._tensors)}
        self._files: dict[int, RankFile] = {}
        self._buffer = torch.empty(0, dtype=torch.uint8)

    @property
    def weights(self) -> dict[str, dict[str, Any]]:
        return {key.removeprefix("weight/"): entry for key, entry in self._tensors.items() if key.startswith("weight/")}

    def dtype_of(self, name: str) -> torch.dtype:
        return DTYPES_BY_NAME[self._tensors[f"weight/{name}"]["dtype"]]

    def weight(self, name: str) -> Tensor:
        values = torch.empty(self._tensors[f"weight/{name}"]["shape"], dtype=self.dtype_of(name))
        return self.load_weights({name: values})[name]

    def load_weights(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Fill whole tensors, which may have any type. One call reads each file once, so ask for many at a time."""
        self.load(
            TensorShard("weight", name, tuple(each.shape), each.view(-1), Region.flat(0, math.prod(each.shape)))
            for name, each in tensors.items()
        )
        return tensors

    def load(self, shards: Iterable[TensorShard]) -> None:
        wanted: dict[int, tuple[list[_Target], list[Overlap]]] = defaultdict(lambda: ([], []))
        for shard in shards:
            saved = self._tensors.get(shard.key)
            if saved is None or tuple(saved["shape"]) != shard.shape:
                found = f"has the shape {saved['shape']}" if saved else "is missing"
                raise UserError(f"{self.checkpoint.path} is of another model: {shard.key} {list(shard.shape)} {found}")
            values = shard.values.detach()
            content = bytes_of(values) if values.is_cpu else None
            target = _Target(self._numbers[shard.key], DTYPES_BY_NAME[saved["dtype"]], values, content)
            for overlap in self._index.overlaps(shard.key, shard.region):
                targets, overlaps = wanted[overlap.file]  # A pair for each would keep the garbage collector busy.
                targets.append(target)
                overlaps.append(overlap)
        for number in sorted(wanted):
            self._load_from(number, zip(*wanted.pop(number), strict=True))
        self._buffer = self._buffer.new_empty(0)

    def verify(self) -> None:
        for name in self.checkpoint.files:
            self.verify_file(name)

    def verify_file(self, name: str) -> None:
        with closing(self._open(self.checkpoint.files.index(name))) as file:
            file.verify(self._room)

    def _open(self, number: int) -> RankFile:
        return RankFile(self.checkpoint.path, self._entries[number], self._index.starts_in(number))

    def _load_from(self, number: int, wanted: Iterable[tuple[_Target, Overlap]]) -> None:
        file = self._files[number] = self._files.get(number) or self._open(number)
        copies: list[_Copy] = []
        for target, overlap in wanted:
            place, size = file.starts[target.number], target.dtype.itemsize
            copies.append((place + size * overlap.saved.offset, place + size * overlap.stop, target, overlap))
        with closing(file):
            for start, stop, neighbours in _joined(copies):
                first = file.read(start, stop, self._room)
                _copy_out(self._buffer[: -(-(stop - first) // 8) * 8], first, neighbours)

    def _room(self, size: int) -> memoryview:
        """One buffer serves all reads, since fresh memory costs more than reading does."""
        if len(self._buffer) < size:
            self._buffer = torch.empty(-(-size // BLOCK_BYTES) * BLOCK_BYTES, dtype=torch.uint8)
        return self._buffer.numpy().data[:size]


def restore_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load a checkpoint's weights into a whole model. Under LoRA it holds only those that train."""
    reader, tensors = CheckpointReader(checkpoint), dict(model.named_parameters()) | persistent_buffers(model)
    if checkpoint.config.model.lora:
        tensors = {name: each for name, each in tensors.items() if each.requires_grad}
    if extra := sorted(reader.weights.keys() - tensors.keys()):
        raise UserError(f"{checkpoint.path} is of another model: the one that was built has no {extra[0]}")
    for tensor in tensors.values():
        tensor.data = tensor.data.contiguous()
    with torch.no_grad():
        reader.load_weights(tensors)


def _copy_out(read: Tensor, first: int, copies: list[_Copy]) -> None:
    """`read` has a file's bytes from `first` on. Small ranges go as bytes, since a call of torch would cost more."""
    converted: dict[tuple[torch.dtype, torch.dtype], memoryview] = {}
    for start, stop, (_, dtype, values, content), (_, saved, _, wanted) in copies:
        at = (start - first) // dtype.itemsize
        if content is None or len(saved.size) > 1 or stop - start > _SMALL_BYTES:
            wanted.of(values).copy_(read.view(dtype).as_strided(saved.size, saved.stride, at))
            continue
        if (types := (dtype, values.dtype)) not in converted:
            converted[types] = bytes_of(read.view(dtype).to(values.dtype))
        size, (length,) = types[1].itemsize, saved.size
        to = size * wanted.offset
        content[to : to + size * length] = converted[types][size * at : size * (at + length)]


def _joined(copies: list[_Copy]) -> Iterator[tuple[int, int, list[_Copy]]]:
    """The copies that are worth one read, after the range of that read."""
    start = stop = 0
    neighbours: list[_Copy] = []
    for copy in sorted(copies, key=itemgetter(0)):
        if neighbours and (copy[0] > stop + BLOCK_BYTES or copy[1] > start + READ_BYTES):
            yield start, stop, neighbours
            neighbours = []
        start, stop = (start, max(stop, copy[1])) if neighbours else copy[:2]
        neighbours.append(copy)
    if neighbours:
        yield start, stop, neighbours
