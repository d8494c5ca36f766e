"""A torch profiler trace of the steps in `log.profile`."""

import logging

import torch

from framework.callbacks.base import Callback, Run
from framework.system.files import fence
from framework.system.retry import cause_of

log = logging.getLogger(__name__)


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
