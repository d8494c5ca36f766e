"""The engine on torch's FSDP2, and so for every layout that splits the weights."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from framework.distributed.world import World
from framework.engine.base import Engine, Sums, TensorShard, Totals
from framework.engine.config import EngineConfig
from framework.engine.sharded import ShardedModel
from framework.model.building.placement import Placement, WeightSource, fill_with_placeholder, taken_from
from framework.model.loss.model_call import MicroBatch
from framework.model.loss.model_with_loss import Loss
from framework.model.structure import is_stock, meta_copy, persistent_buffers
from framework.optim.state import FlatSlice


class FSDPEngine(Engine):
    """The optimizer works on each rank's shards as plain tensors, since it cannot mix DTensors of several meshes."""

    forward_is_collective = True
    placement: "_Sharding"

    def __init__(self, world: World, config: EngineConfig, accelerator: Any) -> None:
        super().__init__(world, config, accelerator)
        self.placement = _Sharding(config, world)

    def _flatten(self) -> dict[str, FlatSlice]:
        self._sharded = self.placement.sharded
        trained = {name: shard for name, shard in self._sharded.shards.items() if shard.parameter.requires_grad}
        flats = {shard.parameter: nn.Parameter(shard.values) for shard in trained.values()}
        for group in self.optimizer.param_groups:
            group["params"] = [flats[parameter] for parameter in group["params"]]
        shares = [1 / shard.copies for shard in trained.values()]
        self._shares = torch.tensor(shares, dtype=torch.float64, device=self.world.device)
        # A user's own code may count on autocast to keep a softmax or a loss in fp32.
        self._autocasts = self.config.precision != "fp32" and not self.placement.is_stock
        self.resources.enter_context(self.model.register_forward_hook(self._after_model_call))
        self.resources.enter_context(self._compute_time.leave_out_gathering(self.model))
        self.resources.enter_context(self._order.watch_gathering(self.model))
        return {
            name: FlatSlice(shard.parameter.shape, flats[shard.parameter], 0, shard.region)
            for name, shard in trained.items()
        }

    def _after_model_call(self, model: Any, *_: object) -> None:
        """Free the model's own unit after a callback's call, where no backward pass will."""
        if self.module.context.micro is None:
            model.reshard()

    @contextmanager
    def inference(self, *, long_rows: bool = False) -> Iterator[None]:
        stage = self._sharded.stage
        with (
            self._sharded.keeping_gathered(all_units=self.config.saving.stays_gathered or bool(stage)),
            stage.failing_together() if stage else nullcontext(),
            super().inference(long_rows=long_rows),
        ):
            yield

    def _run_passes(self, micro_batches: Iterable[MicroBatch], weight: float, loss_scale: float) -> Iterator[Loss]:
        def forward(micro: MicroBatch, **options: bool) -> Loss:
            with self._autocast(), self._compute_time.counting():
                return self.module(micro, **options)

        count, stay = self.config.accumulation, self.config.saving.stays_gathered
        with self._gathering():
            yield from self._sharded.run_passes(forward, micro_batches, count, weight * loss_scale, stay=stay)
        for name, gradient in self._sharded.take_gradients().items():
            self.slices[name].flat.grad = gradient

    def _gathering(self) -> AbstractContextManager[None]:
        dims = self.config.dims
        if not (self.config.fp8 and dims.shard > 1 and self.config.layout.facts.calls_layers):
            return nullcontext()
        from framework.engine.fp8_gathering import gathering_in_fp8  # torchao is an extra.

        group = dims.weight_mesh(self.world.device.type).get_group("shard")
        return gathering_in_fp8(self._sharded.units.values(), group, self.config.dtype)

    def _update(self, sums: Sums, loss_scale: float) -> tuple[Totals, float]:
        gradients: list[Any] = [part.flat.grad for part in self.slices.values()]
        # On CPU a norm in fp32 loses digits.
        norms = torch._foreach_norm(gradients, dtype=torch.float64 if self.world.device.type == "cpu" else None)
        totals = self._read(sums | {"squares": (torch.stack(norms).double().square() * self._shares).sum()})
        scale = loss_scale * self.config.dims.gradient_ranks
        norm = math.sqrt(totals["squares"][0]) / scale
        self._clip_and_step(gradients, norm, scale)
        self.optimizer.zero_grad()
        return totals, norm

    def _frozen_shard(self, name: str, parameter: nn.Parameter) -> TensorShard:
        return self._shard("weight", name, self._sharded.shards[name].values)

    def _shard(self, kind: str, name: str, values: Tensor) -> TensorShard:
        shard = self._sharded.shards[name]
        place = shard.region, shard.copies, shard.copy, shard.stages
        return TensorShard(kind, name, tuple(shard.parameter.shape), values, *place)

    @torch.no_grad()
    def hand_back(self) -> None:
        """Copy the trained weights and the buffers. The user's frozen weights stay, since ours were rounded."""
        given = self.placement.given
        assert given is not None
        for name, part in self.slices.items():
            given.get_parameter(name).copy_(self._shard("weight", name, part.flat).gathered(self.world))
        for name, buffer in persistent_buffers(self.model).items():
            given.get_buffer(name).copy_(buffer)


class _Sharding(Placement):
    """Shards the model first, and then keeps only this rank's part of each weight."""

    sharded: ShardedModel
    is_stock: bool
    """Whether the model was a stock one before FSDP2 hooked it."""

    def __init__(self, config: EngineConfig, world: World) -> None:
        super().__init__(torch.float32, world)
        self._config = config
        self.given: nn.Module | None = None

    def place(self, model: nn.Module, source: WeightSource | None) -> nn.Module:
        self.is_stock = is_stock(model)
        self.sharded = ShardedModel(model, self._config.layout, self._config.dtype, self.world.device)
        if source is None:
            for name, shard in self.sharded.shards.items():
                fill_with_placeholder(shard.values, name, shard.parameter.shape)
            return model
        for name, values in self._weights(model, source):
            self.sharded.shards[name].take_from(values)
        return model

    def adopt(self, model: nn.Module) -> nn.Module:
        """Shard a copy of the user's model, since FSDP2 changes a model for good."""
        self.given = model
        return self.place(meta_copy(model), taken_from(model))
