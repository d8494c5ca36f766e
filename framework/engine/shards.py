"""The parts of the model's tensors that one rank holds."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from framework.distributed.parallel_dims import Region
from framework.distributed.world import World
from framework.system.errors import UserError


@dataclass(frozen=True)
class TensorShard:
    """The part of a weight, or of its optimizer state, that this rank holds."""

    kind: str
    name: str
    shape: tuple[int, ...]
    values: Tensor
    """A flat view: writing to it changes the engine's state."""
    region: Region
    copies: int = 1
    """How many ranks hold this same part."""
    copy: int = 0
    """This rank's place among them."""

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.name}"

    def gathered(self, world: World) -> Tensor:
        """The whole tensor. This is a collective call."""
        whole = torch.zeros(self.shape, dtype=self.values.dtype, device=world.device)
        if self.copy == 0:
            own = self.region.of(whole)
            own.copy_(self.values.view(own.shape))
        if world.size > 1:
            dist.all_reduce(whole)
        return whole


class WeightShards(dict[str, Tensor]):
    """This rank's flat part of each trained weight, by name. In a callback's state it resumes on any layout."""

    def __init__(self, shards: Iterable[TensorShard], world: World) -> None:
        self._shards, self._world = {shard.name: shard for shard in shards}, world
        super().__init__({name: shard.values for name, shard in self._shards.items()})

    def clone(self) -> "WeightShards":
        return self.like({name: values.clone() for name, values in self.items()})

    def gather(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole tensor in turn, on the host. Every rank must go through all of them."""
        return ((shard.name, shard.gathered(self._world).cpu()) for shard in self.as_shards())

    def like(self, values: Mapping[str, Tensor]) -> "WeightShards":
        """Shards with the same names and regions, and other values."""
        for name, tensor in values.items():
            if name not in self._shards or tensor.shape != self._shards[name].values.shape:
                raise UserError(f"What run.weights() gave must keep its names and sizes, and {name} has not")
        return WeightShards((replace(self._shards[name], values=each) for name, each in values.items()), self._world)

    def as_shards(self) -> list[TensorShard]:
        return list(self.like(self)._shards.values())
