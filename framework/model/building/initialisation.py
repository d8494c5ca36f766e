"""Fresh weights as the papers draw them, where transformers' `_init_weights` only fills in what a file will replace."""

import math

import torch
from torch import Tensor, nn

_TIME_STEPS = 1e-3, 1e-1
"""The range of Mamba's, which Mamba-2 and Gated DeltaNet keep."""


def correct(module: nn.Module, deviation: float) -> None:
    """Call this after the family's own initialisation of `module`. `deviation` is that of the family's matrices."""
    if isinstance(bias := getattr(module, "dt_bias", None), Tensor) and _is_constant(bias):
        # With a bias of 1, a state-space or linear-attention layer forgets within one token.
        steps = torch.empty_like(bias).uniform_(*map(math.log, _TIME_STEPS)).exp()
        bias.copy_(steps.expm1().log())  # The layer applies a softplus.
    if isinstance(gate := getattr(module, "gate", None), nn.Linear) and _is_constant(gate.weight):
        nn.init.normal_(gate.weight, std=deviation)  # Every token would go to the same experts.


def _is_constant(values: Tensor) -> bool:
    return not values.is_meta and bool(values.min() == values.max())
