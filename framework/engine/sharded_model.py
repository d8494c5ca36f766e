"""A model as FSDP2 shards it, on top of any tensor and expert parallelism, and what a rank then holds of it."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel

from framework.distributed.parallel_dims import ParallelDims
from framework.distributed.region import Region
from framework.model.parallel_plans import split_by_plans
from framework.model.structure import blocks_of, fill, stays_in_fp32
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
    """It drops the model's weights, and gives each rank zeros for its part of them.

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
        with patch("torch.distributed.fsdp._fully_shard._fsdp_param._chunk_with_empty", _Chunks):
            self._units = self._shard(experts, MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False))
        model._apply(lambda each: torch.zeros_like(each, device=device) if each.is_meta else each.to(device))
        self.shards = {name: self._local(name, p, *boxes[name]) for name, p in model.named_parameters()}

    def _shard(self, experts: list[nn.Module], policy: MixedPrecisionPolicy) -> list[FSDPModule]:
        """The embedding and the head stay gathered from a forward pass to its backward pass."""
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
            _reduce_unused_weights(unit)
            units.append(unit)
        for module in experts:  # Each call exchanges another number of tokens.
            module.forward = torch.compiler.disable(module.forward)
        return units

    def _local(self, name: str, parameter: Any, start: list[int], size: list[int], is_split: bool) -> LocalShard:
        """FSDP2 cuts up the box that tensor or expert parallelism has left to this rank."""
        dims = self._dims
        if not isinstance(parameter, DTensor):
            return LocalShard(parameter, Region.flat(0, parameter.numel()), dims.ranks, dims.rank)
        mesh: Any = parameter.device_mesh
        placement: Any = parameter.placements[mesh.mesh_dim_names.index("shard")]
        _cut(start, size, placement.dim, mesh["shard"])
        region = Region.box(parameter.shape, start, size)
        if region.numel != parameter.to_local().numel():
            raise RunError(f"FSDP2 does not shard {name} as this release expects. Use the torch in constraints.txt.")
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


@dataclass(frozen=True)
class _Chunks:
    """FSDP2 cuts each weight into a chunk for every rank, and looks at two. At 512 ranks that takes seconds."""

    tensor: Tensor
    num_chunks: int
    dim: int

    def __getitem__(self, rank: int) -> Tensor:
        return self.tensor.narrow(self.dim, *_chunk(self.tensor.shape[self.dim], self.num_chunks, rank))


def _reduce_unused_weights(unit: Any) -> None:
    """A rank must send zeros for a weight that it did not use, or it adds one weight's gradient to another's."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    elif group := unit._get_fsdp_state()._fsdp_param_group:  # Before torch 2.13 there is no such switch.
        group.post_backward = partial(_fill_in_gradients, group.fsdp_params, group.post_backward)


def _fill_in_gradients(parameters: list[Any], reduce: Callable[[], None]) -> None:
    for parameter in parameters:
        gathered = getattr(parameter, "_unsharded_param", None)
        if gathered is not None and gathered.requires_grad and gathered.grad is None:
            gathered.grad = torch.zeros_like(gathered)
    reduce()


def _can_be_a_unit(block: nn.Module, uses: Counter[nn.Parameter]) -> bool:
    """It must be called, for its weights to be gathered, and share none of them. Others stay with the embedding."""
    inside = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
    return not isinstance(block, nn.ModuleList | nn.ModuleDict) and all(uses[p] == count for p, count in inside.items())


def _placement(ranks: int, parameter: Tensor) -> Shard:
    """There may be fewer experts than ranks, and FSDP2 would pad their stack to one for each."""
    size = _box_of(parameter)[1]
    return Shard(1 if len(size) == 3 and size[0] % ranks and not size[1] % ranks else 0)


def _box_of(parameter: Tensor) -> tuple[list[int], list[int], bool]:
    """The start and the size of what this rank has before FSDP2, and whether that is only a part."""
    start, size = [0] * parameter.ndim, list(parameter.shape)
    if is_split := isinstance(parameter, DTensor) and isinstance(parameter.placements[0], Shard):
        _cut(start, size, parameter.placements[0].dim, parameter.device_mesh)
    return start, size, is_split


def _cut(start: list[int], size: list[int], dim: int, mesh: DeviceMesh) -> None:
    first, size[dim] = _chunk(size[dim], mesh.size(), mesh.get_local_rank())
    start[dim] += first


def _chunk(size: int, ranks: int, rank: int) -> tuple[int, int]:
    """The start and the length that `torch.chunk` gives. The last ranks may get nothing."""
    length = -(-size // ranks)
    first = min(length * rank, size)
    return first, min(length, size - first)
