"""The training loop: a step, the callbacks, and then any evaluation, save or stop that was requested."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from framework.callbacks.base import Callback, Requests, Run, defines
from framework.callbacks.evaluation import Evaluation, Samples, Tasks
from framework.callbacks.monitoring import is_spike
from framework.callbacks.user import UserCallback
from framework.checkpoint.state import UnfinishedStep
from framework.system.run_folder import StopCause
from framework.training.job import Job
from framework.training.metrics import Metrics
from framework.training.saver import Saver
from framework.training.step import TrainStep

log = logging.getLogger(__name__)

_FALLIBLE = UserCallback, Evaluation, Samples, Tasks
_PATIENCE_SECONDS = 20
"""How long a rank that has failed waits for the others, which may be stuck in a collective call without it."""


class Loop:
    def __init__(
        self, job: Job, run: Run, train_step: TrainStep, saver: Saver, metrics: Metrics, callbacks: Sequence[Callback]
    ) -> None:
        self.run, self.train_step = run, train_step
        self._timing, self._saver, self._metrics = job.watchdog.timing, saver, metrics
        self._hooks = Hooks(run, callbacks, saver, metrics)
        self._on_save = partial(self._hooks.call, "on_save")

    def train(self) -> None:
        run, timing = self.run, self._timing
        with timing("Starting"), self.train_step.paused():
            self._metrics.start()
            self._hooks.call("on_start")
            self._saver.check_user_state()
            self._hooks.take_up_unfinished()
            self._serve_requests()
        first = run.step + 1
        while not (run.at_end or run.stopped):
            with timing(f"Step {run.step + 1}", slow=run.step + 1 == first):
                self.train_step()
                if is_spike(run):
                    self._roll_back()
                    continue
                self._metrics.add_step()
                saves = self._saver.is_due() or run.step == run.config.run.stop_after_step
                self._hooks.call("on_step", saves=saves, timing=self.train_step.stragglers.counting)
                self._serve_requests()
        with timing("Finishing"):
            self._saver.finish(self._on_save)
            self._hooks.call("on_end")

    def _serve_requests(self) -> None:
        run = self.run
        requests, any_writing = self._gather_requests()
        if requests.evaluate:
            with self._timing("Evaluating"), self.train_step.paused():
                self._hooks.call("on_evaluate", saves=requests.save or bool(requests.stop))
                self._metrics.add_evaluation()
                later, any_writing = self._gather_requests()
            requests = Requests(requests.save or later.save, stop=requests.stop or later.stop)
        run.stopped = None if run.at_end else requests.stop
        save = requests.save or bool(run.stopped and run.step > run.state.branch[0])
        self._saver.after_step(
            save=save, any_writing=any_writing, write_row=self._metrics.write_row, on_save=self._on_save
        )

    def _gather_requests(self) -> tuple[Requests, bool]:
        """What any rank has requested, and whether any is still saving. The all-reduce also carries their times."""
        world, mine, self.run.requests = self.run.world, self.run.requests, Requests()
        flags = mine.save, mine.evaluate, bool(mine.stop), self._saver.is_writing
        stragglers = self.train_step.stragglers
        save, evaluate, stop, writing, *seconds = world.all_reduce_sum(*flags, *stragglers.to_send())
        stragglers.receive(seconds)
        return Requests(save > 0, evaluate > 0, world.first_of(mine.stop) if stop else None), writing > 0

    def _roll_back(self) -> None:
        with self._timing("Rolling back"), self.train_step.paused():
            self._saver.roll_back(self._on_save)
            self._metrics.rewind()


class Hooks:
    """Calls the callbacks' hooks, in such a way that one that fails does not cost the save that is due."""

    def __init__(self, run: Run, callbacks: Sequence[Callback], saver: Saver, metrics: Metrics) -> None:
        """The ranks agree here on the callbacks that they all have."""
        self._run, self._saver, self._metrics = run, saver, metrics
        self._world = run.world.for_thread("hooks")
        self._callbacks, seen = dict[str, Callback](), Counter[str]()
        for callback in callbacks:
            name = f"your {callback.name}" if isinstance(callback, UserCallback) else type(callback).__name__
            seen[name] += 1
            self._callbacks[f"{name} {seen[name]}"] = callback
        fallible = {name for name, each in self._callbacks.items() if isinstance(each, _FALLIBLE)}
        self._guarded = fallible.intersection(*self._world.all_gather(fallible))
        """A callback that only some ranks have is not among them."""
        self._done: dict[str, list[str]] = {}
        """The callbacks that an earlier job has called at this step, by hook."""

    def call(self, hook: str, *, saves: bool = False, timing: Callable[[], Any] = nullcontext) -> None:
        """`saves` says, on every rank, that a save is to follow. Each callback is called within `timing()`."""
        done = self._done.pop(hook, [])
        for name, callback in self._callbacks.items():
            if name not in done and defines(callback, hook):
                work = partial(_timed, timing, getattr(callback, hook), self._run)
                if saves and name in self._guarded:
                    undo = callback.undoer() if isinstance(callback, UserCallback) else lambda: True
                    self._saving_on_failure(work, partial(self._save, hook, done, undo))
                else:
                    work()
                done.append(name)

    def _saving_on_failure(self, work: Callable[[], None], save: Callable[[], None]) -> None:
        try:
            work()
        except Exception:
            with suppress(Exception):  # The first error is the one that explains.
                self._world.has_failed(here=True, patience=_PATIENCE_SECONDS)
                save()
                self._world.run_on_all(_raise_again)
            raise
        if self._world.has_failed(here=False, patience=_PATIENCE_SECONDS):
            save()
            self._world.run_on_all(lambda: None)

    def _save(self, hook: str, done: list[str], undo: Callable[[], bool]) -> None:
        run, world = self._run, self._world
        if not all(world.all_gather(undo())):
            log.info("Step %d is not saved, since the hook had changed weights or its state's tensors", run.step)
            return
        metrics = {name: value if math.isfinite(value) else None for name, value in run.metrics.items()}
        evaluates = hook == "on_evaluate" or any(world.all_gather(run.requests.evaluate))
        stop = run.requests.stop or run.stopped
        reason = world.first_of(stop.reason if stop and stop.cause == StopCause.CALLBACK else None)
        run.state.unfinished = UnfinishedStep(
            hook, done, evaluates, reason, run.before, metrics, run.targets, self._metrics.is_row_due
        )
        self._saver.save_unfinished()

    def take_up_unfinished(self) -> None:
        """Go on with a step at the callback that failed in an earlier job. Its evaluation and its save follow."""
        run = self._run
        if not (step := run.state.unfinished):
            return
        log.info("Step %d was saved although %s had failed, which is called again", run.step, step.hook)
        run.state.unfinished, run.before, run.targets = None, step.before, step.targets
        run.metrics = {name: math.nan if value is None else value for name, value in step.metrics.items()}
        self._done, self._metrics.is_row_due = {step.hook: step.done}, step.gets_row
        self._saver.is_due()
        if step.evaluates:
            run.request_evaluate()
        if step.stop is not None:
            run.request_stop(step.stop)
        if step.hook == "on_step":
            self.call("on_step", saves=True)


def _timed(timing: Callable[[], Any], hook: Callable[[Run], None], run: Run) -> None:
    with timing():
        hook(run)


def _raise_again() -> None:
    raise
