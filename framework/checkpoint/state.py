"""All that a run carries from step to step, beside its weights and moments. A checkpoint holds it as JSON."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import TypeAdapter

from framework.optim.loss_scale import LossScale
from framework.progress import Progress

BEHAVIOUR_VERSION = 2
"""It goes up when a release corrects what some config computes. Release 1, the first, had 1 and did not record it."""


@dataclass
class LossMeter:
    """A running mean of the loss, weighted by the number of targets."""

    loss: float = 0.0
    targets: float = 0.0

    def add(self, loss: float, targets: float) -> None:
        self.loss += loss * targets
        self.targets += targets

    def report(self, prefix: str) -> dict[str, float]:
        if not self.targets:
            return {}
        mean = self.loss / self.targets
        return {f"{prefix}loss": mean, f"{prefix}perplexity": math.exp(min(mean, 700))}


@dataclass
class State:
    progress: Progress = field(default_factory=Progress)
    lr: float = 0.0
    """The learning rate of the latest step."""
    updates: int = 0
    """The steps that changed the weights, which Adam's bias correction counts."""
    loss_scale: LossScale | None = None
    data: Any = None
    """The history of the mixture, or the state of a user's iterable dataset."""
    branch: tuple[int, float] = (0, 0.0)
    """The step and the learning rate at which this run left its parent."""

    rules: int = 1
    """The `BEHAVIOUR_VERSION` under which the run began."""

    # What `auto` chose. A resume keeps it, where the new hardware and engine allow.
    isolated: bool | None = None
    micro_batch: int | None = None
    compiled: bool | None = None

    skips: list[tuple[int, int]] = field(default_factory=list)
    """Ranges of steps that pass without training."""
    skipped_steps: int = 0
    nonfinite_streak: int = 0
    rollbacks: int = 0
    recent_losses: list[float] = field(default_factory=list)

    since_row: LossMeter = field(default_factory=LossMeter)
    this_epoch: LossMeter = field(default_factory=LossMeter)
    unlogged: dict[str, float] = field(default_factory=dict)
    """Metrics that wait for the next row."""

    def to_json(self) -> dict[str, Any]:
        return _SCHEMA.dump_python(self, mode="json")

    @classmethod
    def from_json(cls, tree: dict[str, Any]) -> Self:
        return _SCHEMA.validate_python(tree)


_SCHEMA: TypeAdapter[Any] = TypeAdapter(State)
