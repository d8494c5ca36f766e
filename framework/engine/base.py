"""`Engine`, which is all that the rest of the trainer knows of DDP, ZeRO and FSDP2, and the shards that it holds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.distributed.regions import Region
from framework.distributed.world import World
from framework.engine.config import EngineConfig
from framework.engine.hardware import Stopwatch
from framework.engine.watching import ComputeTime, WeightOrder
from framework.model.building.placement import Placement
from framework.model.loss.model_call import MicroBatch, to_device
from framework.model.loss.model_with_loss import Loss, ModelWithLoss
from framework.model.structure import persistent_buffers
from framework.optim.muon import Muon
from framework.optim.state import FlatSlice, moments, set_update_count
from framework.optim.user_optimizer import UserOptimizer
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
    stages: tuple[int, ...] = ()
    """Under FSDP2, the stages of the pipeline that they are in."""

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


Sums = dict[str, Tensor]
"""A step's statistics by name, on the device, of which each rank has its own share."""
Totals = dict[str, list[float]]


@dataclass(frozen=True)
class Passes:
    """What a step's forward and backward passes leave for its update. The sums are this rank's, on the device."""

    losses: dict[str, Tensor]
    """The loss, under that name, and its terms."""
    by_source: Tensor
    """(2, sources): the cross-entropy of each source, and its number of targets."""
    loads: Tensor
    """(router, expert): how many tokens went to each expert."""
    loss_scale: float
    stopwatch: Stopwatch


class BySource(NamedTuple):
    losses: list[float]
    """The summed cross-entropy of each source."""
    targets: list[float]


@dataclass(frozen=True)
class StepResult:
    losses: dict[str, float]
    """The loss, under that name, and its terms. Each is the sum over every rank's targets."""
    by_source: BySource
    loads: list[float]
    counts: list[float]
    """The sums over the ranks of the caller's `counts`."""
    grad_norm: float
    """The norm before clipping. If it is not finite, the weights are as they were."""
    backward_seconds: float
    optimizer_seconds: float
    """The time of the update. A GPU is still updating when the step returns, so there it is the previous step's."""
    own_seconds: float
    """The part of the passes in which this rank did not wait for weights or gradients from others."""


