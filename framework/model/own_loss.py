"""Finding out what a model adds to its loss: the balancing of experts, and terms of its own."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from framework.config.schema import ModelConfig
from framework.errors import UserError
from framework.model.architecture import stated_value
from framework.model.inputs import MicroBatch
from framework.model.objective import Objective, Output, OwnLoss

log = logging.getLogger(__name__)

Trial = Callable[[Objective, Tensor], Output]
"""Calls the model on the probe's rows with these labels."""

_WEIGHT_NAMES = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


def with_balancing(objective: Objective, micro: MicroBatch, config: ModelConfig) -> Objective:
    """Published configs have a coefficient, and leave it to the trainer to ask for the routers' logits."""
    model = objective.model
    described = getattr(model, "config", None)
    if objective.call != "transformers" or not isinstance(described, PreTrainedConfig):
        return objective
    text = described.get_text_config()
    places = (model, text, getattr(text, "ffn_config", None))
    weight = next((found for name in _WEIGHT_NAMES for place in places if (found := getattr(place, name, 0))), 0.0)
    counts = (getattr(place, name, None) for name in _EXPERT_COUNTS for place in places)
    if not any(isinstance(count, int) and count > 1 for count in counts):
        return objective
    if getattr(text, "output_router_logits", False):
        balanced = replace(objective, router_weight=weight)
    elif config.legacy and weight > 0:
        log.warning("The experts stay unbalanced, as in release 1, which began this run. A new run balances them.")
        return objective
    elif stated_value(config, "output_router_logits") is False:
        log.info("The experts are not balanced, because the config sets output_router_logits to false")
        return objective
    else:
        parameters = inspect.signature(model.forward).parameters.values()
        can_ask = any(p.name == "output_router_logits" or p.kind == p.VAR_KEYWORD for p in parameters)
        balanced = replace(objective, routers=can_ask, router_weight=weight)
    if weight > 0 and balanced.run(model, micro, micro.input_ids).router_loss is not None:
        return balanced
    has_coefficient = any(hasattr(model, name) for name in _WEIGHT_NAMES)
    cause = "its coefficient is 0" if has_coefficient and not weight else f"{type(model).__name__} computes none"
    log.warning("The experts have no balancing loss, because %s. A few of them may come to take all tokens.", cause)
    return objective


def find_own_loss(
    objective: Objective, micro: MicroBatch, trial: Trial, *, trusted: bool, legacy: bool
) -> OwnLoss | None:
    """None if our cross-entropy, with the balancing loss, is the model's loss.

    One value cannot show a term that is 0 at the start, so only a `trusted` model is judged by it.
    """
    labels = micro.labels.clamp(min=0)
    with _CrossEntropySpy() as spy:
        output = trial(objective, labels)
    if output.loss is None:
        return None
    if objective.call == "inputs":
        _check_without_targets(output, micro)
        return None

    def first_label_counts() -> bool:
        changed = torch.cat([(labels[:, :1] == 0).long(), labels[:, 1:]], 1)
        return bool(trial(objective, changed).loss != output.loss)

    own = OwnLoss(shifts=not first_label_counts())
    if objective.call != "transformers":
        own = replace(own, ignore=spy.ignored)
    mean = own.cross_entropy(output.logits, labels)
    own = replace(own, summed=bool(output.loss > mean * labels.numel() / 2) and labels.numel() > 8 and spy.sums)
    added = _added(objective, own, output, labels)
    # Some models compute their loss in half precision.
    tolerance = 4 * torch.finfo(output.loss.dtype).eps * abs(output.loss.item())
    has_aux_alone = not objective.router_weight or objective.run(objective.model, micro).router_loss is not None
    if abs(added) <= tolerance and has_aux_alone and (trusted or legacy):
        if not trusted:
            log.warning(
                "The model's own loss is still not called, as in release 1, which began this run. "
                "A term of it that is 0 at the start is left out."
            )
        return None
    if objective.call != "transformers":
        other = labels.flip(1)
        is_additive = abs(_added(objective, own, trial(objective, other), other) - added) <= 2 * tolerance
        takes_masks = own.ignore is not None and own.ignore < 0
        if not (is_additive or takes_masks):
            _refuse_unmasked(legacy)
            return None
        own = replace(own, added_term=is_additive and (own.shifts or not takes_masks))
    if legacy:
        log.warning("The model's own loss now gets the step's real targets. Release 1, which began this run, did not.")
    return own


def _added(objective: Objective, own: OwnLoss, output: Output, labels: Tensor) -> float:
    balancing = 0 if output.router_loss is None else objective.router_weight * output.router_loss
    return float(output.loss - own.cross_entropy(output.logits, labels) - balancing)  # type: ignore[operator]


def _check_without_targets(output: Output, micro: MicroBatch) -> None:
    """A loss that is computed without targets cannot know which tokens are to be learnt."""
    plain = OwnLoss(shifts=True).cross_entropy(output.logits, micro.input_ids)
    if not torch.isclose(output.loss.float(), plain, rtol=4 * torch.finfo(output.loss.dtype).eps):  # type: ignore[union-attr]
        raise UserError(
            "Your module's forward returns a loss of its own, but takes no targets. Let it take them second, and "
            "return its whole loss: F.cross_entropy on those targets, plus its other terms."
        )
    log.info("Your module's own loss is not used, since it takes no targets. It equals the cross-entropy that is.")


def _refuse_unmasked(legacy: bool) -> None:
    problem = "Your module's own loss is no sum of the mean cross-entropy and other terms, and it ignores no label"
    if not legacy:
        raise UserError(
            f"{problem}, so it would train on padding and prompts. Compute it with F.cross_entropy, whose "
            "ignore_index must be negative, or return only the logits."
        )
    log.warning("%s. It stays unused, as in release 1, which began this run.", problem)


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
