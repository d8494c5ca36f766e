"""What the rest of the trainer knows of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framework.distributed.world import World
from framework.engine.config import EngineConfig
from framework.engine.devices import clock
from framework.model.building.placement import Placement
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_with_loss import Loss, ModelWithLoss
from framework.model.structure import persistent_buffers
from framework.optim.state import set_update_count


@dataclass(frozen=True)
class TensorShard:
    """The part of a weight, or of its optimizer state, that this rank holds."""

    kind: str
    name: str
    shape: tuple[int, ...]
    values: Tensor
    """A flat view: writing to it changes the engine's state."""
    offset: int = 0
    replicated: bool = False
    """Whether every rank holds the same values."""

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.name}"


@dataclass(frozen=True)
class StepResult:
    loss: Loss
    """The sums over this rank's micro-batches."""
    grad_norm: float
    """The norm before clipping. If it is not finite, the weights are as they were."""
    backward_seconds: float
    optimizer_seconds: float


class Engine(ABC):
    module: ModelWithLoss
    optimizer: torch.optim.Optimizer
    placement: Placement
    forward_is_collective = False
    """Whether a forward pass on one rank needs one on every rank."""

    def __init__(self, world: World, config: EngineConfig, accelerator: Any) -> None:
        self.world, self.config, self.accelerator = world, config, accelerator
        self.resources = ExitStack()
        """Closing these leaves the model free for another use."""

    @property
    def model(self) -> nn.Module:
        return self.module.model

    @abstractmethod
    def prepare(self, module: ModelWithLoss, optimizer: Callable[[], torch.optim.Optimizer]) -> None:
        """Take over a model that was built with `placement`."""

    def step(self, micro_batches: Iterable[MicroBatch], num_targets: float, lr: float, scale: float) -> StepResult:
        """One update on the summed loss of every rank's micro-batches, divided by `num_targets`. `scale` is fp16's."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_ratio"]
        device, terms = self.world.device, dict[str, Tensor]()
        weight = self.config.dims.dp_size / num_targets  # Every engine averages the gradients over the ranks.
        start, total = clock(device), torch.zeros((), dtype=torch.float64, device=device)
        for count, micro in enumerate(micro_batches, 1):
            loss = self._accumulate(micro, weight, scale, last=count == self.config.accumulation)
            total += loss.total.detach()
            terms |= {name: terms.get(name, 0) + term for name, term in loss.terms.items()}
        middle = clock(device)
        norm = self._update(scale)
        return StepResult(Loss(total, terms), norm, middle - start, clock(device) - middle)

    @abstractmethod
    def _accumulate(self, micro: MicroBatch, weight: float, loss_scale: float, *, last: bool) -> Loss:
        """Add the gradient of the micro-batch's loss, times `weight`. After the `last`, the ranks have reduced it."""

    @abstractmethod
    def _update(self, loss_scale: float) -> float:
        """Clip and step if the gradient is finite, clear it, and return its norm."""

    def shards(self, *, include_frozen: bool) -> Iterator[TensorShard]:
        """All that a checkpoint holds. Frozen are the buffers and the weights that do not train."""
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                yield from self._trained_shards(name, parameter)
            elif include_frozen:
                yield from self._frozen_shards(name, parameter)
        if include_frozen:
            for name, buffer in persistent_buffers(self.model).items():
                yield replicated_shard("weight", name, buffer)

    @abstractmethod
    def _trained_shards(self, name: str, parameter: nn.Parameter) -> Iterator[TensorShard]: ...

    def _frozen_shards(self, name: str, parameter: nn.Parameter) -> Iterator[TensorShard]:
        yield replicated_shard("weight", name, parameter)

    def after_loading(self, updates: int) -> None:
        """Call this after writing to the shards. `updates` is how many steps the optimizer has taken."""
        set_update_count(self.optimizer, updates)

    def as_release_1_saw_it(self) -> AbstractContextManager[None]:
        """Within this, `shards` are where release 1 took them to be. It was wrong under `round_robin_gradients`."""
        return nullcontext()

    @contextmanager
    def inference(self, *, long_rows: bool = False) -> Iterator[None]:
        """Use this to call the model outside a step. Its blocks are not compiled for that, as the shapes vary.

        With `long_rows`, flex attention still compiles itself. It would otherwise hold all of its scores.
        """
        modes = {module: (module.training, module._compiled_call_impl) for module in self.module.modules()}
        self.module.eval()
        for module in modes:
            module._compiled_call_impl = None
        stance = "default" if long_rows else "force_eager"
        try:
            with torch.no_grad(), self._autocast(), torch.compiler.set_stance(stance):
                yield
        finally:
            for module, (training, compiled) in modes.items():
                module.training, module._compiled_call_impl = training, compiled

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()


def replicated_shard(kind: str, name: str, tensor: Tensor) -> TensorShard:
    return TensorShard(kind, name, tuple(tensor.shape), tensor.detach().view(-1), replicated=True)
