"""A kernel: a faster way to compute a part of a model, with the plain computation that it must equal."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from framework.config.schema import ModelConfig
from framework.model.facts import ModelFacts, ProbeInputs
from framework.model.loss.model_call import MicroBatch
from framework.plan import Plan


@dataclass
class ForwardContext:
    """How parts deep inside a transformers model get the micro-batch, which no argument of its `forward` carries there.

    Outside `ModelWithLoss.forward` it is empty, and those parts behave as the originals do. So callbacks and generation
    see an ordinary model.
    """

    micro: MicroBatch | None = None
    z_loss: float = 0.0
    compiled: bool = False
    """Whether the chunked head makes one compiled pass over the logits."""
    room: Tensor | None = None
    """Memory that an engine lends for the gradient of the head's weight."""
    adds_directly: bool = False
    """Whether kernels may add to the engine's sums of the gradients. It lasts to the end of the backward pass."""
    sum_of: Any = None
    """A function from a weight to that sum, and to whether it has yet to be written in this step."""
    anchor: Any = None
    """A scalar that needs a gradient, which keeps a kernel in the backward pass when none of its inputs does."""
    loss_weight: float | Tensor | None = None
    """What the backward pass will multiply the loss by, if the head may add its gradient directly."""
    total: Tensor | None = None
    losses: Tensor | None = None
    """The chunked head leaves the summed loss here, and the cross-entropy of each target."""
    is_split: bool = False
    """Whether each rank has a part of the rows. It outlasts a forward pass, since the backward pass may repeat that."""

    @property
    def whole_positions(self) -> Tensor | None:
        """None unless the rows are split."""
        return None if self.micro is None or self.micro.whole is None else self.micro.whole.position_ids

    @contextmanager
    def holding(self, micro: MicroBatch) -> Iterator[None]:
        self.micro = micro
        try:
            yield
        finally:
            self.micro = self.room = self.loss_weight = self.total = self.losses = None


class Comparison(NamedTuple):
    """Two functions that must agree, in values and in any gradients, on random inputs of these shapes."""

    fast: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    shapes: list[tuple[int, ...]]


@dataclass(frozen=True)
class Kernel(ABC):
    name: ClassVar[str]
    """The kernel's name in the log and in the plan."""
    facts: ModelFacts

    @abstractmethod
    def applies(self, config: ModelConfig, plan: Plan) -> bool: ...

    @abstractmethod
    def install(self, model: nn.Module, context: ForwardContext) -> AbstractContextManager[object]:
        """Within this, the model computes with the kernel."""

    @abstractmethod
    def comparison(self, model: nn.Module, inputs: ProbeInputs, z_loss: float) -> Comparison: ...


def add_matmul(total: Tensor, left: Tensor, right: Tensor, *, overwrite: bool = False) -> None:
    """A GPU's matmul can add a product in half precision to an fp32 total itself."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=not overwrite)
    elif left.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=not overwrite, out=total)
    else:
        (total.copy_ if overwrite else total.add_)(left @ right)


@cache
def compiled_once(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


@contextmanager
def registered(interface: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Within this, `function` has that name in one of transformers' tables of attention functions and masks."""
    original, interface[name] = interface[name], function
    try:
        yield
    finally:
        interface[name] = original
