"""Training on a loss that the model computes itself."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from framework.data.batch import IGNORE
from framework.model.loss.cross_entropy import loss_of_logits
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_call import ModelCall, ModelOutput
from framework.model.structure import context_of, settings_named
from framework.system.errors import UserError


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

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Its loss for these labels, if it adds nothing."""
        logits, labels = (logits[:, :-1], labels[:, 1:]) if self.shifts else (logits, labels)
        ignored = IGNORE if self.ignore is None else self.ignore
        losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=ignored, reduction="sum")
        return losses if self.summed else losses / (labels != ignored).sum().clamp(min=1)

    def __call__(self, call: ModelCall, micro: MicroBatch, z_loss: float, seq_len: int) -> tuple[ModelOutput, Tensor]:
        """The model's output, and its loss summed over the targets. Rows of `seq_len` are known to fit the model."""
        rows, width = micro.labels.shape
        if micro.target_index is not None and not (self.takes_masks or self.additive):
            raise UserError(
                "Your module's own loss is no sum of the mean cross-entropy and other terms, and it cannot leave "
                "targets out, so it would train on padding and prompts. Let it take the targets, and compute it with "
                "F.cross_entropy, whose ignore_index must be negative. Or return only the logits."
            )
        given = micro
        if self.shifts:
            given = micro.unshifted(widen=_has_room(call, width, seq_len), context=context_of(call.model))
        labels = self.labels(given.labels if call.takes_targets else given.input_ids, any_target=given.targets > 0)
        output = call(given, labels)
        if output.loss is None:
            raise UserError("The model's forward returned a loss at the start, and now returns none")
        # Its mean over the targets that it was given stands for each of the micro-batch's targets.
        count = 1 if self.summed else micro.targets
        total = (given.targets > 0) * count * output.loss.float()
        if output.logits is None:
            if z_loss:
                raise UserError("train.z_loss needs the logits, and the model returns only its loss. Set it to 0.")
            return output, total
        logits = output.logits.reshape(rows, -1, output.logits.shape[-1])
        if logits.requires_grad and not output.loss.requires_grad:
            raise UserError("The model's own loss has no gradient. Return one that has, or return only the logits.")
        if self.additive and not (self.takes_masks and given.targets == micro.targets):
            added = output.loss.float() - self.cross_entropy(logits, labels)
            return output, count * added + loss_of_logits(logits[:, :width], micro, z_loss)
        if z_loss:
            total = total + loss_of_logits(logits[:, :width], micro, z_loss, cross_entropy=False)
        return output, total


def _has_room(call: ModelCall, width: int, seq_len: int) -> bool:
    """Whether one more position leaves the others as they are. LongRoPE changes them all past its first context."""
    if not call.is_transformers:
        return width < (context_of(call.model) or seq_len)
    first_contexts = settings_named(call.model, ["original_max_position_embeddings"])
    for rope in settings_named(call.model, ["rope_parameters"]):
        first_contexts.append(rope.get("original_max_position_embeddings"))
    return width < (context_of(call.model) or width + 1) and width not in first_contexts
