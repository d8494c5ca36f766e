"""The training loop: a step, the callbacks, and then any evaluation, save or stop that was requested."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from framework.callbacks.base import Requests, Run
from framework.callbacks.stability import is_spike
from framework.system.errors import Failure
from framework.system.run_folder import StopCause
from framework.training.checkpointer import Checkpointer
from framework.training.data_plan import DataPlan
from framework.training.hooks import Hooks
from framework.training.job import Job
from framework.training.metrics import Metrics
from framework.training.resume import roll_back
from framework.training.step import TrainStep

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    job: Job
    run: Run
    data: DataPlan
    train_step: TrainStep
    checkpointer: Checkpointer
    metrics: Metrics
    hooks: Hooks

    def train(self) -> None:
        run, timing = self.run, self.job.watchdog.timing
        with timing("Starting"), self.train_step.paused():
            self.metrics.start()
            self.checkpointer.start()
            self.hooks.call("on_start")
            self.checkpointer.check_user_state()
            self.hooks.take_up_unfinished()
            self._serve_requests()
        first = run.step + 1
        while not (run.at_end or run.stopped):
            with timing(f"Step {run.step + 1}", slow=run.step + 1 == first):
                self.train_step()
                if is_spike(run):
                    self._roll_back()
                    continue
                self.metrics.add_step()
                saves = self.checkpointer.request_save_if_due() or run.step == run.config.run.stop_after_step
                self.hooks.call("on_step", saves=saves, timing=self.train_step.stragglers.counting)
                self._serve_requests()
        with timing("Finishing"):
            self._finish()
            self.hooks.call("on_end")

    def _serve_requests(self) -> None:
        run = self.run
        requests = self._gather_requests()
        if requests.evaluate:
            with self.job.watchdog.timing("Evaluating"), self.train_step.paused():
                self.hooks.call("on_evaluate", saves=requests.save or bool(requests.stop))
                self.metrics.add_evaluation()
                later = self._gather_requests()
            requests = Requests(requests.save or later.save, stop=requests.stop or later.stop)
        run.stopped = None if run.at_end else requests.stop
        if not (requests.save or (run.stopped and run.step > run.state.branch[0])):
            self.metrics.write_row()
            return
        with self.job.watchdog.timing("Saving"):
            self._finish_save()
            self.checkpointer.snapshot()
            self.metrics.write_row()  # The row has the stall, and is on disk before the checkpoint is.
            self.checkpointer.commit()
            if not run.config.checkpoint.background:
                self._finish_save()

    def _gather_requests(self) -> Requests:
        """What any rank has requested. The same all-reduce tells how long each worked, and who is still saving."""
        world, mine, self.run.requests = self.run.world, self.run.requests, Requests()
        flags = mine.save, mine.evaluate, bool(mine.stop), self.checkpointer.is_writing
        stragglers = self.train_step.stragglers
        save, evaluate, stop, writing, *seconds = world.all_reduce_sum(*flags, *stragglers.to_send())
        stragglers.receive(seconds)
        if not writing:
            self._finish_save()
        return Requests(save > 0, evaluate > 0, world.first_of(mine.stop) if stop else None)

    def _finish_save(self) -> None:
        if self.checkpointer.finish_save():
            with self.job.watchdog.timing("Saving"):
                self.hooks.call("on_save")
                self.checkpointer.rotate()

    def _roll_back(self) -> None:
        with self.job.watchdog.timing("Rolling back"), self.train_step.paused():
            self._finish_save()
            self.checkpointer.finish_rotation()
            roll_back(self.run, self.checkpointer, self.data.loader)
            self.metrics.rewind()

    def _finish(self) -> None:
        run, folder = self.run, self.job.folder
        self._finish_save()
        self.checkpointer.finish_rotation()
        cause, reason = run.stopped or (None, None)
        if run.stopped:
            run.record("stop", reason=reason)
            log.info("Stopped after step %d, because %s. The next start resumes from here.", run.step, reason)
        else:
            self.checkpointer.export_final()
            log.info("Finished at step %d. The model is in %s", run.step, folder.final)
        ending: dict[str, Any] = {
            "state": "stopped" if run.stopped else "finished",
            "cause": cause,
            "reason": reason,
            "step": run.step,
        }
        if run.stopped and run.state.since_row.targets:  # The step has no row of its own.
            ending["loss"] = run.state.since_row.report("")["loss"]

        def record_ending() -> None:
            run.world.run_on_rank0(lambda: folder.update_status(**ending))

        if cause in (StopCause.STOP_FILE, StopCause.CALLBACK):  # A requeued job would train on.
            record_ending()
        self.checkpointer.finish_mirroring()  # A job that fails or is killed during this must be requeued.
        record_ending()
        with suppress(Failure):  # Only the status has yet to go up.
            self.checkpointer.finish_mirroring()
