"""How the ranks divide the work and the model's state among themselves."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from framework.config.schema import ParallelConfig
from framework.system.errors import UserError
from framework.system.logs import counted

_AXES = ("pipeline", "replicate", "tensor", "expert", "sequence")


@dataclass(frozen=True)
class ParallelDims:
    """The size of each axis of parallelism, and this rank's place on it.

    Each stage of a pipeline has a run of the ranks, which is one grid in three ways. The last axis of each joins
    neighbours, which share a node.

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
    pipeline: int = 1

    @classmethod
    def of(cls, config: ParallelConfig, ranks: int, rank: int = 0) -> Self:
        for keys in (("sequence", "tensor"), ("replicate", "tensor"), ("replicate", "expert")):
            sizes = {key: getattr(config, key) for key in (*keys, "pipeline")}
            if ranks % (needed := math.prod(sizes.values())):
                stated = [f"parallel.{key} is {size}" for key, size in sizes.items() if size > 1]
                raise UserError(
                    f"{' and '.join(stated)}, which needs a multiple of {needed} ranks, but the job has "
                    f"{counted(ranks, 'rank')}. Change the layout, or start another number of ranks."
                )
        return cls(ranks, rank, fsdp=config.uses_fsdp, **{key: getattr(config, key) for key in _AXES})

    @property
    def stage_ranks(self) -> int:
        return self.ranks // self.pipeline

    @property
    def stage(self) -> int:
        return self.rank // self.stage_ranks

    @property
    def dp_size(self) -> int:
        """Into how many parts the global batch is divided."""
        return self.stage_ranks // (self.sequence * self.tensor)

    @property
    def dp_rank(self) -> int:
        return self.rank % self.stage_ranks // (self.sequence * self.tensor)

    @property
    def sequence_rank(self) -> int:
        return self.rank // self.tensor % self.sequence

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor

    @property
    def replica(self) -> int:
        return self.rank % self.stage_ranks // (self.stage_ranks // self.replicate)

    @property
    def gradient_ranks(self) -> int:
        """How many ranks compute gradients on different tokens."""
        return self.stage_ranks // self.tensor

    @property
    def shard(self) -> int:
        return self.gradient_ranks // self.replicate

    @property
    def expert_shard(self) -> int:
        return self.stage_ranks // (self.replicate * self.expert)

    @property
    def counts_rows(self) -> bool:
        """Whether this rank reports its rows' counts. Ranks that share rows do so once, so no sum has them twice."""
        return self.sequence_rank == self.tensor_rank == self.stage == 0

    @property
    def counts_loss(self) -> bool:
        """Whether this rank reports its loss. Ranks that compute the same loss do so once, so no sum has it twice."""
        return self.tensor_rank == 0

    def row_mesh(self, device: str) -> DeviceMesh:
        """The grid of the rows. The first call for each mesh is a collective one."""
        return _mesh(device, pipeline=self.pipeline, data=self.dp_size, sequence=self.sequence, tensor=self.tensor)

    def weight_mesh(self, device: str) -> DeviceMesh:
        return _mesh(device, pipeline=self.pipeline, replicate=self.replicate, shard=self.shard, tensor=self.tensor)

    def expert_mesh(self, device: str) -> DeviceMesh:
        sizes = {"replicate": self.replicate, "shard": self.expert_shard, "expert": self.expert}
        return _mesh(device, pipeline=self.pipeline, **sizes)

    def pipeline_group(self, device: str) -> dist.ProcessGroup:
        """The ranks that have this one's place in each stage."""
        return self.weight_mesh(device).get_group("pipeline")

    def replica_group(self, device: str) -> dist.ProcessGroup | None:
        """The ranks that together hold one copy of the model. None stands for all."""
        return None if self.replicate == 1 else _replica_group(device, self.ranks, self.pipeline, self.replicate)

    @property
    def rank_in_replica(self) -> int:
        each = self.stage_ranks // self.replicate
        return self.stage * each + self.rank % each

    @property
    def splits(self) -> dict[str, int]:
        """The keys of `parallel` that are above 1."""
        sizes = {key: getattr(self, key) for key in _AXES}
        return {key: size for key, size in sizes.items() if size > 1}


@cache
def _mesh(device: str, **sizes: int) -> DeviceMesh:
    """A device mesh, whose process groups last as long as the process."""
    return init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


@cache
def _replica_group(device: str, ranks: int, stages: int, copies: int) -> dist.ProcessGroup:
    grid = torch.arange(ranks).view(stages, copies, -1).transpose(0, 1).flatten(1)
    return DeviceMesh(device, grid).get_group(1)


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
