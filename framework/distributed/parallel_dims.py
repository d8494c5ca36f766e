"""How the ranks divide the work among themselves, and the regions of a tensor that they hold."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from framework.config.schema import ParallelConfig
from framework.system.errors import UserError
from framework.system.logs import counted


@dataclass(frozen=True)
class ParallelDims:
    """The size of each axis of parallelism, and this rank's place on it.

    The ranks are one grid in three ways. The last axis of each joins neighbours, which share a node.

    - Rows: data x sequence x tensor. The ranks of one place on the first axis have the same rows.
    - Weights: replicate x shard x tensor. Gradients are summed over the first two axes.
    - Experts: replicate x expert shard x expert.
    """

    ranks: int = 1
    rank: int = 0
    sequence: int = 1
    fsdp: bool = False
    replicate: int = 1
    tensor: int = 1
    expert: int = 1

    @classmethod
    def of(cls, config: ParallelConfig, ranks: int, rank: int = 0) -> Self:
        for keys in (("sequence", "tensor"), ("replicate", "tensor"), ("replicate", "expert")):
            first, second = sizes = [getattr(config, key) for key in keys]
            if ranks % (first * second):
                stated = [f"parallel.{key} is {size}" for key, size in zip(keys, sizes, strict=True) if size > 1]
                raise UserError(
                    f"{' and '.join(stated)}, which needs a multiple of {first * second} ranks, but the job has "
                    f"{counted(ranks, 'rank')}. Change the layout, or start another number of ranks."
                )
        return cls(ranks, rank, config.sequence, config.uses_fsdp, config.replicate, config.tensor, config.expert)

    @property
    def dp_size(self) -> int:
        """Into how many parts the global batch is divided."""
        return self.ranks // (self.sequence * self.tensor)

    @property
    def dp_rank(self) -> int:
        return self.rank // (self.sequence * self.tensor)

    @property
    def sequence_rank(self) -> int:
        return self.rank // self.tensor % self.sequence

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor

    @property
    def replica(self) -> int:
        return self.rank // (self.ranks // self.replicate)

    @property
    def gradient_ranks(self) -> int:
        """How many ranks compute gradients on different tokens."""
        return self.ranks // self.tensor

    @property
    def shard(self) -> int:
        return self.gradient_ranks // self.replicate

    @property
    def expert_shard(self) -> int:
        return self.ranks // (self.replicate * self.expert)

    @property
    def counts_rows(self) -> bool:
        """Whether this rank reports its rows' counts. Ranks that share rows do so once, so no sum has them twice."""
        return self.sequence_rank == self.tensor_rank == 0

    @property
    def counts_loss(self) -> bool:
        """Whether this rank reports its loss. Ranks that compute the same loss do so once, so no sum has it twice."""
        return self.tensor_rank == 0

    def row_mesh(self, device: str) -> DeviceMesh:
        """The grid of the rows. The first call for each mesh is a collective one."""
        return _mesh(device, data=self.dp_size, sequence=self.sequence, tensor=self.tensor)

    def weight_mesh(self, device: str) -> DeviceMesh:
        return _mesh(device, replicate=self.replicate, shard=self.shard, tensor=self.tensor)

    def expert_mesh(self, device: str) -> DeviceMesh:
        return _mesh(device, replicate=self.replicate, shard=self.expert_shard, expert=self.expert)

    def replica_group(self, device: str) -> dist.ProcessGroup | None:
        """The ranks that together hold one copy of the model. None stands for all."""
        if self.replicate == 1:
            return None
        return _mesh(device, replicate=self.replicate, replica=self.ranks // self.replicate).get_group("replica")

    @property
    def splits(self) -> dict[str, int]:
        """The keys of `parallel` that are above 1."""
        sizes = {key: getattr(self, key) for key in ("replicate", "tensor", "expert", "sequence")}
        return {key: size for key, size in sizes.items() if size > 1}


@cache
def _mesh(device: str, **sizes: int) -> DeviceMesh:
    """A device mesh, whose process groups last as long as the process."""
    return init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


@dataclass(frozen=True)
class Sharding:
    """How an engine spreads the model's state over the ranks."""

    dims: ParallelDims = ParallelDims()
    stage: int = 0
    """ZeRO's stage, which is 0 without ZeRO."""
    offload_optimizer: bool = False
    offload_parameters: bool = False
    secondary_ranks: int | None = None
    """Under hierarchical partitioning, the ranks that share a second copy of the weights."""

    @property
    def ranks(self) -> int:
        return self.dims.ranks

    @property
    def is_partitioned(self) -> bool:
        """Whether a rank has only a share of the optimizer's state."""
        return bool(self.stage) or self.dims.fsdp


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
