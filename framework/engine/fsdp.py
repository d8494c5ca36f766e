"""torch's FSDP2, with copies of the sharded model (HSDP), tensor parallelism and expert parallelism."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.distributed.world import World
from framework.engine.base import Engine
from framework.engine.config import EngineConfig
from framework.engine.sharded_model import ShardedModel
from framework.engine.shards import TensorShard
from framework.model.building.placement import Placement, WeightSource, fill_with_stand_in, taken_from
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_with_loss import Loss, ModelWithLoss
from framework.model.structure import is_stock, meta_copy, persistent_buffers
from framework.optim.state import FlatSlice, moments


class FSDPEngine(Engine):
    """The optimizer works on each rank's shards as plain tensors, since it cannot mix DTensors of several meshes."""

    forward_is_collective = True
    placement: "_Sharding"

    def __init__(self, world: World, config: EngineConfig, accelerator: Any) -> None:
        super().__init__(world, config, accelerator)
        self.placement = _Sharding(config, world)

    def prepare(self, module: ModelWithLoss, optimizer: Callable[[], torch.optim.Optimizer]) -> None:
        self._take_optimizer(module, optimizer())
        self._sharded, shards = self.placement.sharded, self.placement.sharded.shards
        slices = {
            name: FlatSlice(shard.parameter.shape, nn.Parameter(shard.values), 0, shard.region)
            for name, shard in shards.items()
            if shard.parameter.requires_grad
        }
        flats = {shards[name].parameter: part.flat for name, part in slices.items()}
        for group in self.optimizer.param_groups:
            group["params"] = [flats[parameter] for parameter in group["params"]]
        self._use_slices(slices)
        shares = [1 / shards[name].copies for name in self.slices]
        self._shares = torch.tensor(shares, dtype=torch.float64, device=self.world.device)
        self.resources.enter_context(self.model.register_forward_hook(self._after_model_call))
        self.resources.enter_context(self._own_time.leave_out_gathering(self.model))

    def _after_model_call(self, model: Any, *_: object) -> None:
        """Outside a step no backward pass follows, which would let go of the gathered embedding and head."""
        if self.module.context.micro is None or not torch.is_grad_enabled():
            model.reshard()

    def _autocast(self) -> AbstractContextManager[Any]:
        """A user's own code may count on autocast to keep a softmax or a loss in fp32."""
        is_needed = self.config.precision != "fp32" and not self.placement.is_stock
        return torch.autocast(self.world.device.type, self.config.dtype) if is_needed else nullcontext()

    def _accumulate(self, micro: MicroBatch, weight: float, loss_scale: float, *, first: bool, last: bool) -> Loss:
        self._sharded.before_backward(last=last)
        with self._autocast(), self._own_time.counting():
            loss = self.module(micro)
        (loss.total * (weight * loss_scale)).backward()
        return loss

    def _finish_backward(self) -> None:
        for name, gradient in self._sharded.take_gradients().items():
            self.slices[name].flat.grad = gradient

    def _update(self, statistics: Tensor, loss_scale: float) -> tuple[list[float], float]:
        gradients: list[Any] = [part.flat.grad for part in self.slices.values()]
        # On CPU a norm in fp32 loses digits.
        norms = torch._foreach_norm(gradients, dtype=torch.float64 if self.world.device.type == "cpu" else None)
        squares = (torch.stack(norms).double().square() * self._shares).sum(0, keepdim=True)
        dist.all_reduce(squares)
        scale = loss_scale * self.config.dims.gradient_ranks
        *sums, norm = torch.cat([statistics, squares.sqrt() / scale]).tolist()
        self._clip_and_step(gradients, norm, scale)
        self.optimizer.zero_grad()
        return sums, norm

    def _trained_shards(self, name: str, parameter: nn.Parameter) -> Iterator[TensorShard]:
        flat = self.slices[name].flat
        state = moments(self.optimizer, flat, self._moments[self._sharded.shards[name].parameter])
        for kind, values in {"weight": flat.detach(), **state}.items():
            yield self._shard(kind, name, values)

    def _frozen_shards(self, name: str, parameter: nn.Parameter) -> Iterator[TensorShard]:
        yield self._shard("weight", name, self._sharded.shards[name].values)

    def _shard(self, kind: str, name: str, values: Tensor) -> TensorShard:
        shard = self._sharded.shards[name]
        return TensorShard(kind, name, tuple(shard.parameter.shape), values, shard.region, shard.copies, shard.copy)

    @torch.no_grad()
    def hand_back(self) -> None:
        """Frozen weights were rounded and have not changed, so the user's own stay."""
        given = self.placement.given
        assert given is not None
        for name, part in self.slices.items():
            given.get_parameter(name).copy_(self._shard("weight", name, part.flat).gathered(self.world))
        for name, buffer in persistent_buffers(self.model).items():
            given.get_buffer(name).copy_(buffer)


class _Sharding(Placement):
    sharded: ShardedModel
    is_stock: bool
    """Whether the model was a stock one before FSDP2 hooked it."""

    def __init__(self, config: EngineConfig, world: World) -> None:
        super().__init__(torch.float32, world)
        self._config = config
        self.given: nn.Module | None = None

    def place(self, model: nn.Module, source: WeightSource | None) -> nn.Module:
        self.is_stock = is_stock(model)
        self.sharded = ShardedModel(model, self._config.dims, self._config.dtype, self.world.device)
        if source is None:
            for name, shard in self.sharded.shards.items():
                fill_with_stand_in(shard.values, name, shard.parameter.shape)
            return model
        for name, values in self._weights(model, source):
            self.sharded.shards[name].take_from(values)
        return model

    def adopt(self, model: nn.Module) -> nn.Module:
        """FSDP2 changes a model for good, so a copy is trained."""
        self.given = model
        return self.place(meta_copy(model), taken_from(model))
