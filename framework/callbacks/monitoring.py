"""Watching a run: noticing that it diverges, its garbage, the progress bar, and the traces of `log.profile`."""

import gc
import logging
import math
import statistics
from typing import Self

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from framework.callbacks.base import Callback, Run
from framework.system.errors import DivergenceError
from framework.system.files import fence
from framework.system.logs import console
from framework.system.retry import cause_of

log = logging.getLogger(__name__)


class GarbageCollection(Callback):
    """Has all ranks make Python's full collection after the same steps. Each step waits for any rank that makes one."""

    every = 500

    def __enter__(self) -> Self:
        self._thresholds = gc.get_threshold()
        gc.set_threshold(*self._thresholds[:2], 2**30)  # The young generations are quick, and stay automatic.
        return self

    def __exit__(self, *_: object) -> None:
        gc.set_threshold(*self._thresholds)

    def on_step(self, run: Run) -> None:
        if run.step % self.every == 0:
            gc.collect()


class Stability(Callback):
    """Counts the steps that the engine skipped because their gradient was not finite."""

    def on_step(self, run: Run) -> None:
        if (norm := run.metrics.get("train/grad_norm")) is not None:
            self._count(run, norm)
        own_steps = run.step - run.state.branch[0]
        if run.at_end and (not run.state.updates or run.state.nonfinite_streak >= own_steps):
            cause = "were skipped" if norm is None else f"had no finite gradient: {_cause(run)}"
            raise DivergenceError(f"No step has changed the weights, since all {own_steps:,} of them {cause}.")

    def _count(self, run: Run, norm: float) -> None:
        state = run.state
        if math.isfinite(norm):
            state.nonfinite_streak = 0
            return
        state.nonfinite_streak += 1
        state.skipped_steps += 1
        cause = _cause(run)
        run.record("skip", reason=cause)
        log.warning("Step %d is skipped: %s", run.step, cause)
        if state.nonfinite_streak >= run.config.stability.max_nonfinite_steps:
            raise DivergenceError(
                f"The gradient was not finite at {state.nonfinite_streak} steps in a row, up to step {run.step}: "
                f"{cause}. No such step reached the weights. Lower optimizer.lr, use bf16 in place of fp16, or "
                "look at the batches with `pretrain inspect` and skip them with train.skip_steps."
            )


def _cause(run: Run) -> str:
    if not math.isfinite(loss := run.metrics["train/loss"]):
        return f"the loss is {loss}"
    if scale := run.metrics.get("train/loss_scale"):
        return f"the gradient overflows fp16 at the loss scale {scale:g}"
    return f"the loss is {loss:.4f}, but the backward pass gives a gradient that is not finite"


def is_spike(run: Run) -> bool:
    """Judge this step's loss, and remember it. Every rank has the same losses, and so the same answer."""
    rule, loss, recent = run.config.stability.rollback, run.metrics.get("train/loss"), run.state.recent_losses
    if rule is None or loss is None or not math.isfinite(loss):
        return False
    if len(recent) >= rule.window and loss > statistics.fmean(recent) + rule.sigma * statistics.pstdev(recent):
        return True
    recent[:] = [*recent, loss][-rule.window :]
    return False


class ProgressBar(Callback):
    def __init__(self, shown: bool) -> None:
        columns = MofNCompleteColumn(), BarColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        hidden = not (shown and console.is_terminal)
        self._bar = Progress(*columns, console=console, refresh_per_second=2, disable=hidden)

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def on_start(self, run: Run) -> None:
        self._task = self._bar.add_task("", total=run.total_steps, completed=run.step)
        self._bar.start()

    def on_step(self, run: Run) -> None:
        if not self._bar.disable and "train/loss" in run.metrics:
            speed = (run.state.progress.tokens - run.before.tokens) / run.metrics["perf/step_seconds"]
            text = f"loss {run.metrics['train/loss']:.4f}  {speed:,.0f} tokens/s"
            self._bar.update(self._task, completed=run.step, description=text)


class Profiling(Callback):
    def __init__(self) -> None:
        self._profiler: torch.profiler.profile | None = None

    def on_start(self, run: Run) -> None:
        self._start(run)

    def _start(self, run: Run) -> None:
        if run.step + 1 in run.config.log.profile and run.world.is_rank0:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()

    def on_step(self, run: Run) -> None:
        if profiler := self._stop():
            try:
                _write(profiler, run)
            except (OSError, RuntimeError) as error:
                log.warning("Cannot write the trace of step %d: %s", run.step, cause_of(error))
        self._start(run)

    def on_end(self, run: Run) -> None:
        self._stop()

    def _stop(self) -> torch.profiler.profile | None:
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop()
        return profiler


def _write(profiler: torch.profiler.profile, run: Run) -> None:
    path = run.config.log_dir / "profile" / f"step-{run.step:08d}.json.gz"
    fence()
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))
    key = "self_device_time_total" if run.world.device.type == "cuda" else "self_cpu_time_total"
    path.with_name(f"step-{run.step:08d}.txt").write_text(profiler.key_averages().table(key, row_limit=30))
    log.info("Wrote the trace of step %d to %s", run.step, path)
