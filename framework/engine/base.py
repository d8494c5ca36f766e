"""What the rest of the trainer knows of an engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.distributed.region import Region
from framework.distributed.world import World
from framework.engine.config import EngineConfig
from framework.engine.hardware import Stopwatch
from framework.engine.own_time import OwnTime
from framework.engine.shards import TensorShard, WeightShards
from framework.model.building.placement import Placement
from framework.model.loss.micro_batch import MicroBatch, to_device
from framework.model.loss.model_with_loss import Loss, ModelWithLoss
from framework.model.structure import persistent_buffers
from framework.optim.muon import Muon
from framework.optim.state import FlatSlice, moment_names, set_update_count
from framework.optim.user_optimizer import UserOptimizer


@dataclass(frozen=True)
class StepResult:
    losses: dict[str, float]
    """The loss, under that name, and its terms. Each is the sum over every rank's targets."""
    by_source: tuple[list[float], list[float]]
    """The summed cross-entropy of each source, and its number of targets."""
    counts: list[float]
    """The sums over the ranks of what the caller sent along."""
    grad_norm: float
    """The norm before clipping. If it is not finite, the weights are as they were."""
    backward_seconds: float
    optimizer_seconds: float
    """A GPU is still updating when the step returns, so there this is of the step before."""
    own_seconds: float
    """The part of the passes in which this rank did not wait for weights or gradients from others."""


