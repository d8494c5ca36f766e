"""The progress bar, on a terminal."""

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from framework.callbacks.base import Callback, Run
from framework.system.logs import console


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
