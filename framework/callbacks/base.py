"""The hooks, and the run that they are given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from framework.checkpoint.state import LossMeter, State
from framework.config import Config
from framework.config.values import Span
from framework.distributed.world import World
from framework.engine.base import WeightShards
from framework.plan import Plan
from framework.progress import Progress, times_reached
from framework.system.remote import Location
from framework.system.run_folder import RunFolder, StopCause


class Callback:
    """Every rank calls every hook, in the same order and at the same step.

    A subclass that defines `state_dict()` and `load_state_dict(state)` has its state in each checkpoint.
    """

    takes_rank0_state = False
    """Whether all ranks may get rank 0's state, if the ranks had different ones and the layout has changed."""

    def on_start(self, run: "Run") -> None:
        """Before this job's first step, once any checkpoint has been loaded."""

    def on_step(self, run: "Run") -> None:
        """After each optimizer step."""

    def on_evaluate(self, run: "Run") -> None:
        """After each evaluation, whose results are in `run.metrics`."""

    def on_save(self, run: "Run") -> None:
        """Once `run.checkpoint` is on disk. With background saving that may be some steps after its own."""

    def on_end(self, run: "Run") -> None:
        """After the run has finished or stopped, and all is written."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))


def defines(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


class Stop(NamedTuple):
    cause: StopCause
    reason: str
    """A clause for people, which completes "Stopped, because"."""


@dataclass
class Requests:
    save: bool = False
    evaluate: bool = False
    stop: Stop | None = None


@dataclass
class Run:
    """docs/python.md lists the members that users' callbacks may rely on."""

    config: Config
    model: nn.Module
    tokenizer: Any
    total_steps: int
    plan: Plan
    world: World
    state: State
    weights: Callable[[], WeightShards]
    """Gives views of this rank's parts of the fp32 master weights."""
    metrics: dict[str, float] = field(default_factory=dict)
    """This step's own values, under their names in `metrics.jsonl`."""
    checkpoint: Location | None = None
    """The run's newest checkpoint. After a resume on an empty disk it is the mirror's, until the next save."""
    stopped: Stop | None = None
    """Why the job exits before the run's end."""
    before: Progress = field(default_factory=Progress)
    """The progress one step ago."""
    targets: float = 0.0
    """How many targets this step had."""
    loss_parts: dict[str, LossMeter] = field(default_factory=dict)
    """This step's loss of each source and each term, under its name in `metrics`."""
    expert_loads: dict[str, list[int]] = field(default_factory=dict)
    """How many tokens each router sent to each expert, in the latest step that trained."""
    requests: Requests = field(default_factory=Requests)

    @property
    def step(self) -> int:
        return self.state.progress.step

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def world_size(self) -> int:
        return self.world.size

    def request_save(self) -> None:
        self.requests.save = True

    def request_evaluate(self) -> None:
        self.requests.evaluate = True

    def request_stop(self, reason: str = "a callback asked for it") -> None:
        """Save and exit. The next start resumes from there."""
        self.stop_for(StopCause.CALLBACK, reason)

    def stop_for(self, cause: StopCause, reason: str) -> None:
        """The first cause in a step is the one that is recorded."""
        self.requests.stop = self.requests.stop or Stop(cause, reason)

    def log(self, values: Mapping[str, float]) -> None:
        """Add values to the next row of metrics. Rank 0's are the ones that are written."""
        for name, value in values.items():
            try:
                self.state.unlogged[name] = value if type(value) is int else float(value)
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(f"run.log takes single numbers, and '{name}' is {value!r:.60}") from None

    @property
    def at_end(self) -> bool:
        return self.step >= self.total_steps

    @property
    def first_unlogged_step(self) -> int:
        """After a checkpoint is loaded, the first step whose row of metrics is written anew. Step 0 may have one."""
        return self.step + (not self.state.unfinished) if self.checkpoint else 0

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.run.dir)

    def crossed(self, interval: Span | None) -> bool:
        """Whether this step passed a multiple of `interval`."""
        if interval is None:
            return False
        before, now = (times_reached(interval, at, self.total_steps) for at in (self.before, self.state.progress))
        return now > before

    def record(self, event: str, **facts: Any) -> None:
        if self.world.is_rank0:
            self.folder.record(event, **{"step": self.step} | facts)
