"""All that a run carries from step to step, beside its weights and moments. A checkpoint holds it as JSON."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from framework.optim.schedules import LossScale
from framework.progress import Progress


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


class History(NamedTuple):
    """The part of a state that tells which checkpoints a rollback has undone, and which the next one may need."""

    step: int = 0
    rollbacks: int = 0
    skips: tuple[tuple[int, int], ...] = ()
    changed_at: int = 0


@dataclass
class UnfinishedStep:
    """What is left of a step that was saved although a callback or the evaluation had failed."""

    hook: str
    done: list[str]
    """The callbacks that have had this hook."""
    evaluates: bool
    stop: str | None
    """The reason that a callback has given for stopping."""
    before: Progress
    metrics: dict[str, float | None]
    """None stands for a value that is not finite."""
    targets: float
    gets_row: bool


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
    expert_loads: dict[str, list[int]] = field(default_factory=dict)
    """How many tokens each router sent to each expert in the latest update. The next balancing loss weighs by them."""
    branch: tuple[int, float] = (0, 0.0)
    """The step and the learning rate at which this run left its parent."""

    changed_at: int = 0
    """The step after which a resume last changed what is learnt. No rollback goes further back."""
    window_start: int = 0
    """The step after which a resume or a branch last changed the data or the loss, whose earlier values say nothing."""
    unfinished: UnfinishedStep | None = None
    skips: list[tuple[int, int]] = field(default_factory=list)
    """Ranges of steps that pass without training."""
    skipped_steps: int = 0
    nonfinite_streak: int = 0
    rollbacks: int = 0
    recent_losses: list[float] = field(default_factory=list)

    since_row: LossMeter = field(default_factory=LossMeter)
    parts_since_row: dict[str, LossMeter] = field(default_factory=dict)
    """The losses of the sources and the terms of a user's loss, by their metrics' names."""
    worst_since_row: tuple[float, int] | None = None
    """The highest loss, and its step."""
    this_epoch: LossMeter = field(default_factory=LossMeter)
    unlogged: dict[str, float] = field(default_factory=dict)
    """Metrics that wait for the next row."""

    @property
    def history(self) -> History:
        return History(self.progress.step, self.rollbacks, tuple(self.skips), self.changed_at)

    def start_row(self) -> None:
        self.since_row, self.parts_since_row, self.worst_since_row, self.unlogged = LossMeter(), {}, None, {}
