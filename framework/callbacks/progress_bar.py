"""The progress bar, on a terminal."""

from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from framework.callbacks.base import Callback, Run
from framework.logs import console


class ProgressBar(Callback):
    def __init__(self, shown: bool) -> None:
        columns = MofNCompleteColumn(), BarColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        self._bar = Progress(
            *columns, console=console, refresh_per_second=2, disable=not (shown and console.is_terminal)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def on_start(self, run: Run) -> None:
        self._task = self._bar.add_task("", total=run.total_steps, completed=run.step)
        self._bar.start()

    def on_step(self, run: Run) -> None:
        if not self._bar.disable and "train/loss" in run.metrics:
            rate = (run.state.progress.tokens - run.before.tokens) / run.metrics["perf/step_seconds"]
            text = f"loss {run.metrics['train/loss']:.4f}  {rate:,.0f} tokens/s"
            self._bar.update(self._task, completed=run.step, description=text)
