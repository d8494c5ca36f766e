"""torch's FSDP2, with copies of the sharded model (HSDP), tensor parallelism and expert parallelism."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel

from framework.distributed.parallel_dims import ParallelDims
from framework.distributed.regions import Region
from framework.distributed.world import World
from framework.engine import compat
from framework.engine.base import Engine, Sums, TensorShard, Totals
from framework.engine.config import EngineConfig
from framework.model.building.placement import Placement, WeightSource, fill_with_placeholder, taken_from
from framework.model.loss.model_call import MicroBatch
from framework.model.loss.model_with_loss import Loss
from framework.model.parallel_plans import split_by_plans
from framework.model.structure import blocks_of, fill, is_stock, meta_copy, persistent_buffers, stays_in_fp32
from framework.optim.state import FlatSlice
from framework.system.errors import RunError


@dataclass(frozen=True)
class LocalShard:
    """This rank's part of a parameter."""

    parameter: Any
    """The sharded DTensor. While a block runs, the model has a gathered one in its place."""
    region: Region
    copies: int
    copy: int

    @property
    def values(self) -> Tensor:
        values = self.parameter.detach()
        return (values.to_local() if isinstance(values, DTensor) else values).view(-1)

    def take_from(self, whole: Tensor) -> None:
        own = self.region.of(whole)
        self.values.view(own.shape).copy_(own)


class ShardedModel:
    """A model that is split by transformers' plans and then sharded. Its weights are dropped: each shard is zeros.

    Weights that train are kept in fp32, and gathered in `dtype`. Gradients are summed over the ranks in fp32.
    """

    def __init__(self, model: Any, dims: ParallelDims, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self._dims, self._device = model, dims, device
        exact = stays_in_fp32(model)
        for parameter in model.parameters():
            stored = torch.float32 if parameter.requires_grad or parameter in exact else dtype
            stored = stored if parameter.is_floating_point() else parameter.dtype
            fill(parameter, torch.empty(parameter.shape, dtype=stored, device="meta"))
        self._partial, experts = split_by_plans(model, dims, device.type)
        boxes = {name: _box_of(parameter) for name, parameter in model.named_parameters()}
        with compat.lazy_chunks():
            self._units = self._shard(experts, MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False))
        model._apply(lambda each: torch.zeros_like(each, device=device) if each.is_meta else each.to(device))
        self.shards = {name: self._local(name, p, *boxes[name]) for name, p in model.named_parameters()}

    def _shard(self, experts: list[nn.Module], policy: MixedPrecisionPolicy) -> list[FSDPModule]:
        """Make a unit of each block. The embedding and the head stay gathered from forward to backward."""
        dims, device, model = self._dims, self._device.type, self.model
        axes = ("replicate", "shard") if dims.replicate > 1 else ("shard",)
        dense = dims.weight_mesh(device)[axes]
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        # FSDP2 would round these as it gathers them. They are few, so every rank keeps them whole.
        whole = {p for p in stays_in_fp32(model) if not isinstance(p, DTensor) and policy.param_dtype != torch.float32}
        meshes = [(module, dims.expert_mesh(device)[axes]) for module in experts]
        meshes += [(block, dense) for _, block in blocks_of(model) if _can_be_a_unit(block, uses)]
        # Nothing here writes to the model's own output, and `check_split` would notice a model that does to a block's.
        checked = r"\w+" if isinstance(model, PreTrainedModel) else f"FSDP{type(model).__name__}"
        warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({checked}\) returned a view")
        units = []
        for module, mesh in [*meshes, (model, dense)]:
            unit: Any = fully_shard(
                module,
                mesh=mesh,
                reshard_after_forward=module is not model,
                shard_placement_fn=partial(_placement, mesh["shard"].size()),
                mp_policy=policy,
                ignored_params=whole,
            )
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            compat.reduce_unused_weights(unit)
            units.append(unit)
        for module in experts:  # Each call exchanges another number of tokens.
            module.forward = torch.compiler.disable(module.forward)
        return units

    def _local(self, name: str, parameter: Any, start: list[int], size: list[int], is_split: bool) -> LocalShard:
        """This rank's shard, which FSDP2 has cut from the box that tensor or expert parallelism left to it."""
        dims = self._dims
        if not isinstance(parameter, DTensor):
            return LocalShard(parameter, Region.flat(0, parameter.numel()), dims.ranks, dims.rank)
        mesh: Any = parameter.device_mesh
        placement: Any = parameter.placements[mesh.mesh_dim_names.index("shard")]
        _cut(start, size, placement.dim, mesh["shard"])
        region = Region.box(parameter.shape, start, size)
        if region.numel != parameter.to_local().numel():
            raise RunError(f"FSDP2 does not shard {name} as the trainer expects. Use the torch in constraints.txt.")
        alike = 1 if is_split else dims.tensor
        return LocalShard(parameter, region, dims.replicate * alike, dims.replica * alike + dims.tensor_rank % alike)

    def before_backward(self, *, last: bool) -> None:
        """Each micro-batch's gradient is scattered at once. The copies of the model add theirs up only at the end."""
        for unit in self._units if self._dims.replicate > 1 else ():
            unit.set_requires_all_reduce(last, recurse=False)

    def take_gradients(self) -> dict[str, Tensor]:
        """The flat gradient of each shard that trains, summed over the ranks. A weight that was not used gets zeros."""
        gradients = {}
        for name, shard in self.shards.items():
            if shard.parameter.requires_grad:
                gradient, shard.parameter.grad = shard.parameter.grad, None
                gradients[name] = torch.zeros_like(shard.values) if gradient is None else gradient.to_local().view(-1)
        self._join_tensor_group({n: g for n, g in gradients.items() if self.shards[n].copies > self._dims.replicate})
        return gradients

    def _join_tensor_group(self, unsplit: dict[str, Tensor]) -> None:
        """Partial gradients are summed. The others are averaged, or a GPU's atomics would let the copies drift."""
        group = self._dims.weight_mesh(self._device.type).get_group("tensor")
        for work in [dist.all_reduce(gradient, group=group, async_op=True) for gradient in unsplit.values()]:
            work.wait()
        if whole := [gradient for name, gradient in unsplit.items() if name not in self._partial]:
            torch._foreach_div_(whole, self._dims.tensor)


