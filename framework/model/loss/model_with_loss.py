"""The summed loss of a micro-batch, for any way in which a model can be called. `probe` finds out which applies."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple, Self

import torch.nn.functional as F
from torch import Tensor, nn

from framework.data.batch import IGNORE
from framework.errors import UserError
from framework.model.architecture import context_of
from framework.model.cross_entropy import linear_cross_entropy
from framework.model.inputs import MicroBatch
from framework.model.structure import head_of, settings_named, takes_positions

log = logging.getLogger(__name__)


class Output(NamedTuple):
    logits: Tensor
    """A fused loss gives none. Only a transformers model that has been given labels may do that."""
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
    additive: bool = False
    """It is the cross-entropy plus other terms, so our cross-entropy, on all targets, can stand in for its own."""

    @property
    def takes_masks(self) -> bool:
        return self.ignore is not None and self.ignore < 0

    def labels(self, labels: Tensor, *, any_target: bool = True) -> Tensor:
        """A mean over no target would be NaN, and an unknown label may fail on the device."""
        return labels.where(labels != IGNORE, self.ignore if self.ignore is not None and any_target else 0)

    def total(self, loss: Tensor, micro: MicroBatch, given: MicroBatch) -> Tensor:
        """Its mean over the targets that it was `given` stands for each of those in `micro`."""
        return (given.targets > 0) * (1 if self.summed else micro.targets) * loss.float()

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
    targets_keyword: str | None = None
    """The name of a module's parameter for the targets, if that is not its second."""
    seq_len: int = 0
    """Rows of this width are known to fit the model."""
    chunked: bool = False
    """The head computes the loss itself, chunk by chunk."""
    routers: bool = False
    """A mixture of experts is asked for its balancing loss."""
    router_weight: float = 0.0
    masks_padding: bool = False
    """The model is told where padding is, which the balancing loss would otherwise count."""
    own_loss: OwnLoss | None = None
    """The model's own loss takes the place of ours, the balancing loss included."""
    z_loss: float = 0.0
    compiled: bool = False
    """The chunked loss compiles its passes over the logits."""

    def for_evaluation(self) -> Self:
        """The cross-entropy alone."""
        return type(self)(self.model, self.call, chunked=self.chunked)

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
        if micro.target_index is not None and not (own.takes_masks or own.additive):
            raise UserError(
                "Your module's own loss is no sum of the mean cross-entropy and other terms, and it cannot leave "
                "targets out, so it would train on padding and prompts. Let it take the targets, and compute it with "
                "F.cross_entropy, whose ignore_index must be negative. Or return only the logits."
            )
        given = micro.unshifted(widen=self._has_room(width), context=context_of(self.model)) if own.shifts else micro
        labels = given.input_ids if self.call == "inputs" and not self.targets_keyword else given.labels
        labels = own.labels(labels, any_target=given.targets > 0)
        output = self.run(forward, given, labels)
        if output.loss is None:
            raise UserError("The model's forward returned a loss at the start, and now returns none")
        if output.logits is None:
            if self.z_loss:
                raise UserError("train.z_loss needs the logits, and the model returns only its loss. Set it to 0.")
            return output, own.total(output.loss, micro, given)
        logits = output.logits.reshape(rows, -1, output.logits.shape[-1])
        if logits.requires_grad and not output.loss.requires_grad:
            _warn_of_detached_loss()
            return output, self._on_logits(logits[:, :width], micro)
        if own.additive and not (own.takes_masks and given.targets == micro.targets):
            added = output.loss.float() - own.cross_entropy(logits, labels)
            return output, (1 if own.summed else micro.targets) * added + self._on_logits(logits[:, :width], micro)
        loss = own.total(output.loss, micro, given)
        return output, loss + self._on_logits(logits[:, :width], micro, cross_entropy=False) if self.z_loss else loss

    def _has_room(self, width: int) -> bool:
        """Whether one more position leaves the others as they are. LongRoPE changes them all past its first context."""
        if self.call != "transformers":
            return width < (context_of(self.model) or self.seq_len)
        first_contexts = settings_named(self.model, ["original_max_position_embeddings"])
        for rope in settings_named(self.model, ["rope_parameters"]):
            first_contexts.append(rope.get("original_max_position_embeddings"))
        return width < (context_of(self.model) or width + 1) and width not in first_contexts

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
            named = {"position_ids": micro.position_ids} if has_positions else {}
            if self.targets_keyword and labels is not None:
                named[self.targets_keyword] = labels
            # A module may give all of its logits only if it gets targets, and any will do for that.
            targets = [] if self.call == "inputs" else [micro.labels.clamp(min=0) if labels is None else labels]
            return _unpack(forward(micro.input_ids, *targets, **named))
        arguments = micro.arguments(flash="flash" in attention_of(self.model))
        if labels is not None:
            arguments["labels"] = labels.reshape(arguments["input_ids"].shape)
        if self.routers:
            arguments["output_router_logits"] = True
        if self.masks_padding and (mask := micro.padding_mask()) is not None:
            arguments["attention_mask"] = mask
        with micro.packing_known():
            return _unpack(forward(**arguments), may_lack_logits=labels is not None)


@cache
def _warn_of_detached_loss() -> None:
    log.warning("The model's own loss has no gradient, so the cross-entropy of its logits is trained on instead.")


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


def _unpack(result: Any, *, may_lack_logits: bool = False) -> Output:
    if isinstance(result, Mapping):
        logits, loss, router_loss = result.get("logits"), result.get("loss"), result.get("aux_loss")
    else:
        items = [
            item for item in (result if isinstance(result, tuple | list) else [result]) if isinstance(item, Tensor)
        ]
        logits = next((item for item in items if item.ndim > 1), getattr(result, "logits", None))
        loss, router_loss = next((item for item in items if item.ndim == 0), getattr(result, "loss", None)), None
    if logits is None and not may_lack_logits:
        raise UserError("The model's forward must return logits, (logits, loss) or a transformers output")
    loss, router_loss = (value if isinstance(value, Tensor) else None for value in (loss, router_loss))
    return Output(logits, loss, router_loss)  # type: ignore[arg-type]
