"""Some parts deep inside a transformers model need the micro-batch, and no argument of its `forward` reaches them.

Each is replaced once, when a job starts, by one that reads a `ForwardContext`. Outside `ModelWithLoss.forward` the
context is empty and they behave as the originals do, so callbacks and generation see an ordinary model.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from transformers import masking_utils

from framework.model.loss.cross_entropy import LogitTransform, linear_cross_entropy
from framework.model.loss.micro_batch import MicroBatch


@dataclass
class ForwardContext:
    micro: MicroBatch | None = None
    z_loss: float = 0.0
    compiled: bool = False
    room: Tensor | None = None
    """Memory that an engine lends for the gradient of the head's weight."""
    total: Tensor | None = None
    losses: Tensor | None = None
    """The chunked head leaves the summed loss here, and the cross-entropy of each target."""
    is_split: bool = False
    """Whether each rank has a part of the rows. It outlasts a forward pass, since the backward pass may repeat that."""
    tensor_mesh: DeviceMesh | None = None
    """The ranks that have the same hidden states, under tensor parallelism."""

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
            self.micro = self.room = self.total = self.losses = None


class ChunkedHead(nn.Linear):
    """A head that computes the summed loss, and returns a zero that carries its gradient in place of the logits.

    The loss is computed inside the head's own call, because that is when ZeRO-3 has gathered the head's weight. The
    engines' hooks need the gradient to pass through the model's output, and a scale or a soft cap leaves a zero alone.
    """

    context: ForwardContext
    transform: LogitTransform

    def forward(self, hidden: Tensor) -> Tensor:
        context = self.context
        if (micro := context.micro) is None:
            return super().forward(hidden)
        rows, targets = micro.at_targets(hidden), micro.at_targets(micro.labels)
        loss_of = partial(
            linear_cross_entropy,
            z_loss=context.z_loss,
            transform=self.transform,
            compiled=context.compiled,
            room=context.room,
        )
        if context.tensor_mesh is None:
            loss, context.losses = loss_of(rows, self.weight, self.bias, targets)
        else:
            loss, context.losses = _shared_out(loss_of, context.tensor_mesh, rows, self.weight, self.bias, targets)
        context.total = loss.detach()
        return (loss - context.total).view(1, 1, 1) / self.transform.scale


def _shared_out(
    loss_of: Callable[..., Any], mesh: DeviceMesh, rows: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Every rank of the mesh has the whole head, so each takes a share of the rows."""

    def replicated(tensor: Tensor) -> DTensor:
        return DTensor.from_local(tensor, mesh, [Replicate()], run_check=False)

    shape = targets.shape
    rows, targets = (replicated(each).redistribute(placements=[Shard(0)]).to_local() for each in (rows, targets))
    head = (None if each is None else replicated(each).to_local(grad_placements=[Partial()]) for each in (weight, bias))
    total, losses = loss_of(rows, *head, targets)
    return (
        DTensor.from_local(total, mesh, [Partial()], run_check=False).full_tensor(),
        DTensor.from_local(losses, mesh, [Shard(0)], run_check=False, shape=shape, stride=(1,)).full_tensor(),
    )


@contextmanager
def chunked_head(head: Any, context: ForwardContext, transform: LogitTransform) -> Iterator[None]:
    """Changing the class in place keeps the weight's ties and the engine's hooks."""
    head.__class__, head.context, head.transform = ChunkedHead, context, transform
    try:
        yield
    finally:
        head.__class__ = nn.Linear
        del head.context, head.transform


def packing_from_host(context: ForwardContext) -> AbstractContextManager[Any]:
    """transformers waits for the device in every forward pass to learn whether a row is packed. The host knows."""
    original = masking_utils.find_packed_sequence_indices

    def document_indices(position_ids: Tensor) -> Tensor | None:
        if context.micro is None:
            return original(position_ids)
        if context.micro.document_bounds is None:
            return None
        return (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(-1)

    # torch 2.11 takes all tracing for an export, for which transformers builds a mask even for plain rows.
    return patch.multiple(
        masking_utils, find_packed_sequence_indices=document_indices, is_torchdynamo_exporting=lambda: False
    )
