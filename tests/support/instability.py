"""Callbacks that make a run unstable."""

import torch
from runs import DROPOUT

from framework import Callback

ROLLBACK = [
    "stability.rollback={window: 4, skip_before: 2, limit: 2}",
    "train.duration=20",
    DROPOUT,
    "checkpoint.keep=1",
]


class Poison(Callback):
    """Puts `value` into one gradient, on the last rank only."""

    def __init__(self, steps, value=torch.nan):
        self.steps, self.value = steps, value

    def on_start(self, run):
        def poison(gradient):
            return gradient * self.value if run.step + 1 in self.steps and run.rank == run.world_size - 1 else gradient

        def watch(_module, _inputs, output):
            if output.requires_grad:
                output.register_hook(poison)

        run.model.model.embed_tokens.register_forward_hook(watch)


class Spike(Callback):
    """Makes the loss of some steps large."""

    def __init__(self, *steps):
        self.steps = steps

    def on_start(self, run):
        def amplify(module, _inputs, output):
            return output * 30 if module.training and run.step + 1 in self.steps else output

        run.model.model.norm.register_forward_hook(amplify)
