"""The rows of `metrics.jsonl`. Which steps get one does not depend on where the run was stopped."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import numpy as np

from framework.callbacks.base import Run
from framework.callbacks.trackers import Trackers
from framework.checkpoint.state import LossMeter
from framework.config.values import Span
from framework.data.loader import BatchLoader
from framework.distributed.world import World
from framework.system.jsonl import Row

log = logging.getLogger(__name__)

_STATUS_SECONDS = 5


class Stragglers:
    """Finds the rank that holds the others up. Each rank's working time rides on an all-reduce of the loop."""

    def __init__(self, world: World) -> None:
        self._world, self._own, self._seconds = world, 0.0, np.zeros(world.size)

    def add(self, seconds: float) -> None:
        self._own += seconds

    @contextmanager
    def counting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(time.perf_counter() - start)

    def to_send(self) -> list[float]:
        """This rank's seconds since the last call, at its own place among zeros."""
        sent = [0.0] * self._world.size
        sent[self._world.rank], self._own = self._own, 0.0
        return sent

    def receive(self, sums: Sequence[float]) -> None:
        self._seconds += sums

    def report(self, steps: int) -> dict[str, float]:
        """The metrics of the steps since the last report."""
        seconds, self._seconds = self._seconds, np.zeros_like(self._seconds)
        if len(seconds) == 1:
            return {}
        lag = (seconds.max() - np.quantile(seconds, 0.5, method="lower")) / steps
        return {"perf/slowest_rank": int(seconds.argmax()), "perf/slowest_rank_lag_seconds": float(lag)}


class Metrics:
    def __init__(
        self, run: Run, trackers: Trackers, loader: BatchLoader, stragglers: Stragglers, peak_flops: float
    ) -> None:
        self._run, self._trackers, self._loader, self._peak_flops = run, trackers, loader, peak_flops
        self._stragglers = stragglers
        self._resumed_at = run.step if run.checkpoint and not run.state.unfinished else None
        self._work: Counter[str] = Counter()
        """Steps, tokens and seconds in this job since the last row."""
        self.is_row_due = False
        self._status_written = -math.inf

    def start(self) -> None:
        self._trackers.start(self._run.step, self._run.first_unlogged_step, self._run.model)

    def rewind(self) -> None:
        self._trackers.rewind(self._run.first_unlogged_step)

    def add_step(self) -> None:
        run = self._run
        state, loss = run.state, run.metrics.get("train/loss", math.nan)
        if math.isfinite(loss):
            state.since_row.add(loss, run.targets)
            state.this_epoch.add(loss, run.targets)
            state.worst_since_row = max(state.worst_since_row or (loss, run.step), (loss, run.step))
            for name, part in run.loss_parts.items():
                state.parts_since_row.setdefault(name, LossMeter()).add(part.loss / part.targets, part.targets)
        if run.crossed(Span(1, "epochs")):
            run.log(state.this_epoch.report("train/epoch_"))
            state.this_epoch = LossMeter()
        self._work.update({name: value for name, value in run.metrics.items() if name.startswith("perf/")})
        self._work.update(steps=1, tokens=state.progress.tokens - run.before.tokens)
        self._resumed_at = None
        has_layers = any(name.startswith("layers/") for name in run.metrics)
        self.is_row_due = run.at_end or has_layers or run.crossed(run.config.log.every)

    def add_evaluation(self) -> None:
        self.is_row_due = self._run.step != self._resumed_at  # An earlier job has written that step's row.

    def write_row(self) -> None:
        """Write this step's row, if it gets one."""
        if not self.is_row_due:
            return
        run = self._run
        row = {name: value if math.isfinite(value) else None for name, value in self._row(run).items()}
        run.state.start_row()
        self.is_row_due = False
        self._work.clear()
        if run.world.is_rank0:
            run.folder.metrics.append(row)
            self._trackers.log(row)
            self._report(row, run)

    def _row(self, run: Run) -> dict[str, float]:
        state, progress = run.state, run.state.progress
        row = {"step": run.step, **state.since_row.report("train/")}
        row |= {name: value for name, value in run.metrics.items() if name != "train/loss"}
        row |= {name: part.loss / part.targets for name, part in state.parts_since_row.items()}
        if state.worst_since_row and state.since_row.targets != run.targets:
            row["train/max_loss"], row["train/max_loss_step"] = state.worst_since_row
        row["train/tokens"], rates = progress.tokens, self._loader.schedule.timeline.rates_at(run.step)
        if rates.epochs:
            row["train/epoch"] = progress.epochs
        if len(epochs := self._loader.epochs(run.step)) > 1:
            row |= {f"train/{name}/epoch": count for name, count in epochs.items()}
        if rates.words:
            row["train/words"] = round(progress.words)
        if state.skipped_steps:
            row["train/skipped_steps"] = state.skipped_steps
        row["perf/elapsed_seconds"] = progress.seconds
        if steps := self._work["steps"]:
            row |= {name: total / steps for name, total in self._work.items() if name.startswith("perf/")}
            row["perf/tokens_per_second"] = speed = self._work["tokens"] / self._work["perf/step_seconds"]
            row["perf/tokens_per_second_per_device"] = speed / run.world_size
            if flops := run.plan.stages[self._loader.schedule.timeline.stage_of(run.step)].flops_per_token:
                row["perf/mfu"] = speed * flops / self._peak_flops
            row |= self._stragglers.report(steps)
        return state.unlogged | row

    def _report(self, row: Row, run: Run) -> None:
        """Show the row in the log, and now and then in status.json."""
        timeline = self._loader.schedule.timeline
        tokens = timeline.planned(run.total_steps).tokens - timeline.planned(run.step).tokens
        left = row.get("perf/step_seconds", 0) * tokens / timeline.rates_at(run.step).tokens
        left = min(left, timedelta.max.days * 86400)
        formats = {"train/loss": "loss {:.4f}", "train/lr": "lr {:.2e}", "train/grad_norm": "grad norm {:.3f}"}
        formats["perf/tokens_per_second"] = "{:,.0f} tokens/s"
        if parts := _formatted(row, formats):
            line = f"Step {run.step}/{run.total_steps}: {parts}, {timedelta(seconds=round(left))} left"
            log.info(line, extra={"on_bar": True})
        formats = {
            "eval/loss": "loss {:.4f}",
            "eval/perplexity": "perplexity {:,.2f}",
            "eval/bits_per_byte": "{:.4f} bits per byte",
        }
        if parts := _formatted(row, formats):
            log.info("Validation at step %d: %s", run.step, parts)
        if run.at_end or time.monotonic() - self._status_written > _STATUS_SECONDS:
            self._status_written = time.monotonic()
            estimate = left if "perf/step_seconds" in row else None
            run.folder.update_status(step=run.step, loss=row.get("train/loss"), seconds_left=estimate)


def _formatted(row: Row, formats: dict[str, str]) -> str:
    values = {name: math.nan if row[name] is None else row[name] for name in formats if name in row}
    return ", ".join(formats[name].format(value) for name, value in values.items())
