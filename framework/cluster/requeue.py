"""Supervises a Slurm job: passes Slurm's warning on to the ranks, and requeues the job if `decide_requeue` says so."""

import logging
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from framework.cluster.schedulers import SCHEDULERS, SchedulerState, run_command
from framework.cluster.status import JobRecord
from framework.system.errors import Failure, RunError, UserError
from framework.system.files import changed_at
from framework.system.run_folder import RunFolder, Status, StopCause
from framework.system.threads import in_background

log = logging.getLogger(__name__)
T = TypeVar("T")

_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)
_TASK_FAILED = re.compile(r"srun: error: (\S+: tasks? [\d,-]+: .+)")
_SIGNALLED = re.compile(f"Terminated|User defined signal|exit code ({'|'.join(str(128 + n) for n in _WARNINGS)})$")
_MAX_STARTS_WITHOUT_PROGRESS = 2
_GRACE_SECONDS = 20
"""By default Slurm kills a job 30 s after SIGTERM, so the job must ask for its requeue before that."""


@dataclass(frozen=True)
class JobExit:
    """How one start of a job ended."""

    failures: tuple[str, ...]
    """The tasks that failed, in order and in srun's words, such as `n2: task 1: Killed`."""
    status: Status
    """The content of status.json, or an empty one if the ranks did not write it during this start."""
    warned: bool
    progressed: bool
    slurm: SchedulerState


def decide_requeue(record: JobRecord, ending: JobExit, retries: int) -> JobRecord:
    """Return the job's record after this start. The job is requeued if, and only if, its state is `queued`."""
    failures, state, reason = ending.failures, ending.status.state, ending.status.reason or ""
    if state == "finished":
        return replace(record, state="finished", reason=None)
    if ending.slurm.state != "RUNNING" and ending.slurm.reason != "TimeLimit":
        return replace(record, state="stopped", reason="the job was cancelled, or Slurm took its nodes")
    if any(failure.endswith(f"exit code {UserError.exit_status}") for failure in failures):
        return replace(record, state="failed", reason=reason or "a mistake in the config, which the job's output names")
    if not failures and state is None:  # Only a run that had already finished exits without writing its status.
        return replace(record, state="finished", reason=None)
    interruption = _interruption(ending)
    if state == "stopped" and not interruption:
        return replace(record, state="stopped", reason=reason)
    why = interruption or f"it crashed ({'; '.join(filter(None, [*failures[:1], reason]))})"
    crashes = record.crashes if interruption else record.crashes + 1
    without_progress = 0 if ending.progressed else record.fruitless + (0 if ending.slurm.preempted else 1)
    record = replace(record, state="failed", crashes=crashes, fruitless=without_progress)
    if crashes > retries:
        return replace(record, reason=f"{why}, and its {retries} retries are used up")
    if without_progress >= _MAX_STARTS_WITHOUT_PROGRESS:
        return replace(record, reason=f"{why}, and {without_progress} starts in a row have added no checkpoint")
    return replace(record, state="queued", reason=why)


def _interruption(ending: JobExit) -> str | None:
    """What interrupted the job from outside, if anything did. An interruption uses up no retry."""
    cause = ending.status.cause if ending.status.state == "stopped" else None
    if ending.slurm.preempted:
        return "it was preempted"
    if ending.warned or cause == StopCause.TIME_LIMIT:
        return "its time was up"
    # A signal kills a rank that is still starting. Only the first failure counts, since srun then signals the others.
    signalled = _SIGNALLED.search(ending.failures[0]) if ending.failures else cause == StopCause.SIGNAL
    return "it got a signal" if signalled else None


def keep_alive(command: Sequence[str], folder: RunFolder, retries: int, saved_step: Callable[[], int]) -> int:
    """Run `command`, which starts the ranks, then requeue this job if it should resume. Returns its exit status."""
    received: dict[int, float] = {}
    for number in _WARNINGS:
        signal.signal(number, lambda number, _frame: received.setdefault(number, time.monotonic()))
    record, step, status_time = _record_start(folder), saved_step(), changed_at(folder.status_file)
    failures: list[str] = []
    srun = in_background(lambda: _run_srun(command, failures))
    while not srun.done():
        if received:
            _try_io(lambda: _write_stop_file(folder, next(iter(received))), None)
        if time.monotonic() - received.get(signal.SIGTERM, math.inf) > _GRACE_SECONDS:
            if _query_slurm(record).state != "RUNNING":
                failures.append("the ranks did not exit in time")
                break
            received[signal.SIGTERM] = time.monotonic()
        time.sleep(0.5)
    if received:
        _try_io(folder.remove_stop_file, None)
    unreadable = Status(state="failed", reason="its folder cannot be read")
    status = _try_io(lambda: folder.status() if changed_at(folder.status_file) != status_time else Status(), unreadable)
    ending = JobExit(tuple(failures), status, bool(received), _try_io(saved_step, step) > step, _query_slurm(record))
    record = decide_requeue(record, ending, retries)
    _try_io(lambda: record.write(folder), None)
    if record.state == "queued":
        log.info("Requeueing job %s, because %s", record.id, record.reason)
        _retry_slurm(lambda: run_command("scontrol", "requeue", record.id))
    else:
        log.info("Job %s has %s%s", record.id, record.state, f": {record.reason}" if record.reason else "")
    srun.result()
    return int(record.state == "failed")


def _write_stop_file(folder: RunFolder, number: int) -> None:
    if not folder.stop_file.exists():  # Ranks that are still starting take it for a stale one, and remove it.
        folder.stop_file.write_text(f"Slurm sent {signal.Signals(number).name}")


def _try_io(work: Callable[[], T], default: T) -> T:
    """Call `work`, or return `default`. A disk fault must not end the only process that can requeue the ranks."""
    try:
        return work()
    except (OSError, Failure) as error:
        log.warning("%s", error)
        return default


def _run_srun(command: Sequence[str], failures: list[str]) -> None:
    """Run srun, and add the failures that it reports. Its exit status is often that of a task that it killed."""
    try:
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as srun:
            for line in srun.stderr or ():
                print(line, end="", file=sys.stderr, flush=True)
                failures += _TASK_FAILED.findall(line)
        if srun.returncode and not failures:
            failures.append(f"{command[0]} ended with exit code {srun.returncode}")
    except OSError as error:
        failures.append(str(error))


def _record_start(folder: RunFolder) -> JobRecord:
    """Mark the job as running in job.json. A requeued job has the same id as before, and keeps its counts."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        raise UserError("This script runs as a Slurm job. Give it to sbatch.")
    earlier = JobRecord.read(folder)
    record = earlier if earlier and earlier.id == job else JobRecord("slurm", job)
    folder.create()
    replace(record, state="running", reason=None).write(folder)
    return record


def _query_slurm(record: JobRecord) -> SchedulerState:
    return _retry_slurm(lambda: SCHEDULERS["slurm"].query(record.id))


def _retry_slurm(request: Callable[[], T]) -> T:
    """Repeat a request that Slurm's busy controller drops. No later start could make up for a lost requeue."""
    for pause in (1, 5, 20, 60):
        try:
            return request()
        except RunError as error:
            log.warning("%s. Trying again in %d s.", error, pause)
            time.sleep(pause)
    return request()
