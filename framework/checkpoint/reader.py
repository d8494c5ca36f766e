"""Reading any region of a checkpoint's tensors, whichever ranks wrote it. It takes the files one at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from framework.checkpoint.index import Overlap, SliceIndex
from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.parent import misfits
from framework.checkpoint.rank_file import READ_BYTES, BlockFile, RankFile, SliceFile
from framework.checkpoint.tensors import BLOCK_BYTES, DTYPES_BY_NAME, bytes_of
from framework.distributed.region import Region
from framework.engine import TensorShard
from framework.errors import UserError
from framework.model.structure import persistent_buffers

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
        self.checkpoint, self._tensors = checkpoint, checkpoint.manifest["tensors"]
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
        if manifest["format_version"] == 1:
            return SliceFile(folder / manifest["files"][number], self._index.slices_by_file[number])
        return BlockFile(folder, manifest["files"][number])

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
