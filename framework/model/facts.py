"""What a probe has found out about a model, and the small batches that probes and checks run it on."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from framework.data.batch import Batch
from framework.model.loss.model_call import MicroBatch, ModelCall, ModelOutput
from framework.model.structure import head_of, is_plain_linear
from framework.system.seeds import seed_everything


class LogitTransform(NamedTuple):
    """What a model does to its head's results: it multiplies them by `scale`, and bends them to stay within `cap`."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, values: Tensor) -> Tensor:
        if self.cap:
            return values.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return values if self.scale == 1 else values.mul_(self.scale)

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative, at the values that have become these logits."""
        return logits.div(self.cap).square_().sub_(1).mul_(-self.scale) if self.cap else self.scale


UNCHANGED = LogitTransform()


@dataclass(frozen=True)
class ModelFacts:
    """The defaults are the cautious facts, which hold for any model."""

    transform: LogitTransform | None = None
    """What the model does to its head's results, if a chunked head can do the same."""
    needs_logits: str | None = None
    """Why the loss needs the full logits, if there is no `transform`."""
    leak: str | None = "the model has not been tried on packed rows"
    """Why packed documents cannot be kept from attending to each other, or None if they can."""
    takes_bounds: bool = False
    """Whether its attention works with the documents' bounds in place of a mask."""
    scans: tuple[str, ...] = ()
    """The names of its functions, other than attention, that run along a row."""
    has_gated_experts: bool = False
    has_own_loss: bool = True
    needs_fp32_weights: bool = False
    """Whether it fails on weights in bf16. That depends on the device, so only the built model shows it."""


@dataclass(frozen=True)
class ProbeInputs:
    tokens: int
    """The number of ids that stand for a token."""
    seq_len: int
    device: torch.device
    dtype: torch.dtype = torch.float32
    """The type of the matmuls. The weights do not tell it: FSDP2 keeps them in fp32, and so does autocast."""

    @property
    def width(self) -> int:
        """Rows are short, and within any model's context."""
        return max(2, min(16, self.seq_len - 1))

    def batch(self, *, swapped: bool | None = None) -> MicroBatch:
        """Two rows. With `swapped`, each packs two documents, and if it is true the rows trade their first ones."""
        return MicroBatch.of(self.rows(swapped=swapped), slice(None), self.device)

    def rows(self, *, swapped: bool | None = None) -> Batch:
        ids = np.random.default_rng(0).integers(self.tokens, size=(2, self.width + 1))
        positions = np.tile(np.arange(self.width), (2, 1))
        if swapped is not None:
            half = self.width // 2
            ids[:, :half] = (ids[0, :half] + [[swapped], [not swapped]]) % self.tokens
            positions[:, half:] -= half
        return Batch(ids[:, :-1], ids[:, 1:], positions, ids.size)


def with_large_logits(call: ModelCall, micro: MicroBatch, labels: Tensor | None) -> ModelOutput:
    """A fresh model's logits are so small that a soft cap or a z-loss would not show."""
    return with_planted_logits(call, micro, labels, lambda hidden, logits: large_logits(logits.shape).to(hidden))


def large_logits(shape: torch.Size) -> Tensor:
    return 20 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def with_planted_logits(
    call: ModelCall, micro: MicroBatch, labels: Tensor | None, plant: Callable[[Tensor, Tensor], Tensor]
) -> ModelOutput:
    """Call the model with `plant(hidden, logits)` in place of its head's result, if that is a linear layer."""
    seed_everything("probe")  # A module may draw even in evaluation mode, and trials are compared.
    with ExitStack() as stack:
        if (head := head_of(call.model)) and is_plain_linear(head):
            hook = head.register_forward_hook(lambda _, inputs, logits: plant(inputs[0], logits), prepend=True)
            stack.enter_context(hook)
        return call(micro, labels)
