"""One optimizer step, from the batch to the run's new state."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from framework.callbacks.base import Run
from framework.checkpoint.state import LossMeter
from framework.data.batch import Batch
from framework.engine import Engine
from framework.model.loss.micro_batch import MicroBatch
from framework.optim.lr_schedule import LRSchedule
from framework.progress import Progress
from framework.system.seeds import seed_everything
from framework.training.data_plan import DataPlan
from framework.training.spec import RunSpec
from framework.training.stages import Stages
from framework.training.stragglers import Stragglers

log = logging.getLogger(__name__)

StepObserver = Callable[[int, Callable[[], Iterator[MicroBatch]]], AbstractContextManager[None]]
"""It wraps a step that trains. It gets the step's number, and a function that gives this rank's micro-batches."""


class TrainStep:
    def __init__(
        self, run: Run, spec: RunSpec, engine: Engine, data: DataPlan, observer: StepObserver, started: float
    ) -> None:
        self._run, self.engine, self._loader, self._observer = run, engine, data.loader, observer
        config, self._timeline = run.config, data.schedule.timeline
        self.stages = Stages(run, spec, engine, data.schedule)
        self._schedule = LRSchedule.of(
            config.schedule, config.optimizer.lr, self._timeline, run.total_steps, run.state.branch
        )
        if unused := config.schedule.unused_keys:
            log.info("A cooldown takes no %s, which belongs to the parent's schedule", " and no ".join(unused))
        if flaw := self._schedule.flaw:
            log.warning("%s", flaw)
        self._trim = data.padded and not run.state.compiled  # Each new width would be compiled anew.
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
            batch = self._loader.batch(step)
        state.lr = self._schedule(step)
        run.metrics = {"train/lr": state.lr, "perf/data_seconds": time.perf_counter() - start}
        run.loss_parts = {}
        run.targets, tokens, words = self._counted.pop(step, None) or self._sum_over_ranks(*_counts(batch))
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
                self._train(step, batch)
        now, before = time.perf_counter(), run.before
        epochs, seconds = before.epochs + (self._timeline.rates_at(step).epochs or 0), now - self._run_began
        state.progress = Progress(step, before.tokens + int(tokens), before.words + words, epochs, seconds)
        run.metrics["perf/step_seconds"], self._last_ended = now - self._last_ended, now

    def _train(self, step: int, batch: Batch) -> None:
        run, state = self._run, self._run.state
        scale = state.loss_scale.value if state.loss_scale else 1.0

        def next_counts() -> tuple[float, float, float]:
            with self.stragglers.counting():
                return _counts(self._loader.peek(step + 1))

        result = self.engine.step(self._micro_batches(step, batch), run.targets, state.lr, scale, next_counts)
        self.stragglers.add(result.own_seconds)
        self._counted = {} if math.isnan(result.counts[0]) else {step + 1: result.counts}
        finite = math.isfinite(result.grad_norm)
        state.updates += finite
        run.metrics |= {f"train/{name}": total / run.targets for name, total in result.losses.items()}
        terms = {name: total for name, total in result.losses.items() if name.startswith("loss/")}
        run.loss_parts = {f"train/{name}": LossMeter(total, run.targets) for name, total in terms.items()}
        sums, targets = result.by_source
        sources = zip(self._loader.identity, sums, targets, strict=False)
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


def _counts(batch: Batch | None) -> tuple[float, float, float]:
    """A rank without the batch gives NaN, which the sum then shows to all."""
    return (batch.targets, batch.tokens, batch.words) if batch else (math.nan,) * 3
