"""Parameter groups, the optimizer's state, and fp16's loss scale."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from framework.config.schema import OptimizerConfig

Role = Literal["matrix", "embedding", "head", "exempt"]


def parameter_groups(roles: dict[nn.Parameter, Role], config: OptimizerConfig) -> list[dict[str, Any]]:
    decaying = {"matrix", "head", "embedding"} if config.decay_embeddings else {"matrix", "head"}
    groups = [
        {"params": [p for p, role in roles.items() if role in decaying], "weight_decay": config.weight_decay},
        {"params": [p for p, role in roles.items() if role not in decaying], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def moments(optimizer: torch.optim.Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """The state that has `weight`'s shape. Optimizers create it in their first step; a resume needs it before."""
    state = optimizer.state[weight]
    if not state:
        # torch's fused kernel counts in a tensor, DeepSpeed's in an int.
        state["step"] = torch.zeros((), device=weight.device) if isinstance(optimizer, torch.optim.AdamW) else 0
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
    return {name: value for name, value in state.items() if name != "step"}


def set_update_count(optimizer: torch.optim.Optimizer, updates: int) -> None:
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = state["step"].fill_(updates) if isinstance(state["step"], Tensor) else updates


@dataclass(frozen=True)
class LossScale:
    """fp16's dynamic loss scale. It is ours on every engine, so that a checkpoint carries it between them."""

    value: float = 2.0**16
    window: int | None = 1000
    """The scale doubles after this many finite steps in a row. None keeps it fixed."""
    floor: float = 1.0
    hysteresis: int = 1
    """It halves from this overflow on, counted since it last doubled."""
    finite_steps: int = 0
    overflows: int = 0

    def after(self, finite: bool) -> Self:
        if self.window is None:
            return self
        if not finite:
            value = max(self.value / 2, self.floor) if self.overflows + 1 >= self.hysteresis else self.value
            return replace(self, value=value, finite_steps=0, overflows=self.overflows + 1)
        if self.finite_steps + 1 == self.window:
            return replace(self, value=self.value * 2, finite_steps=0, overflows=0)
        return replace(self, finite_steps=self.finite_steps + 1)
