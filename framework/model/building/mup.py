"""`model.base_width`: how each weight's start and learning rate scale with the width, as in muP.

muP multiplies the logits by a constant, which a stock model cannot hold. Under Adam it is the same to scale the head's
weights and their learning rate, or, where the head is tied, those of the last norm.

Nothing here knows a family. The architecture is built small at several widths, which are then compared.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from framework.model.building.architecture import at_width, width_of, width_step
from framework.model.building.placement import WeightSource, drawn
from framework.model.structure import blocks_of, fill, meta_copy, parameter_roles
from framework.system.errors import UserError, first_line

_NARROWEST, _WIDENING = 64, 4
"""The least width that is compared, and the factor between two compared widths."""


@dataclass(frozen=True)
class _Rule:
    """The powers of the ratio of the widths by which a weight's first values and Adam's learning rate scale."""

    init: float
    adam: float
    grows: tuple[bool, bool] = (False, False)
    """Whether the outputs and the inputs of a matrix grow with the width."""
    axes: tuple[int, int] = (-2, -1)
    """The dimensions of the outputs and of the inputs."""
    offset: float = 0.0
    """What the model adds to the weight before it multiplies by it, as Gemma's norms add 1."""


class WidthScaling:
    """How each weight of an architecture scales from `base_width` to the width that it has."""

    def __init__(
        self,
        architecture: PreTrainedConfig,
        base_width: int,
        on_meta: Callable[[PreTrainedConfig], PreTrainedModel],
        frozen: Collection[str],
    ) -> None:
        try:
            self.ratio, step = width_of(architecture) / base_width, width_step(architecture)
            narrow = at_width(architecture, -(-_NARROWEST // step) * step)
            self._twins = on_meta(narrow), on_meta(at_width(narrow, _WIDENING * width_of(narrow)))
            widest = on_meta(at_width(narrow, _WIDENING**2 * width_of(narrow)))  # Some round their sizes up far.
            self._rules = _matrix_rules(self._twins[0], widest, frozen) | _vocabulary_rules(*self._twins)
        except Exception as error:  # noqa: BLE001 - A family may fail in any way at sizes that it was not made for.
            raise UserError(
                f"model.base_width: the roles of {architecture.model_type}'s weights cannot be told "
                f"({first_line(error)}). Remove it, and scale the learning rates with optimizer.groups."
            ) from None

    def lr_ratio(self, name: str, shape: torch.Size, orthogonalized: bool) -> float:
        """The weight's learning rate, as a multiple of the one that it has at the base width."""
        if not (rule := self._rules.get(name)):
            return 1.0
        if not orthogonalized:
            return self.ratio**rule.adam
        # The spectral norm of a step must follow the root of outputs / inputs. Muon's follows that of the longer side.
        outputs, inputs = (self.ratio**grows for grows in rule.grows)
        longer = max(shape[rule.axes[0]] / outputs, shape[rule.axes[1]] / inputs)
        return math.sqrt(outputs / inputs * longer / max(shape[-2:]))

    def rescaled(self, source: WeightSource) -> WeightSource:
        """The source's weights, scaled for the width as far as the family's own initialisation has not done so."""
        if self.ratio == 1:
            return source
        narrow, wide = (drawn(twin, 0) for twin in self._twins)

        def draw(part: str, names: list[str]) -> list[Tensor]:
            weights = source(part, names)
            for name, weight, *twins in zip(names, weights, narrow(part, names), wide(part, names), strict=True):
                if rule := self._rules.get(name):
                    own = _power(*(float((twin + rule.offset).square().mean().sqrt()) for twin in twins))
                    weight.add_(rule.offset).mul_(self.ratio ** (rule.init - own)).sub_(rule.offset)
            return weights

        return draw


def _power(narrow: float, wide: float) -> float:
    """The power of the width that a quantity follows. It is rounded to a half, and so no sampling noise is left."""
    return round(2 * math.log(wide / narrow, _WIDENING)) / 2 if narrow and wide else 0.0


def _matrix_rules(narrow: PreTrainedModel, wide: PreTrainedModel, frozen: Collection[str]) -> dict[str, _Rule]:
    rules, roles = {}, parameter_roles(narrow)
    for name, parameter in narrow.named_parameters():
        if roles.get(parameter) not in ("matrix", "conv"):
            continue
        owner, _, leaf = name.rpartition(".")
        grown = [size != other for size, other in zip(parameter.shape, wide.get_parameter(name).shape, strict=True)]
        axes = (-1, -2) if isinstance(narrow.get_submodule(owner), Conv1D) else (-2, -1)
        axes = (0, 1) if roles[parameter] == "conv" else axes
        outputs, inputs = (grown[axis] for axis in axes)
        if leaf != "weight" and outputs != inputs and name not in frozen:
            raise UserError(f"one side of {name} grows with the width, and it is not known which is its input")
        # A matrix with few outputs, such as a router, is scaled as the head is.
        rules[name] = _Rule(-0.5 * inputs if outputs else -1.0 * inputs, -1.0 * inputs, (outputs, inputs), axes)
    if not any(all(rule.grows) for rule in rules.values()):
        raise UserError("no matrix grows on both sides with the width")
    return rules


class _Trace(NamedTuple):
    embedded: float
    """The typical size of a value that enters the first block."""
    logit: float
    last_norm: str | None


def _vocabulary_rules(narrow: PreTrainedModel, wide: PreTrainedModel) -> dict[str, _Rule]:
    """The rules of the embedding and the head. Some families multiply them by a power of the width themselves."""
    narrow, wide = _with_unit_weights(narrow), _with_unit_weights(wide)
    first, second = _trace(narrow), _trace(wide)
    embedded, logits = _power(first.embedded, second.embedded), _power(first.logit, second.logit) - 0.5
    names = {parameter: name for name, parameter in narrow.named_parameters()}
    embedding, head = names[narrow.get_input_embeddings().weight], names[narrow.get_output_embeddings().weight]
    rules = {embedding: _Rule(-embedded, -embedded)}
    if head != embedding:
        return rules | {head: _Rule(-1 - logits, -1 - logits)}
    gain = embedded - 1 - logits
    for offset in (0.0, 1.0) if first.last_norm else ():
        weight = f"{first.last_norm}.weight"
        fill(narrow.get_parameter(weight), torch.full_like(narrow.get_parameter(weight), -offset))
        if _trace(narrow).logit == 0:
            return rules | {weight: _Rule(gain, gain, offset=offset), f"{first.last_norm}.bias": _Rule(gain, gain)}
    raise UserError("the head is tied, and no norm's weight scales the logits, so set tie_word_embeddings to false")


def _with_unit_weights(meta_model: PreTrainedModel) -> PreTrainedModel:
    """A copy in which embeddings and the head have values of size 1, and every other layer keeps sizes as they are."""

    @cache
    def values(role: str | None, shape: torch.Size, is_bias: bool) -> Tensor:
        if role == "no_decay":
            return torch.full(shape, 0.0 if is_bias else 1.0)
        random = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return random if role in ("embedding", "head") else random / shape[-1] ** 0.5

    model, roles = meta_copy(meta_model).eval(), parameter_roles(meta_model)
    for (name, parameter), original in zip(model.named_parameters(), meta_model.parameters(), strict=True):
        fill(parameter, values(roles.get(original), parameter.shape, name.endswith("bias")).to(parameter.dtype))
    return model


@torch.no_grad()
def _trace(model: PreTrainedModel) -> _Trace:
    entering: list[Tensor] = []
    norms: list[str] = []

    def note_input(_block: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        entering.append(arguments[0] if arguments else named["hidden_states"])

    hooks = [block.register_forward_pre_hook(note_input, with_kwargs=True) for _, block in blocks_of(model)]
    for name, module in model.named_modules():
        if isinstance(weight := getattr(module, "weight", None), nn.Parameter) and weight.ndim == 1:
            hooks.append(module.register_forward_hook(lambda *_, name=name: norms.append(name)))
    ids = torch.arange(4, 12)[None] % len(model.get_input_embeddings().weight)
    logits = model(input_ids=ids, use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return _Trace(float(entering[0].abs().median()), float(logits.abs().median()), norms[-1] if norms else None)
