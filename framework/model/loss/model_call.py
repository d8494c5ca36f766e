"""One way to call any causal model, a transformers model or a user's own module, and the losses of its logits."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from framework.data.batch import IGNORE
from framework.model.loss.micro_batch import MicroBatch
from framework.model.structure import attention_of, takes_positions, without_adapters
from framework.system.errors import UserError

_TARGET_NAMES = ("targets", "target", "labels", "y")


class ModelOutput(NamedTuple):
    logits: Tensor
    """A fused loss gives none. Only a transformers model that has been given labels may do that."""
    loss: Tensor | None
    router_loss: Tensor | None
    returned: Any = None
    """What the model returned."""


@dataclass(frozen=True)
class ModelCall:
    model: nn.Module
    style: Literal["transformers", "inputs", "inputs and targets"]
    targets_keyword: str | None = None
    """The name of a module's parameter for the targets, if that is not its second."""
    routers: bool = False
    """A mixture of experts is asked for its balancing loss."""
    masks_padding: bool = False
    """The model is told where padding is, which the balancing loss would otherwise count."""

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """Read the style from the model's class, or else from the signature of its `forward`."""
        if isinstance(without_adapters(model), PreTrainedModel):
            return cls(model, "transformers")
        others = list(inspect.signature(model.forward).parameters.values())[1:]
        positional = [p for p in others[:1] if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if any(p.name in _TARGET_NAMES or p.default is p.empty for p in positional):
            return cls(model, "inputs and targets")
        return cls(model, "inputs", next((p.name for p in others if p.name in _TARGET_NAMES), None))

    @property
    def is_transformers(self) -> bool:
        return self.style == "transformers"

    @property
    def takes_targets(self) -> bool:
        return self.style != "inputs" or self.targets_keyword is not None

    def __call__(self, micro: MicroBatch, labels: Tensor | None = None) -> ModelOutput:
        """`labels` are for the model's own loss, in the form that it takes."""
        if not self.is_transformers:
            has_positions = not micro.counts_from_zero and takes_positions(self.model)
            named = {"position_ids": micro.position_ids} if has_positions else {}
            if self.targets_keyword and labels is not None:
                named[self.targets_keyword] = labels
            # A module may give all of its logits only if it gets targets, and any will do for that.
            targets = [] if self.style == "inputs" else [micro.labels.clamp(min=0) if labels is None else labels]
            return _unpack(self.model(micro.input_ids, *targets, **named))
        arguments = micro.arguments(flash="flash" in attention_of(self.model))
        if labels is not None:
            arguments["labels"] = labels.reshape(arguments["input_ids"].shape)
        if self.routers:
            arguments["output_router_logits"] = True
        if self.masks_padding and (mask := micro.padding_mask()) is not None:
            arguments["attention_mask"] = mask
        return _unpack(self.model(**arguments), may_lack_logits=labels is not None)


def _unpack(result: Any, *, may_lack_logits: bool = False) -> ModelOutput:
    if isinstance(result, Mapping):
        logits, loss, router_loss = result.get("logits"), result.get("loss"), result.get("aux_loss")
    else:
        values = result if isinstance(result, tuple | list) else [result]
        items = [item for item in values if isinstance(item, Tensor)]
        logits = next((item for item in items if item.ndim > 1), getattr(result, "logits", None))
        loss, router_loss = next((item for item in items if item.ndim == 0), getattr(result, "loss", None)), None
    if logits is None and not may_lack_logits:
        raise UserError("The model's forward must return logits, (logits, loss) or a transformers output")
    loss, router_loss = (value if isinstance(value, Tensor) else None for value in (loss, router_loss))
    return ModelOutput(logits, loss, router_loss, result)  # type: ignore[arg-type]


def loss_of_logits(logits: Tensor, micro: MicroBatch, z_loss: float, *, cross_entropy: bool = True) -> Tensor:
    """The sum over the targets of the cross-entropy, plus `z_loss * logsumexp**2`."""
    logits, labels = micro.at_targets(logits).float(), micro.at_targets(micro.labels)
    terms = [F.cross_entropy(logits, labels, reduction="sum")] if cross_entropy else []
    if z_loss:
        terms.append(z_loss * logits.logsumexp(-1).square().where(labels != IGNORE, 0).sum())
    return sum(terms[1:], terms[0])
