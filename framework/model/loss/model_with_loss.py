"""A model and its training loss as one module, which is what an engine wraps and steps."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from framework.data.batch import IGNORE
from framework.distributed.parallel_dims import ParallelDims
from framework.model.loss.attention import varlen_attention
from framework.model.loss.cross_entropy import UNCHANGED, LogitTransform, loss_of_logits, losses_of_logits
from framework.model.loss.forward_context import ForwardContext, chunked_head, packing_from_host
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_call import ModelCall, ModelOutput
from framework.model.loss.own_loss import OwnLoss
from framework.model.loss.sequence import sequence_parallel
from framework.model.loss.user_loss import UserLoss
from framework.model.structure import head_of


@dataclass(frozen=True)
class LossConfig:
    """How the loss is computed. `model/probes/loss.py` finds out what suits a model."""

    call: ModelCall
    chunked: bool = False
    """The head computes the loss itself, chunk by chunk."""
    transform: LogitTransform = UNCHANGED
    """What the model does to the head's results, and a chunked head must therefore do too."""
    router_weight: float = 0.0
    """The weight of the experts' balancing loss."""
    own_loss: OwnLoss | None = None
    """The model's own loss takes the place of ours, the balancing loss included."""
    user_loss: UserLoss | None = None
    """Its terms take the place of the cross-entropy."""
    z_loss: float = 0.0
    sources: int = 0
    """The number of sources whose losses are told apart."""
    seq_len: int = 0
    """Rows of this width are known to fit the model."""
    compiled: bool = False
    """The chunked loss makes one compiled pass over the logits."""
    varlen: bool = False
    """Packed documents are kept apart by variable-length attention, and not by a mask."""

    def cross_entropy_only(self) -> "LossConfig":
        return LossConfig(ModelCall(self.call.model, self.call.style), self.chunked, self.transform)


class Loss(NamedTuple):
    """Sums over a micro-batch's targets."""

    total: Tensor
    terms: dict[str, Tensor]
    """Detached parts of the total, each of which is logged as `train/NAME`."""
    by_source: Tensor | None = None
    """The cross-entropy of each source, and in a second row its number of targets."""
    by_token: Tensor | None = None
    """The cross-entropy at each position, if that was asked for."""


class ModelWithLoss(nn.Module):
    """It computes the plain cross-entropy until `configure` is called. `close` leaves the model as it was."""

    def __init__(self, model: nn.Module, dims: ParallelDims | None = None, device: str = "cpu") -> None:
        super().__init__()
        self.model, self.context, self.dims = model, ForwardContext(), dims or ParallelDims()
        self._device = device
        if self.dims.tensor > 1:
            self.context.tensor_mesh = self.dims.weight_mesh(self._device)["tensor"]
        self.loss_config = LossConfig(ModelCall.of(model))
        self._installed = ExitStack()

    def configure(self, config: LossConfig) -> None:
        self.close()
        self.loss_config = config
        self._installed.enter_context(packing_from_host(self.context))
        if config.varlen:
            self._installed.enter_context(varlen_attention(self.context))
        if self.dims.sequence > 1:
            group = self.dims.row_mesh(self._device).get_group("sequence")
            self._installed.enter_context(sequence_parallel(self.model, self.context, group))
        if config.chunked:
            self._installed.enter_context(chunked_head(head_of(self.model), self.context, config.transform))

    def close(self) -> None:
        self._installed.close()

    def splitting_rows(self) -> AbstractContextManager[object]:
        """Wrap the forward and backward passes of micro-batches that were made for `dims` in this."""
        return patch.object(self.context, "is_split", True) if self.dims.sequence > 1 else nullcontext()

    def forward(self, micro: MicroBatch, *, cross_entropy_only: bool = False, by_token: bool = False) -> Loss:
        config = self.loss_config.cross_entropy_only() if cross_entropy_only else self.loss_config
        self.context.z_loss, self.context.compiled = config.z_loss, config.compiled
        micro.mark_dynamic()
        with self.context.holding(micro):
            output, loss = _loss(config, micro, self.context)
            if not (by_token or config.sources) or output.logits is None:
                return loss
            chunked = self.context.losses
            losses = losses_of_logits(output.logits, micro) if chunked is None else micro.from_targets(chunked)
        if by_token:
            return loss._replace(by_token=losses)
        return loss if micro.sources is None else loss._replace(by_source=_by_source(losses, micro, config.sources))


def _by_source(losses: Tensor, micro: MicroBatch, sources: int) -> Tensor:
    """`index_add` would sum in an order that varies on a GPU."""
    assert micro.sources is not None
    rows = torch.stack([losses.sum(1, dtype=torch.float64), (micro.labels != IGNORE).sum(1).double()])
    return rows[:, :, None].where(micro.sources[:, None] == torch.arange(sources, device=rows.device), 0).sum(1)


def _loss(config: LossConfig, micro: MicroBatch, context: ForwardContext) -> tuple[ModelOutput, Loss]:
    terms: dict[str, Tensor] = {}
    if config.own_loss:
        output, total = config.own_loss(config.call, micro, config.z_loss, config.seq_len)
    elif config.user_loss:
        output = config.call(micro)
        own = config.user_loss(output, micro)
        terms, total = {f"loss/{name}": term.detach() for name, term in own.items()}, torch.stack([*own.values()]).sum()
        if config.z_loss:
            total = total + loss_of_logits(output.logits, micro, config.z_loss, cross_entropy=False)
    elif config.chunked:
        output = config.call(micro)
        total = output.logits.sum() + context.total  # type: ignore[operator]
    else:
        output = config.call(micro)
        total = loss_of_logits(output.logits, micro, config.z_loss)
    if not config.router_weight:
        return output, Loss(total, terms)
    router_loss = total.new_zeros(()) if output.router_loss is None else output.router_loss
    summed = (micro.labels != IGNORE).sum() * router_loss.float()
    if not config.own_loss:
        total = total + config.router_weight * summed
    return output, Loss(total, terms | {"router_loss": summed.detach()})
