"""Training on a loss that the model computes itself, and finding out by trial how that loss wants its labels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from framework.data.batch import IGNORE
from framework.model.facts import with_large_logits
from framework.model.loss.model_call import MicroBatch, ModelCall, ModelOutput, loss_of_logits
from framework.model.structure import context_of, settings_named, without_adapters
from framework.system.errors import UserError


@dataclass(frozen=True)
class OwnLoss:
    """How to get the loss that a model computes itself, on the right targets."""

    shifts: bool
    """Whether the loss takes each token's own id as its label, as transformers does, and not the next token's."""
    ignore: int | None = IGNORE
    """The label that its cross-entropy passes over, if that is known."""
    summed: bool = False
    additive: bool = False
    """Whether the loss is the cross-entropy plus other terms, so that ours, on all targets, can replace its own."""

    @property
    def takes_masks(self) -> bool:
        return self.ignore is not None and self.ignore < 0

    def labels(self, labels: Tensor, *, any_target: bool = True) -> Tensor:
        """A mean over no target would be NaN, and an unknown label may fail on the device."""
        return labels.where(labels != IGNORE, self.ignore if self.ignore is not None and any_target else 0)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The model's loss for these labels, if it adds nothing."""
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


def find_own_loss(call: ModelCall, micro: MicroBatch, *, trusted: bool) -> OwnLoss | None:
    """The conventions of the model's loss, or None if that is just our cross-entropy.

    One value cannot show a term that is 0 at the start, so only a `trusted` model is judged by it.
    """
    labels, spy = micro.labels.clamp(min=0), _CrossEntropySpy()
    is_module = not call.is_transformers

    def attempt(labels: Tensor) -> ModelOutput:
        """A module that takes no targets can only find them in its inputs."""
        return with_large_logits(call, micro if call.takes_targets else micro._replace(input_ids=labels), labels)

    with spy:
        output = attempt(labels)
    only_in_training = output.loss is None
    with _in_training(call.model) if only_in_training else nullcontext():
        if only_in_training:
            with spy:
                output = attempt(labels)
        if output.loss is None:
            if is_module and output.aux_loss is not None:
                raise UserError(
                    "Your module's aux_loss would not be trained on. Return it as a part of its total loss."
                )
            return None
        own = _label_conventions(call, attempt, labels, output, spy)
        if output.logits is None:
            return own
        added = _added(own, output, labels)
        # Some models compute their loss in half precision.
        tolerance = 4 * torch.finfo(output.loss.dtype).eps * abs(output.loss.item())
        if abs(added) <= tolerance and trusted:
            return None
        other = attempt(labels.flip(1))
        own = replace(own, additive=abs(_added(own, other, labels.flip(1)) - added) <= 2 * tolerance)
    moved = abs(own.cross_entropy(other.logits, labels.flip(1)) - own.cross_entropy(output.logits, labels))
    if is_module and abs(other.loss - output.loss) < 0.01 * moved:  # type: ignore[operator]
        raise UserError(
            "Your module's loss hardly depends on the targets, and nothing is added to it. Return the whole loss, with "
            "the cross-entropy. If this one is meant, name it in train.loss."
        )
    return own


def _label_conventions(
    call: ModelCall, attempt: Callable[[Tensor], Any], labels: Tensor, output: Any, spy: "_CrossEntropySpy"
) -> OwnLoss:
    """Whether the model's loss shifts its labels, whether it sums or averages, and which label it ignores."""
    own = OwnLoss(shifts=not call.takes_targets or attempt(_changed(labels, 0)).loss.equal(output.loss))
    if output.logits is None:
        return own
    mean = own.cross_entropy(output.logits, labels)
    own = replace(own, summed=bool(output.loss > mean * labels.numel() / 2) and labels.numel() > 8 and spy.sums)
    if call.is_transformers:
        return own
    own = replace(own, ignore=spy.ignored if call.takes_targets else None)
    counts_ignored = own.takes_masks and spy.sums and not own.summed and _counts_ignored(attempt, labels, own)
    return replace(own, ignore=None) if counts_ignored else own


def _added(own: OwnLoss, output: ModelOutput, labels: Tensor) -> float:
    """What the model's loss has besides the cross-entropy."""
    return float(output.loss - own.cross_entropy(output.logits, labels))  # type: ignore[operator]


def _changed(labels: Tensor, column: int) -> Tensor:
    """With another label at one place of the first row."""
    changed = labels.clone()
    changed[0, column] = labels[0, column] == 0
    return changed


def _counts_ignored(attempt: Callable[[Tensor], Any], labels: Tensor, own: OwnLoss) -> bool:
    """In a mean over the real targets, each weighs twice as much once the second of two rows is ignored."""
    halved = own.labels(torch.stack([labels[0], torch.full_like(labels[1], IGNORE)]))
    half, full = (abs(attempt(_changed(rows, -1)).loss - attempt(rows).loss) for rows in (halved, labels))
    return bool(half < 1.5 * full)


@contextmanager
def _in_training(model: nn.Module) -> Iterator[None]:
    """For a `forward` that returns its loss only `if self.training`. Its layers stay in evaluation mode."""
    model = without_adapters(model)
    mode, buffers = model.training, {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.training = True
    try:
        yield
    finally:
        model.training = mode
        for name, values in buffers.items():
            model.get_buffer(name).copy_(values)


class _CrossEntropySpy(TorchFunctionMode):
    """Modules disagree on the label that means "ignore", and a wrong guess would fail on the device, for good."""

    def __init__(self) -> None:
        super().__init__()
        self._labels: set[int] = set()
        self.sums = False

    @property
    def ignored(self) -> int | None:
        return next(iter(self._labels)) if len(self._labels) == 1 else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point():
            self._labels.add(kwargs["ignore_index"])
            self.sums |= kwargs["reduction"] != "mean"
        return function(*args, **(kwargs or {}))
