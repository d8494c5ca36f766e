"""The loop, and serving what the callbacks ask for."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from framework.callbacks.base import Callback, Requests, Run
from framework.callbacks.metrics import Metrics
from framework.callbacks.saving import Saving
from framework.callbacks.stability import is_spike
from framework.callbacks.trackers import Trackers
from framework.checkpoint.archive import Archive
from framework.training.job import Job
from framework.training.recovery import Recovery
from framework.training.step import Stepper

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    job: Job
    run: Run
    stepper: Stepper
    recovery: Recovery
    archive: Archive
    saving: Saving
    metrics: Metrics
    trackers: Trackers
    callbacks: Sequence[Callback]

    def train(self) -> None:
        run, timing = self.run, self.job.watchdog.timing
        with timing("Starting"), self.stepper.paused():
            self._tell("on_start")
            self._serve_requests()
        first = run.step + 1
        while not (run.at_end or run.stopped):
            with timing(f"Step {run.step + 1}", slow=run.step + 1 == first):
                self.stepper.step()
                if is_spike(run):
                    self._roll_back()
                    continue
                self._tell("on_step")
                self._serve_requests()
        with timing("Finishing"):
            self._finish()
            self._tell("on_end")

    def _tell(self, hook: str) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self.run)

    def _serve_requests(self) -> None:
        run = self.run
        asked = self._agree()
        if asked.evaluate:
            with self.job.watchdog.timing("Evaluating"), self.stepper.paused():
                self._tell("on_evaluate")
                later = self._agree()
            asked = Requests(asked.save or later.save, stop=asked.stop or later.stop)
        run.stopped = None if run.at_end else asked.stop
        if not (asked.save or (run.stopped and run.step > run.state.branch[0])):
            self.metrics.write(run)
            return
        with self.job.watchdog.timing("Saving"):
            self._settle_save()
            self.saving.capture(run)
            self.metrics.write(run)  # It has the stall, and is on disk before the checkpoint is.
            self.saving.commit(run)
            if not run.config.checkpoint.background:
                self._settle_save()

    def _agree(self) -> Requests:
        """What any rank has asked for. A save that every rank has finished is announced on the way."""
        world, mine, self.run.requests = self.run.world, self.run.requests, Requests()
        save, evaluate, stop, writing = world.sum(mine.save, mine.evaluate, bool(mine.stop), self.saving.is_writing)
        if not writing:
            self._settle_save()
        return Requests(save > 0, evaluate > 0, next(filter(None, world.gather(mine.stop))) if stop else None)

    def _settle_save(self) -> None:
        if self.saving.settle(self.run):
            with self.job.watchdog.timing("Saving"):
                self._tell("on_save")
                self.saving.tidy(self.run)

    def _roll_back(self) -> None:
        with self.job.watchdog.timing("Rolling back"), self.stepper.paused():
            self._settle_save()
            self.saving.wait_until_tidy(self.run)
            self.recovery.roll_back()
            self.trackers.rewind(self.run)

    def _finish(self) -> None:
        run, folder = self.run, self.job.folder
        self._settle_save()
        self.saving.wait_until_tidy(run)
        if run.stopped:
            run.record("stop", reason=run.stopped)
            log.info("Stopped after step %d, because %s. The next start goes on from here.", run.step, run.stopped)
        else:
            run.world.on_first(lambda: self.archive.export_final(run.step))
            log.info("Finished at step %d. The model is in %s", run.step, folder.final)
        state = "stopped" if run.stopped else "finished"
        run.world.on_first(lambda: folder.update_status(state=state, reason=run.stopped, step=run.step))
