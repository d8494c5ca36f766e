"""Taking a job from one of the run's stages to the next, and saying in the log what the stages are."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from framework.callbacks.base import Run
from framework.data.loader import BatchLoader
from framework.data.schedule import BatchSchedule, start_key
from framework.engine import Engine
from framework.system.logs import counted
from framework.training.out_of_memory import is_out_of_memory, out_of_memory, smaller_micro_batch
from framework.training.spec import RunSpec

log = logging.getLogger(__name__)


class Stages:
    """The model, the optimizer and the engine stay in place, so a boundary costs no save and no load."""

    def __init__(self, run: Run, spec: RunSpec, engine: Engine, schedule: BatchSchedule) -> None:
        self._run, self._spec, self._engine, self._schedule = run, spec, engine, schedule
        self._of_model, self._of_engine, self._events = 0, spec.first_stage, _events(schedule)
        self._change_model(schedule.timeline.stage_of(run.step))

    def enter(self, step: int) -> None:
        """Call this before each step."""
        if (index := self._schedule.timeline.stage_of(step)) != self._of_engine:
            old, new = self._spec.stage(self._of_engine), self._spec.stage(index)
            self._engine.reconfigure(new.engine)
            if (old.engine.micro_batch, old.cost.seq_len) != (new.engine.micro_batch, new.cost.seq_len):
                self._forget_compiled()
            self._of_engine = index
        self._change_model(index)
        if step - 1 in self._events or step - 1 == self._run.state.window_start:  # A new level of the loss is no spike.
            self._run.state.recent_losses.clear()
        if changes := self._events.get(step - 1):
            log.info("A stage begins with step %d: %s", step, changes)
            self._run.record("stage", step=step, changes=changes)

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        """If the work within this runs out of memory, the error names a smaller micro-batch for the current stage."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise out_of_memory(error, smaller_micro_batch(self._spec, self._of_engine)) from error

    def _change_model(self, index: int) -> None:
        stages, module = self._spec.builder.stages, self._engine.module
        if stages.differ(self._of_model, index):
            stages.apply(module.model, index)
            module.configure(module.loss_config)  # Split rows treat some kinds of RoPE in their own way.
            self._forget_compiled()
        self._of_model = index

    def _forget_compiled(self) -> None:
        """torch compiles only a few variants of a function, and a resumed job would have compiled other ones."""
        if self._run.state.compiled:
            torch.compiler.reset()


def _events(schedule: BatchSchedule) -> dict[int, str]:
    """What changes after each step at which something does."""
    config, changes = schedule.stages[0], dict[int, list[str]]()
    for stage, start in zip(config.train.stages, schedule.timeline.stage_starts[1:], strict=True):
        settings = stage.model_dump(mode="json", exclude={"start", "overrides"}, exclude_none=True) | stage.overrides
        changes.setdefault(start, []).extend(f"{key} {value}" for key, value in settings.items())
    for mixture in config.data.stages:
        weights = " ".join(f"{name} {weight:g}" for name, weight in mixture.weights.items())
        changes.setdefault(schedule.starts[start_key("data", mixture.start)], []).append(f"weights {weights}")
    return {start: ", ".join(texts) for start, texts in changes.items()}


def log_stages(spec: RunSpec, loader: BatchLoader) -> None:
    schedule, steps = loader.schedule, loader.schedule.total_steps
    timeline, planned = schedule.timeline, schedule.timeline.planned(steps)
    total = f"{planned.tokens:,} tokens" + (f", {planned.epochs:,.2f} epochs" if planned.epochs else "")
    each = "" if len(timeline.rates) > 1 or spec.config.train.stages else f" of {timeline.rates[0].tokens:,.0f} tokens"
    log.info(f"Training for {counted(steps, 'step')}{each}: {total}")
    for index, (start, length) in enumerate(zip(timeline.stage_starts, timeline.stage_lengths(steps), strict=True)):
        if start >= steps:
            log.info("train.stages.%d would follow step %d, but the run ends at step %d", index - 1, start, steps)
        elif length and spec.config.train.stages and index >= spec.first_stage:
            stage = spec.stage(index)
            shape = f"{stage.config.train.global_batch_size:,} x {stage.cost.seq_len:,} tokens"
            log.info(f"  Steps {start + 1:,} to {start + length:,}: {shape}, micro-batch {stage.engine.micro_batch}")
    for name, share in loader.seen_twice(steps).items():
        log.info(f"Each context reads {name} in an order of its own, so about {share:.1%} of it is seen twice or more")
