"""The summed loss of a micro-batch, for any way in which a model can be called. `probe` finds out which applies."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import torch.nn.functional as F
from torch import Tensor, nn

from framework.errors import UserError
from framework.model.cross_entropy import linear_cross_entropy
from framework.model.inputs import MicroBatch
from framework.model.structure import head_of


class Output(NamedTuple):
    logits: Tensor
    loss: Tensor | None
    router_loss: Tensor | None


@dataclass(frozen=True)
class Objective:
    model: nn.Module
    call: Literal["transformers", "inputs", "inputs and targets"]
    chunked: bool = False
    """The head computes the loss itself, chunk by chunk."""
    router_weight: float = 0.0
    """The weight of a mixture of experts' balancing loss."""
    own_terms: bool = False
    """The model adds something else to its loss, which only its own loss can give."""
    z_loss: float = 0.0
    compiled: bool = False
    """The chunked loss compiles its passes over the logits."""

    def for_evaluation(self) -> Self:
        """The cross-entropy alone."""
        return replace(self, router_weight=0.0, own_terms=False, z_loss=0.0, compiled=False)

    def __call__(self, forward: Callable[..., Any], micro: MicroBatch) -> Tensor:
        """`forward` is the model as the engine has wrapped it."""
        targets = micro.at_targets(micro.labels)
        if self.chunked:
            head: Any = head_of(self.model)

            # Inside the head's own call, its weight is gathered under ZeRO-3 and its gradient is seen by DDP.
            def loss_as_logits(hidden: Tensor) -> Tensor:
                rows = micro.at_targets(hidden)
                loss = linear_cross_entropy(rows, head.weight, head.bias, targets, self.z_loss, compiled=self.compiled)
                return loss.view(1, 1, 1)

            with replaced_forward(head, loss_as_logits):
                output = self.run(forward, micro)
            loss = output.logits.sum()
        else:
            output = self.run(forward, micro, with_loss=self.own_terms)
            logits = micro.at_targets(output.logits).float()
            loss = F.cross_entropy(logits, targets, reduction="sum")
            if self.z_loss:
                loss = loss + self.z_loss * logits.logsumexp(-1).square().sum()
        if self.router_weight and output.router_loss is not None:
            loss = loss + self.router_weight * micro.targets * output.router_loss
        if self.own_terms and output.loss is not None:
            loss = loss + micro.targets * (output.loss - self.plain_loss(output.logits, micro))
        return loss

    def run(self, forward: Callable[..., Any], micro: MicroBatch, *, with_loss: bool = False) -> Output:
        if self.call == "inputs":
            return _unpack(forward(micro.input_ids))
        if self.call == "inputs and targets":
            # Modules disagree on the label that means "ignore", so they get none, and we mask for ourselves.
            return _unpack(forward(micro.input_ids, micro.labels.clamp(min=0)))
        arguments = micro.arguments(flash="flash" in attention_of(self.model))
        if with_loss:
            arguments["labels"] = arguments["input_ids"]
        with micro.packing_known():
            return _unpack(forward(**arguments))

    def plain_loss(self, logits: Tensor, micro: MicroBatch) -> Tensor:
        """What `run(with_loss=True)` reports as the loss if the model adds nothing to the mean cross-entropy."""
        if self.call != "transformers":
            return F.cross_entropy(logits.flatten(0, 1).float(), micro.labels.clamp(min=0).flatten())
        following = micro.input_ids.view(logits.shape[:2])[:, 1:]
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), following.flatten())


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
    return Output(logits, loss, router_loss)
