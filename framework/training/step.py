"""One optimizer step, from the batch to the run's new state."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from framework.callbacks.base import Run
from framework.data import Batch
from framework.engine import Engine
from framework.model.inputs import MicroBatch
from framework.model.objective import Objective
from framework.progress import Progress
from framework.schedules import Schedule
from framework.seeds import seed_everything
from framework.training.assembly import Course

log = logging.getLogger(__name__)


class Stepper:
    def __init__(self, run: Run, engine: Engine, objective: Objective, course: Course, started: float) -> None:
        self._run, self._engine, self._objective, self._feed = run, engine, objective, course.feed
        config = run.config
        self._schedule = Schedule.build(
            config.schedule, config.optimizer.lr, course.feed.pace, run.total_steps, run.state.branch
        )
        if flaw := self._schedule.flaw:
            log.warning("%s", flaw)
        self._trim = course.padded and not run.state.compiled  # Each new width would be compiled anew.
        self._run_began = started - run.state.progress.seconds
        self._last_ended = time.perf_counter()

    def step(self) -> None:
        run, state = self._run, self._run.state
        run.before, step, start = state.progress, run.step + 1, time.perf_counter()
        batch = self._feed.batch(step)
        state.lr = self._schedule(step)
        run.metrics = {"train/lr": state.lr, "perf/data_seconds": time.perf_counter() - start}
        run.targets, tokens, words = run.world.sum(batch.targets, batch.tokens, batch.words)
        if skip := next(((first, last) for first, last in state.skips if first <= step <= last), None):
            tokens = words = 0
            self._skip(step, "it is in a skipped range")
            if step == skip[0]:
                log.info("Skipping steps %d to %d", *skip)
        elif not run.targets:
            log.warning("Step %d is skipped: its batch has no targets", step)
            self._skip(step, "its batch has no targets")
        else:
            self._train(step, batch)
        now, before = time.perf_counter(), run.before
        epochs = before.epochs + (self._feed.pace.epochs or 0)
        state.progress = Progress(
            step, before.tokens + int(tokens), before.words + words, epochs, now - self._run_began
        )
        run.metrics["perf/step_seconds"], self._last_ended = now - self._last_ended, now

    def _train(self, step: int, batch: Batch) -> None:
        run, state = self._run, self._run.state
        scale = state.loss_scale.value if state.loss_scale else 1.0
        router_losses: list[Tensor] = []
        losses = [
            partial(self._loss, step, batch, index, router_losses) for index in range(self._engine.layout.accumulation)
        ]
        update = self._engine.step(losses, run.targets, state.lr, scale)
        finite = math.isfinite(update.grad_norm)
        state.updates += finite
        loss, router_loss = run.world.sum(update.loss, sum(router_losses))
        if self._objective.router_weight:
            run.metrics["train/router_loss"] = router_loss / run.targets
        run.metrics |= {
            "train/loss": loss / run.targets,
            "train/grad_norm": update.grad_norm,
            "perf/forward_backward_seconds": update.backward_seconds,
            "perf/optimizer_seconds": update.optimizer_seconds,
        }
        if state.loss_scale:
            run.metrics["train/loss_scale"], state.loss_scale = scale, state.loss_scale.after(finite)

    def _loss(
        self, step: int, batch: Batch, index: int, router_losses: list[Tensor], forward: Callable[..., Any]
    ) -> Tensor:
        layout, run = self._engine.layout, self._run
        rows = slice(index * layout.micro_batch, (index + 1) * layout.micro_batch)
        seed_everything(run.config.run.seed, "step", step, run.rank * layout.accumulation + index)
        return self._objective(forward, MicroBatch.of(batch, rows, run.world.device, trim=self._trim), router_losses)

    def _skip(self, step: int, reason: str) -> None:
        self._run.state.skipped_steps += 1
        self._run.record("skip", step=step, reason=reason)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep work such as evaluation out of the next step's time."""
        start, ended = time.perf_counter(), self._last_ended
        yield
        self._last_ended = ended + time.perf_counter() - start
