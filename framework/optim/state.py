"""Reaching an optimizer's state, on full parameters and on ZeRO's flat partitions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.distributed.regions import Region


@dataclass(frozen=True)
class FlatSlice:
    """A rank's share of a parameter: the values of `region`, at `start` in the optimizer's `flat`."""

    shape: torch.Size
    flat: Tensor
    start: int
    region: Region

    def of(self, like_flat: Tensor) -> Tensor:
        return like_flat.view(-1)[self.start : self.start + self.region.numel]

    def rows(self, rows: range) -> "FlatSlice":
        """The rank's share of `parameter[rows]`."""
        skipped, region = self.region.in_rows(self.shape, rows)
        return FlatSlice(torch.Size([len(rows), *self.shape[1:]]), self.flat, self.start + skipped, region)


def moments(optimizer: torch.optim.Optimizer, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
    """The optimizer's state that has `weight`'s shape. It is created here if need be, since a resume loads into it."""
    names = ("momentum",) if group["orthogonalize"] else getattr(optimizer, "moment_names", ("exp_avg", "exp_avg_sq"))
    state = optimizer.state[weight]
    if names and not state:
        # torch's fused kernel counts in a tensor, DeepSpeed's in an int.
        state["step"] = torch.zeros((), device=weight.device) if isinstance(optimizer, torch.optim.AdamW) else 0
        state.update({name: torch.zeros_like(weight) for name in names})
    return {name: state[name] for name in names}


def set_update_count(optimizer: torch.optim.Optimizer, updates: int) -> None:
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = state["step"].fill_(updates) if isinstance(state["step"], Tensor) else updates
