"""What the rest of the trainer knows of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framework.engine.devices import clock
from framework.engine.layout import Layout
from framework.engine.world import World
from framework.model.placement import Placement
from framework.model.structure import persistent_buffers
from framework.optim import set_update_count

Loss = Callable[[Callable[..., Any]], Tensor]
"""Given the model as the engine has wrapped it, returns a micro-batch's summed loss."""


@dataclass(frozen=True)
class Piece:
    """The part of a weight, or of its optimizer state, that this rank holds."""

    kind: str
    name: str
    shape: tuple[int, ...]
    values: Tensor
    """A flat view: writing to it changes the engine's state."""
    offset: int = 0
    replicated: bool = False
    """Every rank holds the same."""

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.name}"


@dataclass(frozen=True)
class Update:
    loss: Tensor
    """This rank's sum."""
    grad_norm: float
    """Before clipping. If it is not finite, the weights are as they were."""
    backward_seconds: float
    optimizer_seconds: float


class Engine(ABC):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    placement: Placement

    def __init__(self, world: World, layout: Layout, accelerator: Any) -> None:
        self.world, self.layout, self.accelerator = world, layout, accelerator

    @abstractmethod
    def prepare(self, model: nn.Module, optimizer: Callable[[], torch.optim.Optimizer]) -> None:
        """Take over a model that was built with `placement`."""

    def step(self, losses: Sequence[Loss], targets: float, lr: float, loss_scale: float) -> Update:
        """One update on the sum of every rank's `losses`, divided by the step's count of `targets`."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_ratio"]
        device = self.world.device
        start, total = clock(device), torch.zeros((), dtype=torch.float64, device=device)
        for index, loss in enumerate(losses, 1):
            # Every engine averages over the ranks.
            total += self._accumulate(loss, self.world.size / targets, loss_scale, last=index == len(losses))
        middle = clock(device)
        norm = self._update(loss_scale)
        return Update(total, norm, middle - start, clock(device) - middle)

    @abstractmethod
    def _accumulate(self, loss: Loss, weight: float, loss_scale: float, *, last: bool) -> Tensor: ...

    @abstractmethod
    def _update(self, loss_scale: float) -> float:
        """Clip and step if the gradient is finite, clear it, and return its norm."""

    def pieces(self, *, frozen: bool) -> Iterator[Piece]:
        """All that a checkpoint holds. `frozen` includes the weights that do not train."""
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                yield from self._trained_pieces(name, parameter)
            elif frozen:
                yield from self._frozen_pieces(name, parameter)
        if frozen:
            yield from (whole("weight", name, buffer) for name, buffer in persistent_buffers(self.model).items())

    @abstractmethod
    def _trained_pieces(self, name: str, parameter: nn.Parameter) -> Iterator[Piece]: ...

    def _frozen_pieces(self, name: str, parameter: nn.Parameter) -> Iterator[Piece]:
        yield whole("weight", name, parameter)

    def restored(self, updates: int) -> None:
        """Call after writing to the pieces. `updates` is how many steps the optimizer has taken."""
        set_update_count(self.optimizer, updates)

    def as_release_1_saw_it(self) -> AbstractContextManager[None]:
        """Within this, `pieces` are where release 1 took them to be. It was wrong under `round_robin_gradients`."""
        return nullcontext()

    @property
    def in_lockstep(self) -> bool:
        """Whether a forward pass on one rank needs one on every rank."""
        return False

    @contextmanager
    def inference(self, *, long_rows: bool = False) -> Iterator[None]:
        """For calling `model` outside a step. Its blocks are not compiled for that, as the shapes vary.

        With `long_rows`, flex attention still compiles itself. It would otherwise hold all of its scores.
        """
        modes = {module: (module.training, module._compiled_call_impl) for module in self.model.modules()}
        self.model.eval()
        for module in modes:
            module._compiled_call_impl = None
        try:
            with (
                torch.no_grad(),
                self._autocast(),
                torch.compiler.set_stance("default" if long_rows else "force_eager"),
            ):
                yield
        finally:
            for module, (training, compiled) in modes.items():
                module.training, module._compiled_call_impl = training, compiled

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def close(self) -> None:  # noqa: B027
        """Leave the model free for another use."""


def whole(kind: str, name: str, tensor: Tensor) -> Piece:
    return Piece(kind, name, tuple(tensor.shape), tensor.detach().view(-1), replicated=True)