def _can_be_a_unit(block: nn.Module, uses: Counter[nn.Parameter]) -> bool:
    """A unit's weights are gathered when it is called, so it must be callable and share none of them."""
    inside = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
    return not isinstance(block, nn.ModuleList | nn.ModuleDict) and all(uses[p] == count for p, count in inside.items())


def _placement(ranks: int, parameter: Tensor) -> Shard:
    """The dimension to shard. There may be fewer experts than ranks, and FSDP2 would pad to one for each."""
    size = _box_of(parameter)[1]
    return Shard(1 if len(size) == 3 and size[0] % ranks and not size[1] % ranks else 0)


def _box_of(parameter: Tensor) -> tuple[list[int], list[int], bool]:
    """The start and the size of what this rank has before FSDP2, and whether that is only a part."""
    start, size = [0] * parameter.ndim, list(parameter.shape)
    if is_split := isinstance(parameter, DTensor) and isinstance(parameter.placements[0], Shard):
        _cut(start, size, parameter.placements[0].dim, parameter.device_mesh)
    return start, size, is_split


def _cut(start: list[int], size: list[int], dim: int, mesh: DeviceMesh) -> None:
    first, size[dim] = compat.chunk_bounds(size[dim], mesh.size(), mesh.get_local_rank())
    start[dim] += first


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
        """Free the gathered embedding and head after a callback's call, where no backward pass will."""
        if self.module.context.micro is None:
            model.reshard()

    @contextmanager
    def inference(self, *, long_rows: bool = False) -> Iterator[None]:
        """The embedding and the head stay gathered until the end, as the loss may use them after the model's call."""
        try:
            with super().inference(long_rows=long_rows):
                yield
        finally:
            self.model.reshard()  # type: ignore[operator]

    def _run_passes(self, micro_batches: Iterable[MicroBatch], weight: float, loss_scale: float) -> Iterator[Loss]:
        for count, micro in enumerate(micro_batches, 1):
            self._sharded.before_backward(last=count == self.config.accumulation)
            with self._autocast(), self._compute_time.counting():
                loss = self.module(micro)
            (loss.total * (weight * loss_scale)).backward()
            yield loss
        for name, gradient in self._sharded.take_gradients().items():
            self.slices[name].flat.grad = gradient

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
        return TensorShard(kind, name, tuple(shard.parameter.shape), values, shard.region, shard.copies, shard.copy)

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
        self.sharded = ShardedModel(model, self._config.dims, self._config.dtype, self.world.device)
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
