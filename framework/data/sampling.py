"""A seeded sample of a source's text that is even across its folders, their files, and the length of each file."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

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

    def __init__(self, files: Sequence[File], source: Source, seed: int, taken: Sequence[Part] = ()) -> None:
        self._source, self._seed = source, seed
        self._left: dict[str, list[Slice]] = defaultdict(list)
        for each in parts.unread(files, taken):
            self._left[each.file.name].append(each)
        # A file that was used up keeps its place, so that deleting it changes no later sample.
        everything = {file.name: file for file in (*(each.file for part in taken for each in part), *files)}
        self._folders: dict[str, list[File]] = defaultdict(list)
        for file in sorted(everything.values(), key=lambda file: (file.url.split("/"), file.member)):
            self._folders[file.url.rpartition("/")[0]].append(file)
        self.total = sum(file.size for file in everything.values()) or 1
        self.smallest = max(1, min(_SMALL_SLICE, self.total // (2 * _SLICES)))
        """The size of the smallest slices, in bytes."""

    def draw(self, size: float) -> list[Part]:
        """About `size` more bytes, but at least one slice unless none is left. Any start of the parts is even too."""
        unit = max(self.smallest, min(2 ** int(size / _SLICES / 2).bit_length(), parts.PART_BYTES))
        folders = []
        for number, files in enumerate(self._folders.values()):
            slices = self._of_folder(files, unit, size, derive_key(self._seed, "folder", number))
            if first := next(slices, None):
                totals = sum(file.size for file in files), sum(map(self._given, files))
                folders.append(_Stream(number, *totals, first.size, chain([first], slices)))
        chosen, total = [], 0
        for each in _interleaved(folders, derive_key(self._seed, "folders")):
            chosen.append(each)
            if (total := total + each.size) >= size:
                break
        for each in chosen:
            gaps = self._left[each.file.name]
            at = next(at for at, gap in enumerate(gaps) if gap.start <= each.start and each.stop <= gap.stop)
            rest = gaps[at]._replace(stop=each.start), gaps[at]._replace(start=each.stop)
            gaps[at : at + 1] = [gap for gap in rest if gap.size]
        return list(parts.grouped(chosen, max(unit, _SMALL_PART)))

    def _given(self, file: File) -> int:
        return file.size - sum(gap.size for gap in self._left[file.name])

    def _of_folder(self, files: list[File], unit: int, wanted: float, key: int) -> Iterator[Slice]:
        streams = []
        for number, file in enumerate(files):
            if self._left[file.name]:
                size = self._slice_size(file, unit, wanted) if file.size > unit else file.size
                streams.append(
                    _Stream(number, file.size, self._given(file), size, self._slices(file, size, key + number))
                )
        return _interleaved(streams, key)

    def _slice_size(self, file: File, unit: int, wanted: float) -> int:
        if FORMATS[file.format].holds_tokens or (file.format == "text" and self._source.document == "file"):
            return file.size
        # Each slice of a file that cannot be read from its middle reads it from its start, so it gives only one.
        return unit if may_seek(file, self._source) else max(unit, int(file.size * min(1.0, wanted / self.total)))

    def _slices(self, file: File, size: int, key: int) -> Iterator[Slice]:
        """What is left of a file, in slices of about `size` bytes."""
        gaps = self._left[file.name]
        counts = [max(1, round(gap.size / max(1, size))) for gap in gaps]
        is_anywhere = file.size <= DEALT_BYTES or may_seek(file, self._source)
        for index in _spread(sum(counts), key) if is_anywhere else range(sum(counts)):
            for gap, count in zip(gaps, counts, strict=True):
                if 0 <= index < count:
                    yield Slice(file, *(gap.start + gap.size * edge // count for edge in (index, index + 1)))
                index -= count


class _Stream(NamedTuple):
    """The slices of a file or of a folder."""

    number: int
    total: int
    given: int
    """The bytes that have been taken from it."""
    size: int
    """That of its next slice, about."""
    slices: Iterator[Slice]


def _interleaved(streams: Sequence[_Stream], key: int) -> Iterator[Slice]:
    """Merge the streams so that each has given about the same share of its bytes. A seeded offset breaks the ties."""

    def ranked(stream: _Stream) -> tuple[float, _Stream]:
        offset = (key / 2**64 + stream.number * GOLDEN) % 1
        return (stream.given + offset * stream.size) / stream.total if stream.total else offset, stream

    heapq.heapify(heap := list(map(ranked, streams)))
    while heap:
        _, stream = heapq.heappop(heap)
        if each := next(stream.slices, None):
            yield each
            heapq.heappush(heap, ranked(stream._replace(given=stream.given + each.size)))


def _spread(count: int, key: int) -> Iterator[int]:
    """A permutation of `range(count)`, any start of which lies almost evenly."""
    stride, first = round(count * GOLDEN), derive_key(key) % count
    while math.gcd(stride, count) > 1:
        stride += 1
    return ((first + stride * index) % count for index in range(count))
