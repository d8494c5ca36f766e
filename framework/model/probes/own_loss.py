"""Finding out what a model adds to its loss: the balancing of experts, and terms of its own."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from framework.config.schema import ModelConfig
from framework.data.batch import IGNORE
from framework.model.building.architecture import stated_value
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_call import ModelCall, ModelOutput
from framework.model.loss.model_with_loss import LossConfig
from framework.model.loss.own_loss import OwnLoss
from framework.model.probes.inputs import with_large_logits
from framework.model.structure import accepts_keyword, has_experts, settings_named, without_adapters
from framework.system.errors import UserError

log = logging.getLogger(__name__)

_WEIGHT_NAMES = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


def with_balancing(call: ModelCall, micro: MicroBatch, config: ModelConfig) -> LossConfig:
    """Published configs have a coefficient, and leave it to the trainer to ask for the routers' logits."""
    model, unbalanced = call.model, LossConfig(call)
    if not (call.is_transformers and has_experts(model)):
        return unbalanced
    weight = next(iter(settings_named(model, _WEIGHT_NAMES)), 0.0)
    if not settings_named(model, ["output_router_logits"]):
        if config.legacy and weight > 0:
            log.warning("The experts stay unbalanced, as in release 1, which began this run. A new run balances them.")
            return unbalanced
        if stated_value(config, "output_router_logits") is False:
            log.info("The experts are not balanced, because the config sets output_router_logits to false")
            return unbalanced
        call = replace(call, routers=accepts_keyword(model, "output_router_logits"))
    if weight > 0 and call(micro, micro.input_ids).router_loss is not None:
        return LossConfig(replace(call, masks_padding=not config.legacy), router_weight=weight)
    has_coefficient = any(hasattr(model, name) for name in _WEIGHT_NAMES)
    cause = "its coefficient is 0" if has_coefficient and not weight else f"{type(model).__name__} computes none"
    log.warning("The experts have no balancing loss, because %s. A few of them may come to take all tokens.", cause)
    return unbalanced


def find_own_loss(loss: LossConfig, micro: MicroBatch, *, trusted: bool, legacy: bool) -> OwnLoss | None:
    """None if our cross-entropy, with the balancing loss, is the model's loss.

    One value cannot show a term that is 0 at the start, so only a `trusted` model is judged by it.
    """
    call, labels, spy = loss.call, micro.labels.clamp(min=0), _CrossEntropySpy()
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
            if is_module and output.router_loss is not None:
                raise UserError(
                    "Your module's aux_loss would not be trained on. Return it as a part of its total loss."
                )
            return None
        own = _label_conventions(call, attempt, labels, output, spy)
        if output.logits is None:
            return own
        added = _added(loss, own, output, labels)
        # Some models compute their loss in half precision.
        tolerance = 4 * torch.finfo(output.loss.dtype).eps * abs(output.loss.item())
        has_aux_alone = not loss.router_weight or call(micro).router_loss is not None
        is_plain = abs(added) <= tolerance and has_aux_alone
        if is_plain and trusted:
            return None
        other = attempt(labels.flip(1))
        own = replace(own, additive=abs(_added(loss, own, other, labels.flip(1)) - added) <= 2 * tolerance)
    if legacy:
        was_trained_on = not is_plain and (not is_module or (own.additive and not own.shifts and not own.summed))
        was_seen = not only_in_training and call.targets_keyword is None
        return _as_in_release_1(own, was_seen and (was_trained_on or not call.takes_targets), call.takes_targets)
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


def _as_in_release_1(own: OwnLoss, was_trained_on: bool, takes_targets: bool) -> OwnLoss | None:
    if not was_trained_on:
        log.warning(
            "The model's own loss is still not called, as in release 1, which began this run. "
            "Whatever it has besides the cross-entropy is left out."
        )
        return None
    log.warning("The model's own loss now gets the step's real targets. Release 1, which began this run, did not.")
    return own if takes_targets else replace(own, additive=True)


def _added(loss: LossConfig, own: OwnLoss, output: ModelOutput, labels: Tensor) -> float:
    """What the model's loss has besides the cross-entropy and the balancing loss."""
    balancing = 0 if output.router_loss is None else loss.router_weight * output.router_loss
    return float(output.loss - own.cross_entropy(output.logits, labels) - balancing)  # type: ignore[operator]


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
