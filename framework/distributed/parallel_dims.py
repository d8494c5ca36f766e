"""How the ranks of a job divide the work among themselves."""

from dataclasses import dataclass

import torch.distributed as dist


@dataclass(frozen=True)
class ParallelDims:
    """The size of each axis of parallelism, this rank's place on it, and its process group.

    Data parallelism is the only axis so far. Code that splits a batch, averages gradients or shards the optimizer
    still asks here, and leaves `World.size` to code that means every process.
    """

    dp_size: int = 1
    dp_rank: int = 0

    @property
    def dp_group(self) -> dist.ProcessGroup | None:
        """None in a process that has no peers."""
        return dist.group.WORLD


@dataclass(frozen=True)
class Sharding:
    """How ZeRO spreads the model's state over the data-parallel ranks."""

    ranks: int = 1
    stage: int = 0
    offload_optimizer: bool = False
    offload_parameters: bool = False
    secondary_ranks: int | None = None
    """Under hierarchical partitioning, the ranks that share a second copy of the weights."""
