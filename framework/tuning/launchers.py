"""Training a set of trials on this machine, or queueing a job for each."""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from framework.distributed.spawn import spawn
from framework.planning.preflight import check
from framework.system.errors import RunError
from framework.system.logs import counted
from framework.system.remote import remote_path
from framework.system.run_folder import StopCause
from framework.tuning.trials import Trial, TrialResult

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_STDERR = 2


class Launcher(Protocol):
    def __call__(self, trials: Sequence[Trial], create: Callable[[], None] = ...) -> None:
        """Start or resume those of the trials that need it. `create` makes their folders, once they are checked."""


@dataclass
class Local:
    """Trains each trial here, in new processes, so that neither a crash nor a compiler's cache carries over."""

    ranks: int
    crashed: list[str] = field(default_factory=list)
    """The names of the trials that failed other than by diverging."""
    _stopped: bool = False

    def __call__(self, trials: Sequence[Trial], create: Callable[[], None] = lambda: None) -> None:
        _make_mirrors_folder(trials)
        waiting = [trial for trial in trials if _is_ours(TrialResult.of(trial))]
        for trial in [] if self._stopped else waiting:
            with suppress(RunError):  # A trial whose files are damaged fails in its turn, and says so then.
                check(trial.config, 1, self.ranks)
        create()
        while waiting and not self._stopped:
            results = (TrialResult.of(trial) for trial in waiting)
            if not (result := next((each for each in results if not (each.is_active and _is_ours(each))), None)):
                log.info("Waiting for %s, which another process trains", waiting[0].name)
                while TrialResult.of(waiting[0]).is_active:
                    time.sleep(_POLL_SECONDS)
            elif not _is_ours(result) or self._train(result.trial, len(waiting)):
                waiting.remove(result.trial)

    def _train(self, trial: Trial, left: int) -> bool:
        """Train a trial, and return False if another process took it first."""
        log.info("Training %s, with %s after it", trial.name, counted(left - 1, "run"))
        signals: set[int] = set()
        command = [sys.executable, "-m", "framework", "run", *trial.arguments]
        status = spawn(command, self.ranks, stdout=_STDERR, received=signals)
        result = TrialResult.of(trial)
        self._stopped = bool(signals) or (result.state == "stopped" and result.cause == StopCause.TIME_LIMIT)
        if self._stopped:
            log.info("No more runs are started. The same command resumes from here.")
        elif status and not (result.is_over or result.is_active):
            self.crashed.append(trial.name)
        return not result.is_active


def _make_mirrors_folder(trials: Sequence[Trial]) -> None:
    """Make the config's mirror, which holds those of the trials, if it is a folder whose parent exists."""
    for mirror in filter(None, (trial.config.checkpoint.mirror for trial in trials[:1])):
        if (path := remote_path(mirror, "checkpoint.mirror").local) and path.parent.parent.is_dir():
            path.parent.mkdir(exist_ok=True)


def _is_ours(result: TrialResult) -> bool:
    """Whether the trial is left to train, and no scheduler has it."""
    return not (result.is_over or (result.is_active and result.job))


@dataclass(frozen=True)
class Submitting:
    submit: Callable[[Sequence[str]], None]
    """Queues one job, given the arguments of `pretrain submit`."""

    def __call__(self, trials: Sequence[Trial], create: Callable[[], None] = lambda: None) -> None:
        create()
        _make_mirrors_folder(trials)
        for result in map(TrialResult.of, trials):
            if not (result.is_over or result.is_active):
                self.submit(result.trial.arguments)
