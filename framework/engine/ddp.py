"""Data parallelism without ZeRO, for one process or for several that each hold the whole model."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.distributed.world import World
from framework.engine.base import Engine, Sums, TensorShard, Totals
from framework.engine.config import EngineConfig
from framework.engine.flat import FlatWeights
from framework.engine.graphs import GraphRunner
from framework.model.building.lora import adapter_settings
from framework.model.building.placement import Placement, WeightSource
from framework.model.kernels.gradients import DirectGradients
from framework.model.kernels.update import FusedUpdate, step_and_round
from framework.model.loss.model_call import MicroBatch
from framework.model.loss.model_with_loss import Loss
from framework.model.structure import head_of, is_stock, stays_in_fp32
from framework.optim.state import FlatSlice
from framework.system.errors import UserError
from framework.system.patching import replaced

log = logging.getLogger(__name__)

BUCKET_VALUES = 2**24


class Reducer:
    """Sums the flat fp32 gradient over the ranks, in buckets, while the last backward pass still runs.

    Every rank sends the same buckets in the same order, whichever weights its rows have reached. torch has no equal:
    DistributedDataParallel sums the gradients of bf16 weights in bf16, or else needs every fp32 weight cast in each
    pass, and FSDP2's replication silently adds up different blocks when ranks skip different ones.
    """

    def __init__(self, weights: FlatWeights, order: Sequence[nn.Parameter]) -> None:
        """`order` is that of the model's parameters. Their gradients come in about the reverse."""
        spans, place = weights.spans, {parameter: index for index, parameter in enumerate(order)}
        buckets: list[list[nn.Parameter]] = []
        for parameter, span in spans.items():
            is_full = buckets and span.stop - spans[buckets[-1][0]].start > BUCKET_VALUES
            if not buckets or is_full or place[parameter] < place[buckets[-1][-1]]:
                buckets.append([])
            buckets[-1].append(parameter)
        buckets.sort(key=lambda bucket: -place[bucket[0]])
        self._buckets = [(set(b), weights.gradients[spans[b[0]].start : spans[b[-1]].stop]) for b in buckets]
        self._ready: set[nn.Parameter] | None = None
        self._sent: list[Any] = []

    def overlap(self) -> None:
        """In the coming backward pass, a step's last, send each bucket as soon as it is complete."""
        self._ready = set()

    def on_gradient(self, parameter: nn.Parameter) -> None:
        if self._ready is None:
            return
        if parameter in self._ready:
            raise UserError(
                "A weight got two gradients in one backward pass, which several ranks cannot reduce. "
                "If your module calls torch's checkpoint, give it use_reentrant=False."
            )
        self._ready.add(parameter)
        while len(self._sent) < len(self._buckets) and self._buckets[len(self._sent)][0] <= self._ready:
            self._send(self._buckets[len(self._sent)][1])

    def finish(self) -> None:
        """Send the remaining buckets. On a GPU later kernels wait for the sums, and the host does not."""
        for _, gradients in self._buckets[len(self._sent) :]:
            self._send(gradients)
        for work in self._sent:
            work.wait()
        self._ready, self._sent = None, []

    def _send(self, gradients: Tensor) -> None:
        self._sent.append(dist.all_reduce(gradients, async_op=True))


