"""Fresh weights as the papers draw them, where transformers' `_init_weights` only fills in what a file will replace."""

import math
from contextlib import suppress

import torch
from torch import Tensor, nn

from framework.model.routers import routers_of
from framework.model.structure import expert_count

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
    if any(not each.is_meta and each.isnan().all() for each in module.parameters(recurse=False)):
        with suppress(TypeError):  # Only the constructor sets them, as in Apertus's activation.
            module.load_state_dict(type(module)().state_dict())


def spread_hashed_tokens(model: nn.Module) -> None:
    """A router that looks a token's experts up in a table starts with zeros there, and would use only the first."""
    for table in (buffer for router in routers_of(model) for buffer in router.module.buffers()):
        if table.ndim == 2 and not table.is_floating_point() and not table.any():
            table.copy_(torch.arange(table.numel()).view_as(table) % expert_count(model))


def _is_constant(values: Tensor) -> bool:
    return not values.is_meta and bool(values.min() == values.max())
