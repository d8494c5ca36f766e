"""The summed loss of a micro-batch, for any way in which a model can be called. `probe` finds out which applies."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import torch.nn.functional as F
from torch import Tensor, nn

from framework.data.batch import IGNORE
from framework.errors import UserError
from framework.model.architecture import context_of
from framework.model.cross_entropy import linear_cross_entropy
from framework.model.inputs import MicroBatch
from framework.model.structure import head_of, takes_positions


class Output(NamedTuple):
    logits: Tensor
    loss: Tensor | None
    router_loss: Tensor | None


@dataclass(frozen=True)
class OwnLoss:
    """How to get the loss that a model computes itself, on the right targets."""

    shifts: bool
    """It takes each token's own id as its label, as transformers does, and not the next token's."""
    ignore: int | None = IGNORE
    """The label that its cross-entropy passes over, if that is known."""
    summed: bool = False
    added_term: bool = False
    """Only what it adds to its mean cross-entropy is taken from it, since it cannot be given all of our targets."""

    def labels(self, labels: Tensor, *, any_target: bool = True) -> Tensor:
        """A mean over no target would be NaN, and an unknown label may fail on the device."""
        return labels.where(labels != IGNORE, self.ignore if self.ignore is not None and any_target else 0)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Its loss for these labels, if it adds nothing."""
        logits, labels = (logits[:, :-1], labels[:, 1:]) if self.shifts else (logits, labels)
        ignored = IGNORE if self.ignore is None else self.ignore
        losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=ignored, reduction="sum")
        return losses if self.summed else losses / (labels != ignored).sum().clamp(min=1)


@dataclass(frozen=True)
class Objective:
    model: nn.Module
    call: Literal["transformers", "inputs", "inputs and targets"]
    chunked: bool = False
    """The head computes the loss itself, chunk by chunk."""
    routers: bool = False
    """A mixture of experts is asked for its balancing loss."""
    router_weight: float = 0.0
    own_loss: OwnLoss | None = None
    """The model's own loss takes the place of ours, the balancing loss included."""
    z_loss: float = 0.0
    compiled: bool = False
    """The chunked loss compiles its passes over the logits."""

    def for_evaluation(self) -> Self:
        """The cross-entropy alone."""
        return replace(self, routers=False, router_weight=0.0, own_loss=None, z_loss=0.0, compiled=False)

    def __call__(
        self, forward: Callable[..., Any], micro: MicroBatch, router_losses: list[Tensor] | None = None
    ) -> Tensor:
        """`forward` is the model as the engine has wrapped it. The summed balancing loss joins `router_losses`."""
        if self.own_loss:
            output, loss = self._own(forward, micro, self.own_loss)
        elif self.chunked:
            output, loss = self._chunked(forward, micro)
        else:
            output = self.run(forward, micro)
            loss = self._on_logits(output.logits, micro)
        if self.router_weight and output.router_loss is not None:
            if router_losses is not None:
                router_losses.append(micro.targets * output.router_loss.detach())
            if not self.own_loss:
                loss = loss + self.router_weight * micro.targets * output.router_loss
        return loss

    def _chunked(self, forward: Callable[..., Any], micro: MicroBatch) -> tuple[Output, Tensor]:
        head: Any = head_of(self.model)
        targets = micro.at_targets(micro.labels)

        # Inside the head's own call, its weight is gathered under ZeRO-3 and its gradient is seen by DDP.
        def loss_as_logits(hidden: Tensor) -> Tensor:
            rows = micro.at_targets(hidden)
            loss = linear_cross_entropy(rows, head.weight, head.bias, targets, self.z_loss, compiled=self.compiled)
            return loss.view(1, 1, 1)

        with replaced_forward(head, loss_as_logits):
            output = self.run(forward, micro)
        return output, output.logits.sum()

    def _own(self, forward: Callable[..., Any], micro: MicroBatch, own: OwnLoss) -> tuple[Output, Tensor]:
        rows, width = micro.labels.shape
        given = micro.with_last_token(context_of(self.model)) if own.shifts else micro
        if own.shifts and own.added_term:  # The module may have no room for one more position.
            given = replace(micro, labels=given.labels[:, :-1])
        labels = own.labels(given.labels, any_target=micro.targets > 0)
        output = self.run(forward, given, labels)
        if output.loss is None:
            raise UserError("The model's forward returned a loss at the start, and now returns none")
        # A mean over the targets becomes their sum.
        count = min(micro.targets, 1) if own.summed else micro.targets
        loss = count * (output.loss.float() - (own.cross_entropy(output.logits, labels) if own.added_term else 0))
        if own.added_term or self.z_loss:
            logits = output.logits.reshape(rows, -1, output.logits.shape[-1])[:, :width]
            loss = loss + self._on_logits(logits, micro, cross_entropy=own.added_term)
        return output, loss

    def _on_logits(self, logits: Tensor, micro: MicroBatch, *, cross_entropy: bool = True) -> Tensor:
        logits = micro.at_targets(logits).float()
        terms = [F.cross_entropy(logits, micro.at_targets(micro.labels), reduction="sum")] if cross_entropy else []
        if self.z_loss:
            terms.append(self.z_loss * logits.logsumexp(-1).square().sum())
        return sum(terms[1:], terms[0])

    def run(self, forward: Callable[..., Any], micro: MicroBatch, labels: Tensor | None = None) -> Output:
        """`labels` are for the model's own loss, in the form that it takes."""
        if self.call != "transformers":
            has_positions = not micro.counts_from_zero and takes_positions(self.model)
            positions = {"position_ids": micro.position_ids} if has_positions else {}
            # A module may give all of its logits only if it gets targets, and any will do for that.
            targets = [] if self.call == "inputs" else [micro.labels.clamp(min=0) if labels is None else labels]
            return _unpack(forward(micro.input_ids, *targets, **positions))
        arguments = micro.arguments(flash="flash" in attention_of(self.model))
        if labels is not None:
            arguments["labels"] = labels.reshape(arguments["input_ids"].shape)
        if self.routers:
            arguments["output_router_logits"] = True
        with micro.packing_known():
            return _unpack(forward(**arguments))


def attention_of(model: nn.Module) -> str:
    return getattr(getattr(model, "config", None), "_attn_implementation", None) or "its own"


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own


def _unpack(result: Any) -> Output:
    if isinstance(result, Mapping):
        logits, loss, router_loss = result.get("logits"), result.get("loss"), result.get("aux_loss")
    else:
        items = [
            item for item in (result if isinstance(result, tuple | list) else [result]) if isinstance(item, Tensor)
        ]
        logits = next((item for item in items if item.ndim > 1), getattr(result, "logits", None))
        loss, router_loss = next((item for item in items if item.ndim == 0), getattr(result, "loss", None)), None
    if logits is None:
        raise UserError("The model's forward must return logits, (logits, loss) or a transformers output")
    return Output(logits, loss, router_loss if isinstance(router_loss, Tensor) else None)
