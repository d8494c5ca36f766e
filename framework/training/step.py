"""One optimizer step, from the batch to the run's new state, in the stage that it belongs to."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch

from framework.callbacks.base import Run
from framework.checkpoint.state import LossMeter
from framework.data.batch import Batch
from framework.data.loader import BatchLoader
from framework.data.schedule import BatchSchedule, start_key
from framework.engine import Engine
from framework.model.loss.balancing import worst_imbalance
from framework.model.loss.model_call import MicroBatch
from framework.model.recompute import recompute_share
from framework.optim.schedules import LRSchedule
from framework.progress import Progress
from framework.system.errors import is_out_of_memory
from framework.system.seeds import seed_everything
from framework.training.job import out_of_memory
from framework.training.metrics import Stragglers
from framework.training.planner import Planner

log = logging.getLogger(__name__)

StepObserver = Callable[[int, Callable[[], Iterator[MicroBatch]]], AbstractContextManager[None]]
"""A context around a step that trains, made from the step's number and a function that gives its micro-batches."""


class TrainStep:
    def __init__(
        self, run: Run, planner: Planner, engine: Engine, loader: BatchLoader, observer: StepObserver, started: float
    ) -> None:
        self._run, self.engine, self.loader, self._observer = run, engine, loader, observer
        config, self._timeline = run.config, loader.schedule.timeline
        self.stages = Stages(run, planner, engine, loader.schedule)
        self._schedule = LRSchedule.of(
            config.schedule, config.optimizer.lr, self._timeline, run.total_steps, run.state.branch
        )
        if unused := config.schedule.unused_keys:
            log.info("A cooldown takes no %s, which belongs to the parent's schedule", " and no ".join(unused))
        if flaw := self._schedule.flaw:
            log.warning("%s", flaw)
        self._trim = planner.padded and not run.plan.compiled  # Each new width would be compiled anew.
        self._run_began = started - run.state.progress.seconds
        self._last_ended = time.perf_counter()
        self.stragglers = Stragglers(run.world)
        self._counted: dict[int, list[float]] = {}
        """The next step's counts, which this step's all-reduce has summed in advance."""

    def __call__(self) -> None:
        run, state = self._run, self._run.state
        run.before, step, start = state.progress, run.step + 1, time.perf_counter()
        self.stages.enter(step)
        with self.stragglers.counting():
            batch = self.loader.batch(step)
        state.lr = self._schedule(step)
        run.metrics = {"train/lr": state.lr, "perf/data_seconds": time.perf_counter() - start}
        run.loss_parts = {}
        run.targets, tokens, words, unpadded = self._counted.pop(step, None) or self._sum_over_ranks(*_counts(batch))
        if skip := next(((first, last) for first, last in state.skips if first <= step <= last), None):
            tokens = words = 0
            self._skip(step, "it is in a skipped range")
            if step == skip[0]:
                log.info("Skipping steps %d to %d", *skip)
        elif not run.targets:
            log.warning("Step %d is skipped: its batch has no targets", step)
            self._skip(step, "its batch has no targets")
        else:
            with self._observer(step, partial(self._micro_batches, step, batch)):
                self._train(step, batch, unpadded)
        now, before = time.perf_counter(), run.before
        epochs, seconds = before.epochs + (self._timeline.rates_at(step).epochs or 0), now - self._run_began
        state.progress = Progress(step, before.tokens + int(tokens), before.words + words, epochs, seconds)
        run.metrics["perf/step_seconds"], self._last_ended = now - self._last_ended, now

    def _train(self, step: int, batch: Batch, unpadded: float) -> None:
        run, state, balancer = self._run, self._run.state, self.engine.module.loss_config.balancer
        if balancer:
            balancer.before_step(state.expert_loads, run.targets / unpadded)
        scale = state.loss_scale.value if state.loss_scale else 1.0
        passes = self.engine.forward_backward(self._micro_batches(step, batch), run.targets, scale)
        with self.stragglers.counting():  # The device is still busy with the passes.
            next_counts = _counts(self.loader.peek(step + 1))
        result = self.engine.update(passes, state.lr, next_counts)
        self.stragglers.add(result.own_seconds)
        self._counted = {} if math.isnan(result.counts[0]) else {step + 1: result.counts}
        finite = math.isfinite(result.grad_norm)
        state.updates += finite
        if balancer:
            run.expert_loads = balancer.by_router(result.loads)
            run.metrics["train/expert_imbalance"] = worst_imbalance(run.expert_loads)
            if finite:
                balancer.move_biases(run.expert_loads)
                state.expert_loads = run.expert_loads
        run.metrics |= {f"train/{name}": total / run.targets for name, total in result.losses.items()}
        terms = {name: total for name, total in result.losses.items() if name.startswith("loss/")}
        run.loss_parts = {f"train/{name}": LossMeter(total, run.targets) for name, total in terms.items()}
        sums, targets = result.by_source
        sources = zip(self.loader.identity, sums, targets, strict=False)
        run.loss_parts |= {f"train/{name}/loss": LossMeter(total, count) for name, total, count in sources if count}
        run.metrics |= {name: part.loss / part.targets for name, part in run.loss_parts.items()}
        run.metrics |= {
            "train/grad_norm": result.grad_norm,
            "perf/forward_backward_seconds": result.backward_seconds,
            "perf/optimizer_seconds": result.optimizer_seconds,
        }
        if state.loss_scale:
            run.metrics["train/loss_scale"], state.loss_scale = scale, state.loss_scale.after(finite)

    def _micro_batches(self, step: int, batch: Batch) -> Iterator[MicroBatch]:
        """Each is seeded just before its forward pass, by its place in the global batch and not by its rank."""
        config, dims, run = self.engine.config, self.engine.config.dims, self._run
        part = [dims.sequence_rank] if dims.sequence_rank else []  # Tensor-parallel ranks must drop the same values.
        for index in range(config.accumulation):
            seed_everything(run.config.run.seed, "step", step, dims.dp_rank * config.accumulation + index, *part)
            rows = slice(index * config.micro_batch, (index + 1) * config.micro_batch)
            yield MicroBatch.of(batch, rows, run.world.device, trim=self._trim, dims=dims)

    def _sum_over_ranks(self, *values: float) -> list[float]:
        return self._run.world.all_reduce_sum(*(value * self.engine.config.dims.counts_rows for value in values))

    def _skip(self, step: int, reason: str) -> None:
        self._run.state.skipped_steps += 1
        self._run.record("skip", step=step, reason=reason)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep work such as evaluation out of the next step's time."""
        start, ended = time.perf_counter(), self._last_ended
        yield
        self._last_ended = ended + time.perf_counter() - start


