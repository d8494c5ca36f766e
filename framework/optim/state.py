"""Parameter groups, the optimizer's state, and fp16's loss scale."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from framework.config.schema import OptimizerConfig

Role = Literal["matrix", "filter", "embedding", "head", "exempt"]


def parameter_groups(roles: dict[nn.Parameter, Role], config: OptimizerConfig) -> list[dict[str, Any]]:
    """Each group's rate is the schedule's, times its `lr_ratio`."""
    decaying = {"matrix", "filter", "head"} | ({"embedding"} if config.decay_embeddings else set())
    members: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for parameter, role in roles.items():
        members.setdefault((role in decaying, role == "matrix" and config.name == "muon"), []).append(parameter)
    return [
        {
            "params": parameters,
            "weight_decay": config.weight_decay if decays else 0.0,
            "orthogonalize": orthogonalize,
            "lr_ratio": config.muon_lr_ratio if orthogonalize else 1.0,
        }
        for (decays, orthogonalize), parameters in members.items()
    ]


@dataclass(frozen=True)
class Fragment:
    """A rank's share of a parameter: `length` values from `offset` on, at `start` in the optimizer's `flat`."""

    shape: torch.Size
    flat: Tensor
    start: int
    length: int
    offset: int

    @property
    def span(self) -> slice:
        """Its place in the flattened parameter."""
        return slice(self.offset, self.offset + self.length)

    def of(self, like_flat: Tensor) -> Tensor:
        return like_flat.view(-1)[self.start : self.start + self.length]


def moments(optimizer: torch.optim.Optimizer, weight: Tensor, names: tuple[str, ...]) -> dict[str, Tensor]:
    """The state that has `weight`'s shape. Optimizers create it in their first step; a resume needs it before."""
    state = optimizer.state[weight]
    if not state:
        # torch's fused kernel counts in a tensor, DeepSpeed's in an int.
        state["step"] = torch.zeros((), device=weight.device) if isinstance(optimizer, torch.optim.AdamW) else 0
        state.update({name: torch.zeros_like(weight) for name in names})
    return {name: state[name] for name in names}


def moment_names(optimizer: torch.optim.Optimizer) -> dict[Tensor, tuple[str, ...]]:
    """What the optimizer keeps for each parameter. Ask before ZeRO puts flat tensors in their place."""
    return {
        parameter: ("momentum",) if group["orthogonalize"] else ("exp_avg", "exp_avg_sq")
        for group in optimizer.param_groups
        for parameter in group["params"]
    }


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

    def going_on_from(self, saved: "LossScale | None") -> Self:
        """This rule, at the point that a checkpoint has reached."""
        if saved is None or self.window is None:
            return self
        return replace(self, value=saved.value, finite_steps=saved.finite_steps, overflows=saved.overflows)

    def after(self, finite: bool) -> Self:
        if self.window is None:
            return self
        if not finite:
            value = max(self.value / 2, self.floor) if self.overflows + 1 >= self.hysteresis else self.value
            return replace(self, value=value, finite_steps=0, overflows=self.overflows + 1)
        if self.finite_steps + 1 >= self.window:
            return replace(self, value=self.value * 2, finite_steps=0, overflows=0)
        return replace(self, finite_steps=self.finite_steps + 1)
