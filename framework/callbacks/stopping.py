"""Every reason to save and exit before the run's end."""

import logging
import math
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from framework.callbacks.base import Callback, Run
from framework.distributed.environment import RANK_LAUNCHERS, STOP_SIGNALS
from framework.system.files import entries, exists
from framework.system.run_folder import StopCause

log = logging.getLogger(__name__)


class Stopping(Callback):
    """Stops the run on a signal, a stop file, a limit of steps or time, or the death of the launcher."""

    def __init__(self, stop_file: Path, started: float) -> None:
        self._stop_file, self._started = stop_file, started
        self._signal: str | None = None
        self._parent = os.getppid()
        self._handlers: dict[signal.Signals, Any] = {}
        self._save_seconds = self._step_seconds = 0.0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._receive) for number in STOP_SIGNALS}
        else:
            log.warning("Signals reach only the main thread. To make this run save, create %s.", self._stop_file)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _receive(self, number: int, _frame: object) -> None:
        self._signal = signal.Signals(number).name
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.write(2, b"Saving, then stopping. Ctrl-C again exits at once.\n")

    def on_start(self, run: Run) -> None:
        if (step := run.config.run.stop_after_step) and step <= run.state.branch[0]:
            log.info("run.stop_after_step is %d, which is before this branch's first step, and so stops nothing", step)
        self._check(run)

    def on_step(self, run: Run) -> None:
        self._step_seconds = run.metrics["perf/step_seconds"]
        self._check(run)

    def on_evaluate(self, run: Run) -> None:
        self._check(run)

    def on_save(self, run: Run) -> None:
        seconds = sum(run.state.unlogged.get(f"checkpoint/{part}_seconds", 0) for part in ("write", "upload"))
        self._save_seconds = max(self._save_seconds, seconds)

    def on_end(self, run: Run) -> None:
        if run.world.is_rank0 and not entries(self._stop_file):  # The next start names a folder with files in it.
            run.folder.remove_stop_file()

    def _check(self, run: Run) -> None:
        config = run.config.run
        margin = 2 * (self._step_seconds + self._save_seconds)
        if self._signal:
            run.stop_for(StopCause.SIGNAL, f"rank {run.rank} got {self._signal}")
        elif run.step >= (config.stop_after_step or math.inf) > run.state.branch[0]:
            run.stop_for(StopCause.STEP, f"run.stop_after_step is {config.stop_after_step}")
        elif config.time_limit and time.perf_counter() - self._started + margin >= config.time_limit.seconds:
            run.stop_for(StopCause.TIME_LIMIT, f"run.time_limit is {config.time_limit}")
        elif run.world.is_rank0 and exists(self._stop_file):
            run.stop_for(StopCause.STOP_FILE, self._reason_in_file())
        elif run.world.launch.launcher in RANK_LAUNCHERS and os.getppid() != self._parent:
            # It died of a signal that it does not forward, and its ranks would train on with nobody to stop them.
            run.stop_for(StopCause.LAUNCHER_GONE, "the launcher has gone")

    def _reason_in_file(self) -> str:
        """The reason for the stop, with the stop file's first line. A Slurm job writes its warning there."""
        text = ""
        with suppress(OSError):  # That it exists is enough.
            text = self._stop_file.read_text(encoding="utf-8", errors="replace").strip().partition("\n")[0][:200]
        return f"{self._stop_file.name} " + (f"says: {text}" if text else "was found in the run's folder")
