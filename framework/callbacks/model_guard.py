"""Keeping users' callbacks from changing how the model trains in ways that a resume would not repeat."""

from torch import nn

from framework.callbacks.base import Callback, Run
from framework.system.errors import UserError


class ModelGuard(Callback):
    """It follows the user's callbacks in every hook.

    Every job calls `on_start`, so a part of the model that is put in evaluation mode there may stay so.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modes, self._trained = _modes_of(model), _trained_in(model)

    def on_start(self, run: Run) -> None:
        if run.model.training:
            self._modes = _modes_of(run.model)
        self._restore(run)

    def _restore(self, run: Run) -> None:
        for module, training in self._modes.items():
            if module.training != training:
                module.training = training
        if (trained := _trained_in(run.model)) != self._trained:
            name = next(name for name in trained | self._trained if trained.get(name) != self._trained.get(name))
            change = "unfroze" if name not in self._trained else "replaced" if name in trained else "froze"
            raise UserError(
                f"At step {run.step} a callback {change} {name}. The optimizer "
                "and the checkpoints hold the parameters that had requires_grad at the start. Choose them with "
                "model.freeze. To change them later, start another run with run.init_weights_only."
            )

    on_step = on_evaluate = on_save = _restore


def _modes_of(model: nn.Module) -> dict[nn.Module, bool]:
    return {module: module.training for module in model.modules()}


def _trained_in(model: nn.Module) -> dict[str, int]:
    return {name: id(parameter) for name, parameter in model.named_parameters() if parameter.requires_grad}