class Engine(ABC):
    module: ModelWithLoss
    optimizer: torch.optim.Optimizer
    placement: Placement
    slices: dict[str, FlatSlice]
    """Where the optimizer has this rank's share of each trained parameter."""
    forward_is_collective = False
    """Whether a forward pass on one rank needs one on every rank."""

    def __init__(self, world: World, config: EngineConfig, accelerator: Any) -> None:
        self.world, self.config, self.accelerator = world, config, accelerator
        self.resources = ExitStack()
        """Closing these leaves the model free for another use."""
        self._last_update: Stopwatch | None = None
        self._own_time = OwnTime(world.device)

    @property
    def model(self) -> nn.Module:
        return self.module.model

    @abstractmethod
    def prepare(self, module: ModelWithLoss, optimizer: Callable[[], torch.optim.Optimizer]) -> None:
        """Take over a model that was built with `placement`."""

    def _use_slices(self, slices: dict[str, FlatSlice]) -> None:
        """Call this once the optimizer has flat tensors in place of the parameters."""
        self.slices = slices
        if isinstance(self.optimizer, Muon):
            matrices = {name: part for name, part in slices.items() if self._group_of[name]["orthogonalize"]}
            self.optimizer.use_slices(matrices, partitioned=self.config.sharding.is_partitioned)
        if isinstance(self.optimizer, UserOptimizer):
            self.optimizer.use_slices(slices, {name: self._group_of[name] for name in slices})

    def _take_optimizer(self, module: ModelWithLoss, optimizer: torch.optim.Optimizer) -> None:
        """Call this while the optimizer still has the model's own parameters."""
        self.module, self.optimizer, self._moments = module, optimizer, moment_names(optimizer)
        groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
        self._group_of = {name: groups[each] for name, each in self.model.named_parameters() if each in groups}

    def reconfigure(self, config: EngineConfig) -> None:
        """Take the micro-batch and the accumulation of another stage."""
        self.config = config

    def use_fp32_weights(self) -> bool:
        """Compute with the master weights, under autocast. It returns whether that changes anything."""
        return False

    def use_graphs(self, *, required: bool) -> None:
        """Replay micro-batches as CUDA graphs. If they are not `required`, a model that cannot be recorded runs on."""
        raise NotImplementedError(f"{type(self).__name__} cannot be recorded")

    def step(
        self,
        micro_batches: Iterable[MicroBatch],
        num_targets: float,
        lr: float,
        scale: float,
        counts: Callable[[], Sequence[float]] = tuple,
    ) -> StepResult:
        """One update on the summed loss of every rank's micro-batches, divided by `num_targets`. `scale` is fp16's.

        `counts` is called once the device has its work, and its numbers join the all-reduce of the losses.
        """
        for group in self.optimizer.param_groups:
            group["lr"], group["schedule_lr"] = lr * group["lr_ratio"], lr
        device, dims, sums = self.world.device, self.config.dims, dict[str, Tensor]()
        by_source = torch.zeros(2 * self.module.loss_config.sources, dtype=torch.float64, device=device)
        weight = dims.gradient_ranks / num_targets  # Every engine averages the gradients over the ranks.
        with Stopwatch(device) as backward, self.module.splitting_rows():
            for count, micro in enumerate(micro_batches, 1):
                loss = self._accumulate(micro, weight, scale, first=count == 1, last=count == self.config.accumulation)
                for name, value in {**loss.terms, "loss": loss.total}.items():
                    sums[name] = sums.get(name, 0) + value.detach().double()
                if loss.by_source is not None:
                    by_source += loss.by_source.flatten()
            self._finish_backward()
        own_counts = to_device(np.array(counts(), np.float64) * dims.counts_rows, device)
        statistics = torch.cat([torch.cat([torch.stack([*sums.values()]), by_source]) * dims.counts_loss, own_counts])
        if dims.ranks > 1:
            dist.all_reduce(statistics)
        with Stopwatch(device) as update:
            totals, norm = self._update(statistics, scale)
        finished, self._last_update = self._last_update if device.type == "cuda" else update, update
        losses, seconds = dict(zip(sums, totals, strict=False)), finished.seconds if finished else 0.0
        rest, count = totals[len(sums) :], len(by_source) // 2
        return StepResult(
            losses,
            (rest[:count], rest[count : 2 * count]),
            rest[2 * count :],
            norm,
            backward.seconds,
            seconds,
            self._own_time.take(),
        )

    @abstractmethod
    def _accumulate(self, micro: MicroBatch, weight: float, loss_scale: float, *, first: bool, last: bool) -> Loss:
        """Add the gradient of the micro-batch's loss, times `weight`."""

    def _finish_backward(self) -> None:  # noqa: B027 - An engine may have done it in the last backward pass.
        """Complete the ranks' reduction of the gradient."""

    @abstractmethod
    def _update(self, statistics: Tensor, loss_scale: float) -> tuple[list[float], float]:
        """Clip and step if the gradient is finite. It returns `statistics` and the norm, which one wait may read."""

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

    def shards(self, *, include_frozen: bool) -> Iterator[TensorShard]:
        """All that a checkpoint holds. Frozen are the buffers and the weights that do not train."""
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                yield from self._trained_shards(name, parameter)
            elif include_frozen:
                yield from self._frozen_shards(name, parameter)
        if isinstance(self.optimizer, Muon):
            yield from (self._replicated("second_moment", *each) for each in self.optimizer.second_moments.items())
        if include_frozen:
            for name, buffer in persistent_buffers(self.model).items():
                yield self._replicated("weight", name, buffer)

    def weights(self) -> WeightShards:
        """Views of the fp32 master weights."""
        return WeightShards((each for each in self.shards(include_frozen=False) if each.kind == "weight"), self.world)

    @abstractmethod
    def _trained_shards(self, name: str, parameter: nn.Parameter) -> Iterator[TensorShard]: ...

    def _frozen_shards(self, name: str, parameter: nn.Parameter) -> Iterator[TensorShard]:
        yield self._replicated("weight", name, parameter)

    def _replicated(self, kind: str, name: str, tensor: Tensor) -> TensorShard:
        """A tensor that every rank holds in full."""
        values, world = tensor.detach().view(-1), self.world
        return TensorShard(kind, name, tuple(tensor.shape), values, Region.flat(0, len(values)), world.size, world.rank)

    def writes_to_masters(self) -> int:
        """A number that grows whenever something writes to the master weights."""
        return sum(flat._version for group in self.optimizer.param_groups for flat in group["params"])

    def adopt_edits(self) -> None:  # noqa: B027 - Under FSDP2 the model's parameters are the masters.
        """Give the masters the values of any working weights that were written to."""

    def after_loading(self, updates: int) -> None:
        """Call this after writing to the shards. `updates` is how many steps the optimizer has taken."""
        set_update_count(self.optimizer, updates)

    def as_release_1_saw_it(self) -> AbstractContextManager[None]:
        """Within this, `shards` are where release 1 took them to be. It was wrong under `round_robin_gradients`."""
        return nullcontext()

    @abstractmethod
    def hand_back(self) -> None:
        """Put the fp32 master weights into the model, for the user who passed it. The engine is of no use after it."""

    @contextmanager
    def inference(self, *, long_rows: bool = False) -> Iterator[None]:
        """Use this to call the model outside a step. Nothing is compiled for that, as the shapes vary.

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
        return nullcontext()
