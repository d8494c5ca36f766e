"""A group of ranks whose collectives have gradients and can be compiled."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed._functional_collectives  # It gives the operators their gradients.
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

_ops = torch.ops._c10d_functional


@dataclass(frozen=True)
class Group:
    """Each method's gradient is its exact transpose, so autograd differentiates the sum of the ranks' losses."""

    name: str
    size: int
    rank: int

    @classmethod
    def of(cls, mesh: DeviceMesh) -> Self:
        return cls(mesh.get_group().group_name, mesh.size(), mesh.get_local_rank())

    def sum(self, values: Tensor) -> Tensor:
        return _ops.wait_tensor(_ops.all_reduce(values.contiguous(), "sum", self.name))

    def gather(self, values: Tensor) -> Tensor:
        """The ranks' values, one after the other along the first dimension."""
        return _ops.wait_tensor(_ops.all_gather_into_tensor(values.contiguous(), self.size, self.name))

    def scatter_sum(self, values: Tensor) -> Tensor:
        """This rank's part of the sum, along the first dimension."""
        return _ops.wait_tensor(_ops.reduce_scatter_tensor(values.contiguous(), "sum", self.size, self.name))

    def exchange(self, rows: Tensor, received: list[int], sent: list[int]) -> Tensor:
        """Send each rank its number of the rows, and return those that come from all of them."""
        return _ops.wait_tensor(_ops.all_to_all_single(rows, received, sent, self.name))

    def own(self, values: Tensor, dim: int) -> Tensor:
        return values.narrow(dim, *chunk_bounds(values.shape[dim], self.size, self.rank))

    def join(self, values: Tensor, dim: int, size: int) -> Tensor:
        """The inverse of `own`, for a dimension that had this size."""
        values = values.movedim(dim, 0)
        missing = -(-size // self.size) - len(values)
        padded = F.pad(values, (0, 0) * (values.ndim - 1) + (0, missing)) if missing else values
        return self.gather(padded)[:size].movedim(0, dim).contiguous()


def chunk_bounds(size: int, ranks: int, rank: int) -> tuple[int, int]:
    """The start and the length of a rank's chunk, as DTensor and FSDP2 cut it. The last ranks may get nothing."""
    length = -(-size // ranks)
    first = min(length * rank, size)
    return first, min(length, size - first)