class DDPEngine(Engine):
    """Every rank has all weights and all of the optimizer's state, in flat tensors."""

    def __init__(self, world: World, config: EngineConfig, accelerator: Any) -> None:
        super().__init__(world, config, accelerator)
        self.placement = _Replicating(world, config.working_dtype)

    def _flatten(self) -> dict[str, FlatSlice]:
        device, module, model = self.world.device, self.module, self.model
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = tensor.data.contiguous()
        self._weights = FlatWeights(self.optimizer, device)
        self._reducer = self._join_ranks() if self.config.dims.ranks > 1 else None
        self._rounded = _frozen_to_round(model)
        rounds = self.config.working_dtype != torch.float32
        self._frozen = {p: p.data.cpu() for p in self._rounded if rounds and p.dtype == torch.float32}
        """The rounded frozen weights in fp32, on the host, for checkpoints and for the user."""
        self._graphs: GraphRunner | None = None
        self._is_left_alone = self._adds_directly = self._rounds_in_update = False
        self._compute_in(self.config.working_dtype)
        module.to(device)
        on_gradient = self._reducer.on_gradient if self._reducer else lambda _: None
        self.resources.enter_context(self._weights.collect_gradients(on_gradient))
        return {name: self._weights.slices[p] for name, p in model.named_parameters() if p.requires_grad}

    def _join_ranks(self) -> Reducer:
        """Give all ranks the first one's weights, since a user may have drawn others on each."""
        parameters = list(self.model.parameters())
        if self.accelerator.ddp_handler:
            log.warning("Your Accelerator's DistributedDataParallelKwargs have no effect: gradients are summed in fp32")
        for tensor in (self._weights.masters, *(p.data for p in parameters if not p.requires_grad)):
            dist.broadcast(sent := tensor.to(self.world.device), 0)
            tensor.copy_(sent)
        # Accelerate learns of the model, and wraps it in neither DistributedDataParallel nor autocast.
        self.accelerator.prepare_model(self.module, device_placement=False, evaluation_mode=True)
        self.accelerator.unwrap_model(self.module, keep_fp32_wrapper=False)
        return Reducer(self._weights, parameters)

    def _compute_in(self, dtype: torch.dtype) -> None:
        self._weights.compute_in(dtype)
        for parameter in self._rounded:
            parameter.data = self._frozen.get(parameter, parameter.data).to(self.world.device, dtype)
        # A user's own code may count on autocast to keep a softmax or a loss in fp32.
        self._autocasts = self.config.precision != "fp32" and (dtype == torch.float32 or not is_stock(self.model))

    def use_fp32_weights(self) -> bool:
        had_others = self._weights.dtype != torch.float32
        self._compute_in(torch.float32)
        return had_others

    def use_kernels(self, names: Collection[str], *, has_own_code: bool) -> None:
        context, self._is_left_alone = self.module.context, not has_own_code
        self._adds_directly = DirectGradients.name in names and not (
            self._autocasts or self.module.loss_config.user_loss
        )
        context.sum_of, context.anchor = (
            self._weights.sum_of,
            torch.zeros((), device=self.world.device, requires_grad=True),
        )
        is_adamw = type(self.optimizer) is torch.optim.AdamW
        self._rounds_in_update = FusedUpdate.name in names and is_adamw and self._weights.dtype == torch.bfloat16
        if self._rounds_in_update:
            step = partial(step_and_round, self.optimizer, self._weights.working)
            self.resources.enter_context(replaced(self.optimizer, "step", step))

    def use_graphs(self, *, required: bool) -> None:
        self._graphs = GraphRunner(
            self._one_pass, self._weights.gradient_norm, self.model, self.world.device, required=required
        )
        self.resources.callback(self._graphs.release)

    def reconfigure(self, config: EngineConfig) -> None:
        super().reconfigure(config)
        if self._graphs:
            self._graphs.release()

    def _run_passes(self, micro_batches: Iterable[MicroBatch], weight: float, loss_scale: float) -> Iterator[Loss]:
        self._weights.reclaim()
        for count, micro in enumerate(micro_batches, 1):
            yield self._accumulate(micro, weight * loss_scale, first=count == 1, last=count == self.config.accumulation)
        if self._reducer:
            self._reducer.finish()

    def _accumulate(self, micro: MicroBatch, weight: float, *, first: bool, last: bool) -> Loss:
        with self._compute_time.counting():
            if self._graphs and not self._graphs.has_given_up:
                return self._graphs(micro, weight, first)
            # A first pass clears unused weights' gradients only at its end, so their buckets wait until `finish`.
            if last and self._reducer:
                self._reducer.overlap()
            return self._one_pass(micro, weight, first)

    def _one_pass(self, micro: MicroBatch, weight: float | Tensor, first: bool) -> Loss:
        context, is_direct = self.module.context, self._adds_directly and not self._weights.has_gradient_hooks()
        with self._weights.accumulating(first=first), replaced(context, "adds_directly", is_direct):
            if self.module.loss_config.chunked:
                context.room = self._weights.spare_room(getattr(head_of(self.model), "weight", None))
                context.loss_weight = weight if is_direct else None
            with self._autocast():
                loss = self.module(micro)
            (loss.total * weight).backward()
        if is_direct:
            context.anchor.grad = None
        return loss._replace(total=loss.total.detach())

    def _update(self, sums: Sums, loss_scale: float) -> tuple[Totals, float]:
        weights, scale = self._weights, loss_scale * self.config.dims.ranks
        totals = self._read(sums, norm=weights.gradient_norm(), edited=weights.were_edited())
        if totals["edited"][0]:
            weights.adopt_edits()
        elif self._is_left_alone:  # The model's own forward has not written to a weight, and nothing else can.
            weights.may_be_edited = False
        norm = totals["norm"][0] / scale
        if self._clip_and_step([weights.gradients], norm, scale):
            weights.refresh(is_rounded=self._rounds_in_update)
        return totals, norm

    def adopt_edits(self) -> None:
        self._weights.reclaim()
        if self._weights.dtype != torch.float32:
            self._weights.adopt_edits()

    def shards(self, *, include_frozen: bool) -> Iterator[TensorShard]:
        self._weights.reclaim()
        if self._weights.were_edited():
            self._weights.adopt_edits()
        return super().shards(include_frozen=include_frozen)

    def _shard(self, kind: str, name: str, values: Tensor) -> TensorShard:
        return self._replicated(kind, name, values.view(self.slices[name].shape))

    def _frozen_shard(self, name: str, parameter: nn.Parameter) -> TensorShard:
        return self._replicated("weight", name, self._unrounded(parameter))

    def _unrounded(self, frozen: nn.Parameter) -> Tensor:
        """A frozen weight's values in fp32, with whatever has been written to it since it was rounded."""
        if frozen not in self._frozen or frozen.dtype == torch.float32:
            return frozen.data
        exact, working = self._frozen[frozen], frozen.data.cpu()
        return exact.copy_(exact.where(exact.to(working.dtype) == working, working))

    def hand_back(self) -> None:
        """Give each weight storage of its own, so that the flat tensors can go."""
        self._weights.reclaim()
        self._weights.adopt_edits()
        self._weights.compute_in(torch.float32)
        for parameter in self.model.parameters():
            parameter.data = self._unrounded(parameter).to(self.world.device, copy=True)

    def after_loading(self, updates: int) -> None:
        super().after_loading(updates)
        self._weights.refresh()
        for parameter, values in self._frozen.items():
            if parameter.dtype != torch.float32:
                parameter.data.copy_(values)


class _Replicating(Placement):
    """Keeps frozen weights on the host until they are rounded, except those of a LoRA base that are exact already."""

    def __init__(self, world: World, working_dtype: torch.dtype) -> None:
        super().__init__(torch.float32, world)
        self._working_dtype = working_dtype

    def place(self, model: nn.Module, source: WeightSource | None) -> nn.Module:
        frozen = set(_frozen_to_round(model)) if self._working_dtype != torch.float32 else set()
        for name, values in self._weights(model, source):
            if model.get_parameter(name) in frozen:
                rounded = values.to(self._working_dtype)
                values = rounded if adapter_settings(model) and bool((rounded == values).all()) else values.cpu()
            self._keep(model, name, values)
        return model


def _frozen_to_round(model: nn.Module) -> list[nn.Parameter]:
    exact = stays_in_fp32(model)
    return [p for p in model.parameters() if not p.requires_grad and p.is_floating_point() and p not in exact]