class Engine(ABC):
    """A model and its optimizer on this job's ranks. A step is `forward_backward` and then `update`."""

    module: ModelWithLoss
    optimizer: torch.optim.Optimizer
    placement: Placement
    """Where the model's weights go while it is built."""
    slices: dict[str, FlatSlice]
    """Where the optimizer has this rank's share of each trained parameter."""
    forward_is_collective = False
    """Whether a forward pass on one rank needs one on every rank."""

    def __init__(self, world: World, config: EngineConfig, accelerator: Any) -> None:
        self.world, self.config, self.accelerator = world, config, accelerator
        self.resources = ExitStack()
        """The engine's hooks and buffers. Closing them leaves the model free for another use."""
        self._autocasts = False
        self._last_update: Stopwatch | None = None
        self._compute_time, self._order = ComputeTime(world.device), WeightOrder(config.dims)

    @property
    def model(self) -> nn.Module:
        return self.module.model

    def prepare(self, module: ModelWithLoss, optimizer: Callable[[], torch.optim.Optimizer]) -> None:
        """Take over a model that was built with `placement`, and make its optimizer."""
        self.module, self.optimizer = module, optimizer()
        groups = {parameter: group for group in self.optimizer.param_groups for parameter in group["params"]}
        self._group_of = {name: groups[each] for name, each in self.model.named_parameters() if each in groups}
        self.slices = self._flatten()
        if isinstance(self.optimizer, Muon):
            matrices = {name: part for name, part in self.slices.items() if self._group_of[name]["orthogonalize"]}
            self.optimizer.use_slices(matrices, partitioned=self.config.sharding.is_partitioned)
        if isinstance(self.optimizer, UserOptimizer):
            self.optimizer.use_slices(self.slices, self._group_of)

    @abstractmethod
    def _flatten(self) -> dict[str, FlatSlice]:
        """Give the optimizer flat fp32 master weights in place of the model's parameters, and return the `slices`."""

    def reconfigure(self, config: EngineConfig) -> None:
        """Take the micro-batch and the accumulation of another stage."""
        self.config = config

    def use_fp32_weights(self) -> bool:
        """Compute with the master weights, under autocast, and return whether that changes anything."""
        return False

    def use_kernels(self, names: Collection[str], *, has_own_code: bool) -> None:  # noqa: B027 - Most have none.
        """Take up the plan's kernels that need the engine. Only a user's own code can write to the weights unasked."""

    def use_graphs(self, *, required: bool) -> None:
        """Replay micro-batches as CUDA graphs. If they are not `required`, a model that cannot be recorded runs on."""
        raise NotImplementedError(f"{type(self).__name__} cannot be recorded")

    def forward_backward(self, micro_batches: Iterable[MicroBatch], num_targets: float, loss_scale: float) -> Passes:
        """Compute the gradient of the summed loss of every rank's micro-batches, divided by `num_targets`.

        Nothing is read from the device, so the caller can prepare the next step before it calls `update`.
        """
        device, losses = self.world.device, dict[str, Tensor]()
        by_source = torch.zeros(2, self.module.loss_config.sources, dtype=torch.float64, device=device)
        loads: Any = 0
        weight = self.config.dims.gradient_ranks / num_targets  # Every engine averages the gradients over the ranks.
        with Stopwatch(device) as stopwatch, self.module.splitting_rows():
            for loss in self._run_passes(micro_batches, weight, loss_scale):
                for name, value in {**loss.terms, "loss": loss.total}.items():
                    losses[name] = losses.get(name, 0) + value.detach().double()
                if loss.by_source is not None:
                    by_source += loss.by_source
                loads = by_source[:0] if loss.loads is None else loads + loss.loads
        return Passes(losses, by_source, loads, loss_scale, stopwatch)

    @abstractmethod
    def _run_passes(self, micro_batches: Iterable[MicroBatch], weight: float, loss_scale: float) -> Iterator[Loss]:
        """Run a step's passes, in any order, on the losses times `weight`, and reduce the gradient over the ranks.

        It yields each micro-batch's loss, which need only last until the next one is asked for.
        """

    def update(self, passes: Passes, lr: float, counts: Sequence[float] = ()) -> StepResult:
        """Clip the gradient, and step if it is finite. `counts` are summed over the ranks together with the losses."""
        for group in self.optimizer.param_groups:
            group["lr"], group["schedule_lr"] = lr * group["lr_ratio"], lr
        device, dims = self.world.device, self.config.dims
        sums = {"losses": torch.stack([*passes.losses.values()]), "loads": passes.loads}
        sums["source_losses"], sums["source_targets"] = passes.by_source
        if not dims.counts_loss:
            sums = {name: torch.zeros_like(part) for name, part in sums.items()}
        of_host = np.array([*(count * dims.counts_rows for count in counts), *self._order.powers], np.float64)
        sums["counts"], sums["order"] = to_device(of_host, device).split([len(counts), len(self._order.powers)])
        with Stopwatch(device) as stopwatch:
            totals, norm = self._update(sums, passes.loss_scale)
        self._order.check(totals["order"])
        finished, self._last_update = self._last_update if device.type == "cuda" else stopwatch, stopwatch
        return StepResult(
            losses=dict(zip(passes.losses, totals["losses"], strict=True)),
            by_source=BySource(totals["source_losses"], totals["source_targets"]),
            loads=totals["loads"],
            counts=totals["counts"],
            grad_norm=norm,
            backward_seconds=passes.stopwatch.seconds,
            optimizer_seconds=finished.seconds if finished else 0.0,
            own_seconds=self._compute_time.take(),
        )

    @abstractmethod
    def _update(self, sums: Sums, loss_scale: float) -> tuple[Totals, float]:
        """Clip and step, and return what `_read` gives for `sums`, and the gradient's norm."""

    def _read(self, sums: Sums, **local: Tensor) -> Totals:
        """The ranks' totals of `sums` and this rank's `local` values, by one all-reduce and one wait for the device."""
        parts = {name: part.double().view(-1) for name, part in (sums | local).items()}
        values = torch.cat([*parts.values()])
        if self.config.dims.ranks > 1:
            dist.all_reduce(values[: sum(part.numel() for part in sums.values())])
        numbers = iter(values.tolist())
        return {name: list(islice(numbers, len(part))) for name, part in parts.items()}

    def _clip_and_step(self, gradients: list[Tensor], norm: float, scale: float) -> bool:
        """Step if the norm is finite, and say whether it is. `gradients` are `scale` times the true ones."""
        if not math.isfinite(norm):
            return False
        limit = self.config.max_grad_norm
        divisor = scale * max(1.0, (norm + 1e-6) / limit if limit else 1.0)
        if isinstance(self.optimizer, torch.optim.AdamW):  # Its kernel divides as it reads.
            on_device = torch.full((), divisor, device=self.world.device) if divisor != 1 else None
            self.optimizer.grad_scale = on_device  # type: ignore[attr-defined]
        elif divisor != 1:
            torch._foreach_div_(gradients, divisor)
        self.optimizer.step()
        return True

    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> list[Tensor]:
        """The summed cross-entropy of each micro-batch, on the device. Every rank must pass equally many."""
        with self.inference(long_rows=True), self.module.splitting_rows():
            return [self.module(micro, cross_entropy_only=True).total for micro in micro_batches]

    @contextmanager
    def inference(self, *, long_rows: bool = False) -> Iterator[None]:
        """Let the model be called outside a step. Nothing is compiled for that, as the shapes vary.

        With `long_rows`, flex attention still compiles itself. It would otherwise hold all of its scores.
        """
        modes = {module: module.training for module in self.module.modules()}
        self.module.eval()
        stance = "default" if long_rows else "force_eager"
        try:
            with torch.no_grad(), self._autocast(), torch.compiler.set_stance(stance):
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.world.device.type, self.config.dtype) if self._autocasts else nullcontext()

    def shards(self, *, include_frozen: bool) -> Iterator[TensorShard]:
        """This rank's part of all that a checkpoint holds. Frozen are the buffers and the weights that do not train."""
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                part = self.slices[name]
                state = {"weight": part.flat, **moments(self.optimizer, part.flat, self._group_of[name])}
                for kind, flat in state.items():
                    yield self._shard(kind, name, part.of(flat.detach()))
            elif include_frozen:
                yield self._frozen_shard(name, parameter)
        if isinstance(self.optimizer, Muon):
            yield from (self._replicated("second_moment", *each) for each in self.optimizer.second_moments.items())
        if include_frozen:
            for name, buffer in persistent_buffers(self.model).items():
                yield self._replicated("weight", name, buffer)

    @abstractmethod
    def _shard(self, kind: str, name: str, values: Tensor) -> TensorShard:
        """Say where `values`, this rank's slice of a trained weight or of its state, lie in the whole tensor."""

    def _frozen_shard(self, name: str, parameter: nn.Parameter) -> TensorShard:
        return self._replicated("weight", name, parameter)

    def _replicated(self, kind: str, name: str, tensor: Tensor) -> TensorShard:
        """A tensor that every rank holds in full."""
        values, world = tensor.detach().view(-1), self.world
        return TensorShard(kind, name, tuple(tensor.shape), values, Region.flat(0, len(values)), world.size, world.rank)

    def weights(self) -> WeightShards:
        """Views of the fp32 master weights."""
        return WeightShards((each for each in self.shards(include_frozen=False) if each.kind == "weight"), self.world)

    def in_deepspeeds_order(self) -> AbstractContextManager[None]:
        """Within this, `shards` lie where DeepSpeed's own mapping says, which is wrong under `round_robin_gradients`.

        A checkpoint that was written by that mapping is scrambled, and loading it by the same one puts it right.
        """
        return nullcontext()

    def writes_to_masters(self) -> int:
        """A number that grows whenever something writes to the master weights."""
        return sum(flat._version for group in self.optimizer.param_groups for flat in group["params"])

    def adopt_edits(self) -> None:  # noqa: B027 - Under FSDP2 the model's parameters are the masters.
        """Give the masters the values of any working weights that were written to."""

    def after_loading(self, updates: int) -> None:
        """Take up what was written to the shards. `updates` is how many steps the optimizer has taken."""
        set_update_count(self.optimizer, updates)

    @abstractmethod
    def hand_back(self) -> None:
        """Put the fp32 master weights into the model, for the user who passed it. The engine is of no use after it."""
