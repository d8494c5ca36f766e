"""Accelerate with DeepSpeed ZeRO. Checkpoints reach the partitions through DeepSpeed's private attributes."""

import inspect
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import deepspeed
import torch
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn

from framework.distributed.regions import Region
from framework.distributed.world import World
from framework.engine import compat
from framework.engine.base import Engine, Sums, TensorShard, Totals
from framework.engine.config import EngineConfig
from framework.model.building.placement import Placement
from framework.model.loss.model_call import MicroBatch
from framework.model.loss.model_with_loss import Loss
from framework.model.structure import blocks_of, shape_of
from framework.optim.state import FlatSlice
from framework.system.errors import RunError
from framework.system.patching import replaced


class ZeroEngine(Engine):
    """Stages 1 and 2, in which every rank has the full working weights."""

    def __init__(self, world: World, config: EngineConfig, accelerator: Any) -> None:
        super().__init__(world, config, accelerator)
        self.placement = Placement(config.dtype, world)

    def _flatten(self) -> dict[str, FlatSlice]:
        # Stage 1 in bf16 copies a small group together with the next one to reduce them, however large that is.
        self.optimizer.param_groups.sort(key=lambda group: -sum(shape_of(p).numel() for p in group["params"]))
        self._engine, _ = self.accelerator.prepare(self.module, self.optimizer)
        self.resources.callback(self._engine.destroy)
        self._zero = self._engine.optimizer
        if self.config.needs_same_weights:
            watch = self._order.watch_gathering if self.forward_is_collective else self._order.watch_gradients
            self.resources.enter_context(watch(self.model))
        self._slices = dict(self._locate())
        self._check_slices()
        return {name: self._slices[p] for name, p in self.model.named_parameters() if p.requires_grad}

    def _locate(self) -> Iterator[tuple[nn.Parameter, FlatSlice]]:
        """Where this rank's share of each trained parameter lies in the optimizer's flat tensors."""
        # Each weight is a view of its group's flat tensor. DeepSpeed's own `_hp_mapping` overlooks that
        # `round_robin_gradients` reorders them. Stage 1 in bf16 has an optimizer class of its own.
        kind = "bit16" if hasattr(self._zero, "bit16_groups") else "bf16"
        members, flats = getattr(self._zero, f"{kind}_groups"), getattr(self._zero, f"{kind}_groups_flat")
        for group, parameters, flat in zip(self.optimizer.param_groups, members, flats, strict=True):
            size = flat.numel() // self.world.size
            for parameter in parameters:
                at = parameter.storage_offset() - flat.storage_offset() - self.world.rank * size
                start, stop = max(at, 0), min(at + parameter.numel(), size)
                place = (start, Region.flat(start - at, stop - start)) if start < stop else (0, Region.flat(0, 0))
                yield parameter, FlatSlice(parameter.shape, group["params"][0], *place)

    def in_deepspeeds_order(self) -> AbstractContextManager[None]:
        def mapped(name: str, part: FlatSlice) -> FlatSlice:
            if not (mapping := self.model.get_parameter(name)._hp_mapping):  # type: ignore[attr-defined]
                return replace(part, start=0, region=Region.flat(0, 0))
            inside, offset = mapping.hp_fragment_address, mapping.lp_fragment_address.start
            return replace(part, start=inside.start, region=Region.flat(offset, inside.numel))

        return replaced(self, "slices", {name: mapped(name, part) for name, part in self.slices.items()})

    def _check_slices(self) -> None:
        """Check that the slices are the model's weights in fp32, and that the ranks' slices cover each weight."""
        trained = {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        lengths = (self._slices[p].region.numel if p in self._slices else 0 for p in trained.values())
        held = self.world.all_reduce_sum(*lengths)

        def compare() -> None:
            for (name, parameter), total in zip(trained.items(), held, strict=True):
                if total != shape_of(parameter).numel() or not self._is_in_place(parameter):
                    raise RunError(
                        f"DeepSpeed does not keep {name} where the trainer expects, so checkpoints would be wrong. "
                        f"Use a preset such as train.deepspeed=zero{self.config.sharding.stage} with the DeepSpeed "
                        "version in constraints.txt, and please report your DeepSpeed config."
                    )

        self.world.run_on_all(compare)

    def _is_in_place(self, parameter: nn.Parameter) -> bool:
        part = self._slices[parameter]
        master, working = part.of(part.flat.detach()), self._working_slice(parameter, part)
        rounded = master.to(working.dtype).to(working.device)
        # As bits, so that a NaN equals itself.
        return master.dtype == torch.float32 and torch.equal(rounded.view(torch.int16), working.view(torch.int16))

    def adopt_edits(self) -> None:
        for parameter, part in self._slices.items():
            master = part.of(part.flat.detach())
            working = self._working_slice(parameter, part).to(master.device)
            master.copy_(master.where(master.to(working.dtype) == working, working))

    def _working_slice(self, parameter: Any, part: FlatSlice) -> Tensor:
        return part.region.of(parameter.detach().reshape(-1))

    def _run_passes(self, micro_batches: Iterable[MicroBatch], weight: float, loss_scale: float) -> Iterator[Loss]:
        if self.config.loss_scale:
            self._zero.loss_scale = loss_scale
        for count, micro in enumerate(micro_batches, 1):
            self._engine.set_gradient_accumulation_boundary(last := count == self.config.accumulation)
            if last and not self.config.needs_same_weights:
                self._give_all_weights_gradients()
            with self._compute_time.counting():
                loss = self._engine(micro)
            self._engine.backward(loss.total * weight, scale_wrt_gas=False)
            yield loss

    def _give_all_weights_gradients(self) -> None:
        """Stage 1 sends the gradients that a rank has. Only its class for bf16 sends zeros for an unused weight."""
        for group in getattr(self._zero, "bit16_groups", ()) if self.world.size > 1 else ():
            for parameter in group:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

    def _update(self, sums: Sums, loss_scale: float) -> tuple[Totals, float]:
        self._engine.step()
        # After an overflow, stage 3 still reports the norm of the step before.
        return self._read(sums), math.inf if self._zero.overflow else float(self._engine.get_global_grad_norm())

    def _shard(self, kind: str, name: str, values: Tensor) -> TensorShard:
        return TensorShard(kind, name, tuple(self.slices[name].shape), values, self.slices[name].region)

    def hand_back(self) -> None:
        home = torch.device("cpu") if self.forward_is_collective else self.world.device
        weights = {}
        for shard in self.shards(include_frozen=True):
            if shard.kind == "weight" and shard.values.is_floating_point():
                weights[shard.name] = shard.gathered(self.world).float().cpu()
        self.resources.close()
        for name, parameter in self.model.named_parameters():
            parameter.data = weights.pop(name, parameter.data).to(home)
        self.model.to(home)

    def after_loading(self, updates: int) -> None:
        super().after_loading(updates)
        self._refresh_working_weights()
        self._check_slices()  # Until now the weights were placeholders, which may hide a wrong slice.

    def _refresh_working_weights(self) -> None:
        self._zero.update_lp_params()


class Zero3Engine(ZeroEngine):
    """Stage 3, in which the working weights are partitioned too."""

    forward_is_collective = True

    def __init__(self, world: World, config: EngineConfig, accelerator: Any) -> None:
        super().__init__(world, config, accelerator)
        self.placement, self._has_stepped = _Partitioning(config, world), False

    def _flatten(self) -> dict[str, FlatSlice]:
        # A block is gathered in one piece. Gathering its parts would hang when ranks route to different experts,
        # and would miss the weights that a layer reads without calling their module, as Mamba does.
        for _, block in blocks_of(self.model):
            set_z3_leaf_module(block, True)
            block.register_forward_pre_hook(_input_with_gradient, with_kwargs=True)
        for buffer in self.module.buffers():  # DeepSpeed moves nothing of a model that comes partitioned.
            buffer.data = buffer.data.to(self.world.device)
        slices = super()._flatten()
        self.resources.enter_context(self._compute_time.leave_out_gathering(self.model))
        self.resources.enter_context(self.model.register_forward_pre_hook(self._before_model_call, prepend=True))
        return slices

    def _run_passes(self, micro_batches: Iterable[MicroBatch], weight: float, loss_scale: float) -> Iterator[Loss]:
        if not self._has_stepped:  # The probes have made only forward passes.
            compat.forget_trace(self._zero)
        self._has_stepped = True
        return super()._run_passes(micro_batches, weight, loss_scale)

    def hand_back(self) -> None:
        super().hand_back()
        compat.release_from_zero3(self.model)

    def _before_model_call(self, *_: object) -> None:
        """Restart the prefetching, as a call of `module` does. Generation and callbacks call only the model."""
        if self.module.context.micro is None:
            self._zero.parameter_offload.get_param_coordinator().reset_step()

    def _locate(self) -> Iterator[tuple[nn.Parameter, FlatSlice]]:
        for flat, parameters in zip(self._zero.fp32_partitioned_groups_flat, self._zero.fp16_groups, strict=True):
            for parameter in parameters:
                start = self._zero.grad_position[self._zero.get_param_id(parameter)][1]
                yield parameter, FlatSlice(shape_of(parameter), flat, start, self._share(parameter))

    def _share(self, parameter: Any) -> Region:
        """This rank's partition, without its padding."""
        size = parameter.partition_numel()
        offset = min(self.world.rank * size, parameter.ds_numel)
        return Region.flat(offset, min(size, parameter.ds_numel - offset))

    def _working_slice(self, parameter: Any, part: FlatSlice) -> Tensor:
        return parameter.ds_tensor.detach()[: part.region.numel]

    def _frozen_shard(self, name: str, parameter: Any) -> TensorShard:
        region, values = self._share(parameter), parameter.ds_tensor.detach()
        return TensorShard("weight", name, tuple(shape_of(parameter)), values[: region.numel], region)

    def _refresh_working_weights(self) -> None:
        for index in range(len(self._zero.fp16_groups)):
            self._zero._reassign_or_swap_out_partitioned_parameters(index)
        self._zero.empty_partition_cache()
        for parameter in self.model.parameters():
            parameter.ds_secondary_tensor = None  # type: ignore[attr-defined]


class _Partitioning(Placement):
    """Partitions each weight as soon as it has its values."""

    def __init__(self, config: EngineConfig, world: World) -> None:
        super().__init__(config.dtype, world)
        self._settings = config.zero and config.zero.tree
        self._partitioned: Any = None

    def _keep(self, model: nn.Module, name: str, values: Tensor) -> None:
        parameter = model.get_parameter(name)
        if hasattr(parameter, "ds_id"):  # A user has built the model under `zero.Init`.
            self._partitioned = parameter
            return
        super()._keep(model, name, values)
        if self._partitioned is None:
            compat.forget_secondary_group()
            deepspeed.zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=self._settings)
            self._partitioned = parameter
        else:
            self._partitioned.convert_to_zero_parameters(param_list=[parameter])


def _input_with_gradient(block: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Make a block's first input positional, and have it require a gradient.

    DeepSpeed reduces a block's gradients when that of its positional input is ready. If none needs one, as after a
    frozen embedding under LoRA, it does so before they exist.
    """
    if not arguments and (name := next(iter(inspect.signature(block.forward).parameters), "")) in named:
        arguments = (named.pop(name),)
    first = arguments[0] if arguments else None
    if isinstance(first, Tensor) and first.is_floating_point() and torch.is_grad_enabled() and not first.requires_grad:
        arguments = (first.detach().requires_grad_(), *arguments[1:])
    return arguments, named
