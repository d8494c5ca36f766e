"""A seeded sample of a source's text that is even across its folders, their files, and the length of each file."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

from framework.config.data import Source
from framework.data import parts
from framework.data.listing import FORMATS
from framework.data.order import GOLDEN, derive_key
from framework.data.readers import DEALT_BYTES, may_seek
from framework.data.stock import File, Part, Slice

_SLICES, _SMALL_SLICE = 64, 4 << 20
"""A sample has about this many slices. Smaller ones would waste requests, so only a small source is cut finer."""
_SMALL_PART = 1 << 20


class Sampler:
    """Draws from the text that `taken` leaves. The same names and sizes give the same sample in any place."""

    def __init__(self, files: Sequence[File], source: Source, seed: int, taken: Iterable[Part] = ()) -> None:
        self._source, self._seed, self._taken = source, seed, list(taken)
        self._listed = {file.name: file for file in files}
        # A file that was used up keeps its place, so that deleting it changes no later sample.
        everything = {each.file.name: each.file for part in self._taken for each in part} | self._listed
        self._files = sorted(everything.values(), key=lambda file: (file.url.split("/"), file.member))
        self.total = sum(file.size for file in self._files) or 1
        self.smallest = max(1, min(_SMALL_SLICE, self.total // (2 * _SLICES)))
        """The size of the smallest slices, in bytes."""

    def draw(self, size: float) -> list[Part]:
        """About `size` more bytes, but at least one slice unless none is left. Any start of the parts is even too."""
        unit = int(max(self.smallest, min(2 ** int(size / _SLICES / 2).bit_length(), parts.PART_BYTES)))
        left: dict[File, list[Slice]] = defaultdict(list)
        for each in parts.unread(self._listed.values(), self._taken):
            left[each.file].append(each)
        folders: dict[str, list[File]] = defaultdict(list)
        for file in self._files:
            folders[file.url.rpartition("/")[0]].append(file)

        def of_folder(files: list[File], number: int) -> Iterator[Slice]:
            key = derive_key(self._seed, "folder", number)
            in_files = [self._slices(left[file], unit, size, key + index) for index, file in enumerate(files)]
            return _interleaved(in_files, [[file] for file in files], rest, key)

        rest = Counter({file: sum(each.size for each in slices) for file, slices in left.items()})
        in_folders = [of_folder(files, number) for number, files in enumerate(folders.values())]
        chosen, total = [], 0
        for each in _interleaved(in_folders, list(folders.values()), rest, derive_key(self._seed, "folders")):
            chosen.append(each)
            if (total := total + each.size) >= size:
                break
        self._taken += (drawn := list(parts.grouped(chosen, max(unit, _SMALL_PART))))
        return drawn

    def _slices(self, left: list[Slice], unit: int, wanted: float, key: int) -> Iterator[Slice]:
        """What is left of one file, in slices of about `unit` bytes."""
        if not left:
            return
        file, source = left[0].file, self._source
        if FORMATS[file.format].holds_tokens or (file.format == "text" and source.document == "file"):
            yield from left
            return
        if not (seeks := may_seek(file, source)):  # Each slice reads the file from its start, so it gives but one.
            unit = max(unit, int(file.size * min(1.0, wanted / self.total)))
        counts = [max(1, round(each.size / unit)) for each in left]
        for index in _spread(sum(counts), key) if seeks or file.size <= DEALT_BYTES else range(sum(counts)):
            for gap, count in zip(left, counts, strict=True):
                if 0 <= index < count:
                    yield Slice(file, *(gap.start + gap.size * edge // count for edge in (index, index + 1)))
                index -= count


def _interleaved(
    streams: Sequence[Iterator[Slice]], files: Sequence[list[File]], rest: Counter[File], key: int
) -> Iterator[Slice]:
    """Merge the streams so that each has given about the same share of its `files`, of which the `rest` is unread."""

    def ranked(index: int) -> Iterator[tuple[float, Slice]]:
        total, offset = sum(file.size for file in files[index]), (key / 2**64 + index * GOLDEN) % 1
        given = total - sum(rest[file] for file in files[index])
        for each in streams[index]:
            yield (given + offset * each.size) / total if total else offset, each
            given += each.size

    return map(itemgetter(1), heapq.merge(*map(ranked, range(len(streams))), key=itemgetter(0)))


def _spread(count: int, key: int) -> Iterator[int]:
    """A permutation of `range(count)`, any start of which lies almost evenly."""
    stride, first = round(count * GOLDEN), derive_key(key) % count
    while math.gcd(stride, count) > 1:
        stride += 1
    return ((first + stride * index) % count for index in range(count))
