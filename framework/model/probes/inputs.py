"""The small batches and the planted logits that the probes share."""

from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from framework.data.batch import Batch
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_call import ModelCall, ModelOutput
from framework.model.structure import head_of
from framework.seeds import seed_everything


@dataclass(frozen=True)
class ProbeInputs:
    tokens: int
    """The ids below this stand for something."""
    seq_len: int
    device: torch.device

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


def with_large_logits(call: ModelCall, micro: MicroBatch, labels: Tensor | None) -> tuple[ModelOutput, list[Tensor]]:
    """Call the model with large logits planted in place of its head's, and return those as well.

    A fresh model's logits are so small that a soft cap or a z-loss would not show.
    """
    head, planted = head_of(call.model), []

    def plant(_head: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        planted.append((20 * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))).to(inputs[0]))
        return planted[-1].clone()

    seed_everything("probe")  # A module may draw even in evaluation mode, and trials are compared.
    with ExitStack() as stack:
        if type(head) is nn.Linear:
            stack.enter_context(head.register_forward_hook(plant, prepend=True))
        return call(micro, labels), planted
