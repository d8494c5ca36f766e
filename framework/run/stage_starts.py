"""The starts of stages that a checkpoint has fixed, although the duration or the data may since have changed."""

import math
from dataclasses import dataclass, field
from typing import Self

from framework.checkpoint.state import State
from framework.config import Config
from framework.config.train import TrainStage
from framework.data.schedule import Past, start_key
from framework.run.resume_point import ResumePoint


@dataclass(frozen=True)
class PinnedStarts:
    """A stage that has begun stays where it is. One in % that has not moves with a run's own duration, but a branch
    keeps it where its parent had it.
    """

    steps: dict[str, int] = field(default_factory=dict)
    """By `start_key`."""
    inherited: list[str] = field(default_factory=list)
    state: State = field(default_factory=State)
    """The checkpoint's."""

    @property
    def past(self) -> Past:
        step = self.state.progress.step if self.state.rates else 0
        return Past(self.steps, step, [(start, rates) for start, rates in self.state.rates if start < step])

    @classmethod
    def of(cls, point: ResumePoint, config: Config) -> Self:
        if not (checkpoint := point.continued):
            return cls()
        starts, old = point.state.stage_starts or _unrecorded_starts(point), checkpoint.config.train
        in_percent = [key for key in starts if key.endswith("%")]
        inherited = in_percent if point.is_branch else point.state.inherited_starts
        is_same_plan = (old.duration, old.stages) == (config.train.duration, config.train.stages)
        kept = {*inherited, *(in_percent if is_same_plan else ())}
        begun = {key: step for key, step in starts.items() if step < checkpoint.step or key in kept}
        return cls(begun, inherited, point.state)

    def start_of(self, stage: TrainStage) -> float:
        """Infinity if only the data can tell."""
        stated = stage.start.amount if stage.start.unit == "steps" or not stage.start.amount else math.inf
        return self.steps.get(start_key("train", stage.start), stated)

    def stages_begun(self, config: Config, step: int) -> int:
        """How many of `train.stages` are known to have taken a step, by the end of `step`."""
        begun = (count for count, stage in enumerate(config.train.stages, 1) if self.start_of(stage) < step)
        return max(begun, default=0)


def _unrecorded_starts(point: ResumePoint) -> dict[str, int]:
    """Release 1 recorded no starts. Those in % follow from the run's length."""
    assert point.checkpoint is not None
    config = point.checkpoint.config
    if not (spans := [stage.start for stage in config.data.stages if stage.start.unit == "%"]):
        return {}
    duration = config.train.duration
    total = duration.amount if duration.unit == "steps" else point.checkpoint.run.read_status().get("total_steps")
    return {start_key("data", span): math.ceil(round(span.amount * total / 100, 9)) for span in spans if total}
