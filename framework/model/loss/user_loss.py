"""Training on the loss of `train.loss`."""

from collections.abc import Mapping, MutableMapping

import torch
from torch import Tensor

from framework import user_code
from framework.config.train import TrainConfig
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_call import ModelOutput
from framework.system.errors import UserError


class UserLoss:
    def __init__(self, config: TrainConfig) -> None:
        function = user_code.find(str(config.loss), "train.loss")
        self._function = user_code.bind(function, "train.loss_args", config.loss_args, positional=2)
        self._names: list[str] = []

    def __call__(self, output: ModelOutput, micro: MicroBatch) -> dict[str, Tensor]:
        """The terms, in the order of their names, since the ranks sum them as one tensor."""
        returned = output.returned
        if isinstance(returned, MutableMapping):  # Flash attention has taken the rows as one.
            returned["logits"] = output.logits.reshape(*micro.labels.shape, -1)
        batch = {name: getattr(micro, name) for name in ("input_ids", "labels", "position_ids")}
        terms = self._function(returned, batch | (micro.columns or {}))
        if not (isinstance(terms, Mapping) and terms and all(isinstance(name, str) for name in terms)):
            raise UserError(f'train.loss returned {terms!r:.40}. Return named terms, such as {{"ce": total}}.')
        for name, term in terms.items():
            if not (isinstance(term, Tensor) and term.numel() == 1):
                found = f"has the shape {list(term.shape)}" if isinstance(term, Tensor) else "is not a tensor"
                raise UserError(f"train.loss: the term '{name}' {found}. Each must be a sum over the micro-batch.")
        self._names = self._names or sorted(terms)
        if sorted(terms) != self._names:
            raise UserError(
                f"train.loss returned the terms {', '.join(self._names)}, and now {', '.join(sorted(terms))}. "
                "Return the same terms every time, with a tensor of 0 for one that does not apply."
            )
        if torch.is_grad_enabled() and not any(term.requires_grad for term in terms.values()):
            raise UserError("train.loss: none of its terms has a gradient. Compute them from the model's outputs.")
        return {name: terms[name].float().reshape(()) for name in self._names}
