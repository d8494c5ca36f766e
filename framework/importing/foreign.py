"""Another trainer's checkpoint, in our terms."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from framework.importing.stored import StoredTensor
from framework.system.errors import UserError

MOMENTS = ("exp_avg", "exp_avg_sq")
SAME_MODEL = "The config must describe the checkpoint's model, with the same number of rows for its vocabulary."
# RAdam and LAMB have the same moments. Each Adam of torch, DeepSpeed and transformers 4 has one of the first keys.
_ADAM_SETTINGS, _LAMB_SETTINGS = {"amsgrad", "bias_correction", "correct_bias"}, {"max_coeff", "grad_averaging"}


class ForeignTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: Callable[[], Iterator[Tensor]]
    """It reads the values in row order, as flat tensors."""

    @classmethod
    def of(cls, stored: StoredTensor) -> Self:
        return cls(stored.shape, stored.dtype, stored.chunks)


@dataclass(frozen=True)
class ForeignCheckpoint:
    kind: str
    """What wrote it, for messages."""
    step: int
    updates: int
    """Adam's own count, which leaves out the steps that overflowed."""
    tensors: dict[str, dict[str, ForeignTensor]]
    """The weights, under `weight`, and each of `MOMENTS`, by the parameter's name."""
    groups: list[tuple[list[str], dict[str, Any]]]
    """The names and the settings of each of the optimizer's groups. Its `lr` is that of the next step."""
    settings: dict[str, float]
    """What else it tells of its run, under our keys."""


def plain_name(name: str) -> str:
    """Without what torch.compile, DDP and activation checkpointing add to it."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "").removeprefix("module.")


def number(value: Any) -> Any:
    return value.item() if isinstance(value, StoredTensor) else value


def adams_updates(optimizer: Mapping[str, Any], file: Path) -> int:
    """The count of an optimizer's state dict, which must be Adam's. Some kernels count in the groups."""
    states = [state for state in optimizer["state"].values() if state]
    if not states:
        raise UserError(f"{file} was saved before the first step. Name its weights in model.pretrained instead.")
    kept = {str(key) for state in states for key in state}
    settings = {key for group in optimizer["param_groups"] for key in group}
    if kept - {"step"} != set(MOMENTS) or not settings & _ADAM_SETTINGS or settings & _LAMB_SETTINGS:
        raise UserError(
            f"{file} is not of Adam or AdamW: it keeps {', '.join(sorted(kept))}, and has the settings "
            f"{', '.join(sorted(settings - {'params'}))}. To take only the weights, save them with save_pretrained, "
            "and name that folder in model.pretrained."
        )
    return int(max(number(each.get("step", 0)) for each in (*states, *optimizer["param_groups"])))
