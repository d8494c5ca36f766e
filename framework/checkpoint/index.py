"""Which files hold which parts of a checkpoint's tensors.

A model's layers are split alike, so the manifest lists each way of splitting once, as a layout that tensors name.
"""

from array import array
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framework.checkpoint.manifest import Manifest
from framework.checkpoint.tensors import DTYPE_NAMES, DTYPES_BY_NAME
from framework.distributed.region import Region, Window, overlaps
from framework.engine import TensorShard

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
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._found: dict[object, list[Overlap]] = {}

    def overlaps(self, key: str, wanted: Region) -> list[Overlap]:
        entry = self._manifest.tensors[key]
        if "slices" in entry:
            slices = tuple((file, offset, length) for file, offset, length, _ in entry["slices"])
        else:
            slices = tuple(entry["layouts"])
        if (question := (slices, *entry["shape"], wanted)) not in self._found:
            if "layouts" in entry:
                slices = tuple(each for layout in slices for each in self._manifest.layouts[layout])
            self._found[question] = [
                Overlap(file, saved, saved.stop, mine)
                for file, *place in slices
                for saved, mine in overlaps(entry["shape"], _region(place), wanted)
            ]
        return self._found[question]

    def places_in(self, file: int) -> NDArray[np.int64]:
        """Where each tensor's slice starts in a file of version 2, which has them in the manifest's order."""
        sizes = np.zeros(len(self._manifest.tensors), np.int64)
        for numbers, itemsizes, length in self._layouts_by_file[file]:
            sizes[numbers] = length * itemsizes
        return sizes.cumsum() - sizes

    @cached_property
    def _layouts_by_file(self) -> dict[int, list[tuple[NDArray[np.int64], NDArray[np.int64], int]]]:
        """Each layout is given as the numbers and item sizes of its tensors, and the length of the file's slice."""
        members, found = defaultdict(list), defaultdict(list)
        for number, entry in enumerate(self._manifest.tensors.values()):
            for layout in entry["layouts"]:
                members[layout].append((number, DTYPES_BY_NAME[entry["dtype"]].itemsize))
        for layout, slices in enumerate(self._manifest.layouts):
            numbers, itemsizes = np.array(members[layout]).T
            for file, *place in slices:
                found[file].append((numbers, itemsizes, _region(place).numel))
        return found

    @cached_property
    def slices_by_file(self) -> dict[int, list[tuple[str, str, int, str]]]:
        """Version 1 lists every slice. Each is given here with its key, type, length and checksum."""
        found = defaultdict(list)
        for key, entry in self._manifest.tensors.items():
            for file, _, length, checksum in entry["slices"]:
                found[file].append((key, entry["dtype"], length, checksum))
        return found


def _region(place: list[int]) -> Region:
    return Region(tuple(place[: len(place) // 2]), tuple(place[len(place) // 2 :]))
