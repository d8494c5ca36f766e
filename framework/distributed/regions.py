"""The region of a tensor that a rank holds, and the values that two regions share."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from torch import Tensor


class Window(NamedTuple):
    """Some of a region's values, as `as_strided` takes them."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @property
    def stop(self) -> int:
        return self.offset + sum((size - 1) * stride for size, stride in zip(self.size, self.stride, strict=True)) + 1

    def of(self, values: Tensor) -> Tensor:
        return values.as_strided(self.size, self.stride, values.storage_offset() + self.offset)


class Region(NamedTuple):
    """A range of the flattened tensor if it has one dimension, and otherwise a box. Its values are in row order."""

    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def flat(cls, offset: int, length: int) -> Self:
        return cls((offset,), (length,))

    @classmethod
    def box(cls, shape: Sequence[int], start: Sequence[int], size: Sequence[int]) -> Self:
        """The region of a box in a tensor of `shape`. A box of whole rows becomes a range."""
        if not math.prod(size):
            return cls.flat(0, 0)
        if tuple(size[1:]) == tuple(shape[1:]):
            return cls.flat(start[0] * math.prod(shape[1:]), math.prod(size))
        return cls(tuple(start), tuple(size))

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    def of(self, tensor: Tensor) -> Tensor:
        """This region of the whole tensor, as a view."""
        spans = tuple(slice(start, start + size) for start, size in zip(self.start, self.size, strict=True))
        return tensor.view(-1)[spans] if len(spans) == 1 else tensor[spans]

    def in_rows(self, shape: Sequence[int], rows: range) -> tuple[int, Self]:
        """The part of this region in `tensor[rows]`: how many values come before that part, and its region there."""
        unit = math.prod(shape[1:]) if len(self.start) == 1 else 1
        first, last = max(self.start[0], rows.start * unit), min(self.start[0] + self.size[0], rows.stop * unit)
        if first >= last:
            return 0, self.flat(0, 0)
        part = type(self)((first - rows.start * unit, *self.start[1:]), (last - first, *self.size[1:]))
        return (first - self.start[0]) * math.prod(self.size[1:]), part


def overlaps(shape: Sequence[int], one: Region, other: Region) -> Iterator[tuple[Window, Window]]:
    """The values that two regions of a tensor share, as pairs of windows on the first one's and the other's."""
    if len(one.start) == len(other.start) == 1:
        shape = (math.prod(shape),)
    for box, offset in _boxes(shape, one):
        for other_box, other_offset in _boxes(shape, other):
            start = tuple(map(max, box.start, other_box.start))
            stops = map(min, map(int.__add__, *box), map(int.__add__, *other_box))
            shared = Region(start, tuple(map(int.__sub__, stops, start)))
            if min(shared.size) > 0:
                yield _window(shared, box, offset), _window(shared, other_box, other_offset)


def _window(shared: Region, box: Region, offset: int) -> Window:
    strides = tuple(math.prod(box.size[dim + 1 :]) for dim in range(len(box.size)))
    steps = map(int.__sub__, shared.start, box.start)
    return Window(shared.size, strides, offset + sum(map(int.__mul__, steps, strides)))


def _boxes(shape: Sequence[int], region: Region) -> Iterator[tuple[Region, int]]:
    """The boxes that make up a region, each with the number of values before it. A range may cut a row at each end."""
    if len(region.start) == len(shape):
        yield region, 0
        return
    (at,), (length,) = region
    row, done = math.prod(shape[1:]), 0
    while done < length:
        index, column = divmod(at + done, row)
        if rows := 0 if column else (length - done) // row:
            yield Region((index, *[0] * len(shape[1:])), (rows, *shape[1:])), done
            done += rows * row
            continue
        part = min(length - done, row - column)
        for box, offset in _boxes(shape[1:], Region.flat(column, part)):
            yield Region((index, *box.start), (1, *box.size)), done + offset
        done += part
