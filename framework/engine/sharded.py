"""A model that is split on each axis of its layout and then sharded by FSDP2, and its passes in a step."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel

from framework.distributed.group import chunk_bounds
from framework.distributed.regions import Region
from framework.engine import compat
from framework.engine.pipeline import Pipeline, Step
from framework.model.loss.model_call import MicroBatch
from framework.model.loss.model_with_loss import Loss
from framework.model.mtp import mtp_of
from framework.model.parallel.experts import split_experts
from framework.model.parallel.layout import Layout
from framework.model.parallel.stages import Stage
from framework.model.parallel.tensor import local, split_matrices
from framework.model.structure import block_of, blocks_of, fill, own_blocks, stays_in_fp32
from framework.system.errors import RunError


@dataclass(frozen=True)
class LocalShard:
    """This rank's part of a parameter."""

    parameter: Any
    """The sharded DTensor. While a block runs, the model has a gathered one in its place."""
    region: Region
    copies: int = 1
    copy: int = 0
    stages: tuple[int, ...] = ()
    """The stages of a pipeline that hold the parameter."""
    is_split: bool = False
    """Whether the ranks of a tensor group have different parts of it."""

    @property
    def values(self) -> Tensor:
        values = local(self.parameter.detach())
        return values.view(-1) if self.region.numel else values.new_empty(0, dtype=self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.parameter.requires_grad else self.parameter.dtype

    def take_from(self, whole: Tensor) -> None:
        own = self.region.of(whole)
        self.values.view(own.shape).copy_(own)


class ShardedModel:
    """The model's weights are dropped: each shard is zeros.

    Weights that train are kept in fp32, and gathered in `dtype`. Gradients are summed over the ranks in fp32.
    """

    def __init__(self, model: Any, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self._layout, self._dims, self._device = model, layout, layout.dims, device
        dims, exact = layout.dims, stays_in_fp32(model)
        for parameter in model.parameters():
            stored = torch.float32 if parameter.requires_grad or parameter in exact else dtype
            stored = stored if parameter.is_floating_point() else parameter.dtype
            fill(parameter, torch.empty(parameter.shape, dtype=stored, device="meta"))
        mesh = dims.weight_mesh(device.type)["tensor"]
        self._tokens = split_matrices(model, layout.facts, mesh) if dims.tensor > 1 else None
        experts = split_experts(model, dims.expert_mesh(device.type)["expert"], mesh) if dims.expert > 1 else []
        self.stage = Stage(model, layout, dtype, device) if dims.pipeline > 1 else None
        self._pipeline = self.stage and Pipeline(self.stage, layout, device)
        boxes = {name: _box_of(parameter) for name, parameter in model.named_parameters()}
        with compat.lazy_chunks():
            self.units = self._shard(experts, MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False))
        model._apply(lambda each: torch.zeros_like(each, device=device) if each.is_meta else each.to(device))
        self.shards = {name: self._local(name, p, *boxes[name]) for name, p in model.named_parameters()}
        self._by_chunk, self._scattered = self._units_by_chunk(), dict[nn.Module, Tensor]()
        claimed: set[Tensor] = set()
        for unit in reversed(self.units.values()) if dims.replicate == 1 else ():
            unit.set_all_reduce_hook(partial(self._add_earlier, unit, own := {*unit.parameters()} - claimed))
            claimed |= own
        if experts and not self.stage:
            self._prefetch_by_blocks()

    def _shard(self, experts: list[nn.Module], policy: MixedPrecisionPolicy) -> dict[str, Any]:
        """Make a unit of each block and each table, by name. Weights that two of them share stay with the model."""
        dims, device, model = self._dims, self._device.type, self.model
        axes = ("replicate", "shard") if dims.replicate > 1 else ("shard",)
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        # FSDP2 would round these as it gathers them. They are few, so every rank keeps them whole.
        ignored = {
            p for p in stays_in_fp32(model) if not isinstance(p, DTensor) and policy.param_dtype != torch.float32
        }
        ignored |= self.stage.absent if self.stage else set()
        # Multi-token prediction calls the tables again.
        tables = [] if mtp_of(model) else [*map(model.get_submodule, self._layout.facts.tables)]
        modules = [m for m in (*experts, *own_blocks(model), *tables) if _can_be_a_unit(m, uses, ignored)]
        # Nothing here writes to the model's own output, and `check_split` would notice a model that does to a block's.
        checked = r"\w+" if isinstance(model, PreTrainedModel) else f"FSDP{type(model).__name__}"
        warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({checked}\) returned a view")
        for module in [*modules, model]:
            mesh = (dims.expert_mesh(device) if module in experts else dims.weight_mesh(device))[axes]
            unit: Any = fully_shard(
                module,
                mesh=mesh,
                reshard_after_forward=module is not model,
                shard_placement_fn=partial(_placement, mesh["shard"].size()),
                mp_policy=policy,
                ignored_params=ignored,
            )
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            compat.reduce_unused_weights(unit)
        self._head = [table for table in tables[1:] if table in modules]
        if tables and tables[0] in modules:
            tables[0].set_unshard_in_backward(False)  # An embedding's gradient needs none of its values.
        return {name: module for name, module in model.named_modules() if module is model or module in modules}

    def _add_earlier(self, unit: nn.Module, parameters: set[Tensor], scattered: Tensor) -> None:
        """Add up a unit's gradients of the micro-batches in one kernel, where FSDP2 would take one for each weight."""
        if (earlier := self._scattered.get(unit)) is not None:
            scattered += earlier
            if earlier.is_cuda:  # This runs in another stream than the one that it was made in.
                earlier.record_stream(torch.cuda.current_stream())
            for parameter in parameters:
                parameter.grad = None
        self._scattered[unit] = scattered

    def _units_by_chunk(self) -> dict[int | None, list[Any]]:
        """Each unit, under the chunk whose backward pass is the last to reach it on this rank."""
        blocks, found = dict(blocks_of(self.model)), dict[int | None, list[Any]]()
        for name, unit in self.units.items() if self._pipeline else ():
            block, own = block_of(f"{name}.", blocks), self._pipeline.chunks  # type: ignore[union-attr]
            chunk = self._layout.chunk_of(block) if block else own[-1] if unit in self._head else own[0]
            found.setdefault(chunk, []).append(unit)
        return found

    def _prefetch_by_blocks(self) -> None:
        """The host waits in each exchange of tokens, and so cannot run ahead to gather the next block in time."""
        units = set(self.units.values())
        blocks: list[Any] = [[each for each in block.modules() if each in units] for block in own_blocks(self.model)]
        stack = self.model.get_submodule(self._layout.facts.stack) if self._layout.facts.stack else []
        for earlier, later in pairwise(block for block in blocks if block and block[0] in set(stack)):
            earlier[0].set_modules_to_forward_prefetch([*earlier[1:], *later])
            later[0].set_modules_to_backward_prefetch([*later[1:], *earlier])

    def _local(self, name: str, parameter: Any, start: list[int], size: list[int], is_split: bool) -> LocalShard:
        """This rank's shard, which FSDP2 has cut from the box that tensor or expert parallelism left to it."""
        dims = self._dims
        if dims.stage not in (stages := self.stage.holders[name] if self.stage else (0,)):
            return LocalShard(parameter, Region.flat(0, 0), stages=stages)
        if isinstance(parameter, DTensor):
            mesh: Any = parameter.device_mesh
            placement: Any = parameter.placements[mesh.mesh_dim_names.index("shard")]
            _cut(start, size, placement.dim, mesh["shard"])
            alike = 1 if is_split else dims.tensor
            copies, copy = dims.replicate * alike, dims.replica * alike + dims.tensor_rank % alike
        else:
            copies, copy = dims.stage_ranks, dims.rank % dims.stage_ranks
        if (region := Region.box(parameter.shape, start, size)).numel != local(parameter).numel():
            raise RunError(f"FSDP2 does not shard {name} as the trainer expects. Use the torch in constraints.txt.")
        copies, copy = copies * len(stages), copy + copies * stages.index(dims.stage)
        return LocalShard(parameter, region, copies, copy, stages, is_split)

    @contextmanager
    def keeping_gathered(self, *, all_units: bool) -> Iterator[None]:
        """Within this, the head stays gathered after its call, and perhaps all units do. None does after it."""
        kept = [unit for unit in (self.units.values() if all_units else self._head) if unit is not self.model]
        for unit in kept:
            unit.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for unit in kept:
                unit.set_reshard_after_forward(True, recurse=False)
            for unit in self.units.values():
                unit.reshard()

    def run_passes(
        self,
        forward: Callable[..., Loss],
        micro_batches: Iterable[MicroBatch],
        count: int,
        weight: float,
        *,
        stay: bool,
    ) -> Iterator[Loss]:
        """The passes of `count` micro-batches, on their losses times `weight`. The weights may `stay` gathered."""
        weight /= self._dims.tensor  # The ranks of a tensor group each have the whole loss.
        self._scattered.clear()  # A callback's backward pass may have left gradients.
        for shard in self.shards.values():
            shard.parameter.grad = None
        with self.keeping_gathered(all_units=stay or bool(self._pipeline)), ExitStack() as after:
            after.callback(self._split_tokens_of, None)
            if self._pipeline:
                yield from self._pipeline.run(Step(forward, weight, self._shares, self._before_pass), micro_batches)
                return
            for number, micro in enumerate(micro_batches, 1):
                self._split_tokens_of(micro)
                # Each micro-batch's gradient is scattered at once. The copies add theirs up only at the end.
                for unit in self.units.values():
                    unit.set_requires_all_reduce(number == count, recurse=False)
                    unit.set_reshard_after_backward(number == count or not stay, recurse=False)
                loss = forward(micro)
                (loss.total * weight).backward()
                yield loss

    def _shares(self, micro: MicroBatch | None) -> int:
        """Into how many parts the tensor group cuts a micro-batch's tokens."""
        is_even = micro is not None and micro.input_ids.shape[1] % self._dims.tensor == 0
        return self._dims.tensor if is_even and self._layout.splits_tokens else 1

    def _split_tokens_of(self, micro: MicroBatch | None) -> None:
        if self._tokens:
            self._tokens.is_training, self._tokens.are_split = micro is not None, self._shares(micro) > 1

    def _before_pass(self, micro: MicroBatch, ending: int | None) -> None:
        """A pipeline's stage keeps whole gradients, and scatters a chunk's in the pass that is `ending` it."""
        self._split_tokens_of(micro)
        for chunk, units in self._by_chunk.items():
            for unit in units if chunk is not None else ():
                unit.set_requires_gradient_sync(chunk == ending, recurse=False)
                unit.set_reshard_after_backward(chunk == ending, recurse=False)

    def take_gradients(self) -> dict[str, Tensor]:
        """The flat gradient of each shard that trains, summed over the ranks. A weight that was not used gets zeros."""
        gradients = {}
        self._scattered.clear()
        for name, shard in self.shards.items():
            if shard.parameter.requires_grad:
                gradient, shard.parameter.grad = shard.parameter.grad, None
                is_used = gradient is not None and self._dims.stage in shard.stages
                gradients[name] = gradient.to_local().view(-1) if is_used else torch.zeros_like(shard.values)
        held = {name: each for name, each in gradients.items() if self._dims.stage in self.shards[name].stages}
        if self._dims.tensor > 1:
            group = self._dims.weight_mesh(self._device.type).get_group("tensor")
            unsplit = [gradient for name, gradient in held.items() if not self.shards[name].is_split]
            for work in [dist.all_reduce(gradient, group=group, async_op=True) for gradient in unsplit]:
                work.wait()
        if self._pipeline:
            self._pipeline.sum_shared(held)
        return gradients


def _can_be_a_unit(module: nn.Module, uses: Counter[nn.Parameter], ignored: set[nn.Parameter]) -> bool:
    """A unit's weights are gathered when it is called, so it must be callable, and have some and share none."""
    inside = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    is_own = bool(inside.keys() - ignored) and all(uses[parameter] == count for parameter, count in inside.items())
    return is_own and not isinstance(module, nn.ModuleList | nn.ModuleDict)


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
    first, size[dim] = chunk_bounds(size[dim], mesh.size(), mesh.get_local_rank())
    start[dim] += first
