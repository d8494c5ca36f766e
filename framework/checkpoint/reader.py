"""Reading any region of a checkpoint's tensors, whichever ranks wrote it, and checking every byte that is read.

The safetensors library maps a file, so that a failed read kills the process, and it hides the system's error codes.
"""

import json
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
from numpy.typing import NDArray
from torch import Tensor, nn

from framework.checkpoint.index import Overlap, SliceIndex
from framework.checkpoint.manifest import Checkpoint, damage
from framework.checkpoint.tensors import BLOCK_BYTES, CHECKSUM_BYTES, DTYPES_BY_NAME, bytes_of
from framework.distributed.region import Region
from framework.engine import TensorShard
from framework.model.structure import persistent_buffers
from framework.run.parent import misfits
from framework.system.errors import UserError
from framework.system.remote import Location
from framework.system.retry import retry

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


_SMALL_BYTES = 2**16


class _Target(NamedTuple):
    number: int
    dtype: torch.dtype
    """The type in which it was saved."""
    values: Tensor
    content: memoryview | None
    """The bytes of values that are on the host."""


_Copy = tuple[int, int, _Target, Overlap]
"""It begins with the range of a file's bytes that it needs."""


class CheckpointReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._tensors = checkpoint, checkpoint.manifest.tensors
        self._index, self._numbers = SliceIndex(checkpoint.manifest), {key: n for n, key in enumerate(self._tensors)}
        self._files: dict[int, tuple[RankFile, NDArray[np.int64]]] = {}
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
        manifest, folder = self.checkpoint.manifest, self.checkpoint.path
        if manifest.format_version == 1:
            return SliceFile(folder / manifest.files[number], self._index.slices_by_file[number])
        return BlockFile(folder, manifest.files[number])

    def _load_from(self, number: int, wanted: Iterable[tuple[_Target, Overlap]]) -> None:
        if number not in self._files:
            file = self._open(number)
            places = file.places(self._numbers) if isinstance(file, SliceFile) else self._index.places_in(number)
            self._files[number] = file, places
        file, places = self._files[number]
        copies: list[_Copy] = []
        for target, overlap in wanted:
            place, size = places.item(target.number), target.dtype.itemsize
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
    """Into a whole model. Under LoRA a checkpoint holds only what trains."""
    if misfit := next(misfits(checkpoint, checkpoint.config, model, set()), None):
        raise UserError(f"{checkpoint.path} is of another model than the one that was built: {misfit}")
    reader, tensors = CheckpointReader(checkpoint), dict(model.named_parameters()) | persistent_buffers(model)
    for name in reader.weights:
        tensors[name].data = tensors[name].data.contiguous()
    with torch.no_grad():
        reader.load_weights({name: tensors[name] for name in reader.weights})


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