def _counts(batch: Batch | None) -> tuple[float, ...]:
    """A rank without the batch gives NaN, which the sum then shows to all."""
    return (batch.targets, batch.tokens, batch.words, batch.unpadded) if batch else (math.nan,) * 4


class Stages:
    """Takes a job from one stage to the next. The model and the engine stay in place, so that costs no save or load."""

    def __init__(self, run: Run, planner: Planner, engine: Engine, schedule: BatchSchedule) -> None:
        self._run, self._planner, self._engine, self._schedule = run, planner, engine, schedule
        self._of_model, self._of_engine, self._events = 0, planner.first_stage, _events(schedule)
        self._change_model(schedule.timeline.stage_of(run.step))

    def enter(self, step: int) -> None:
        """Call this before each step."""
        if (index := self._schedule.timeline.stage_of(step)) != self._of_engine:
            old, new = (self._run.plan.stages[at] for at in (self._of_engine, index))
            self._engine.reconfigure(self._planner.engine_for(self._run.plan, index))
            if old.saving.recomputed != new.saving.recomputed:
                recompute_share(self._engine.model, new.saving.recomputed)
            if (old.micro_batch, old.seq_len, old.saving) != (new.micro_batch, new.seq_len, new.saving):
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
            raise out_of_memory(error, self._planner.smaller_micro_batch(self._run.plan, self._of_engine)) from error

    def _change_model(self, index: int) -> None:
        stages, module = self._planner.builder.stages, self._engine.module
        if stages.differ(self._of_model, index):
            stages.apply(module.model, index)
            module.configure(module.loss_config)  # Split rows treat some kinds of RoPE in their own way.
            self._forget_compiled()
        self._of_model = index

    def _forget_compiled(self) -> None:
        """torch compiles only a few variants of a function, and a resumed job would have compiled other ones."""
        if self._run.plan.compiled:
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
