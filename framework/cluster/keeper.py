"""The head of a Slurm job. It passes Slurm's warning on to the ranks, and then decides whether the job goes on."""

import logging
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from framework.cluster.condition import changed_at
from framework.cluster.schedulers import Scheduler, Standing, Ticket, call
from framework.errors import RunError, UserError
from framework.folder import RunFolder

log = logging.getLogger(__name__)
T = TypeVar("T")

_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)
_FRUITLESS_STARTS = 2
_LAST_MOMENT_SECONDS = 20
"""Slurm kills a job 30 s after SIGTERM by default, and one that is to go on must have asked by then."""


@dataclass(frozen=True)
class Ending:
    """How one start of a job ended."""

    status: int | None
    """That of srun, or None if the ranks are still saving."""
    state: str | None
    """This and `reason` are what the ranks wrote in the run's status during this start."""
    reason: str | None
    warned: bool
    progressed: bool
    standing: Standing


def judge(ticket: Ticket, ending: Ending, retries: int) -> Ticket:
    """The ticket after this start. Its state is `queued` if the job is to go on."""
    status, reason, standing = ending.status, ending.reason or "", ending.standing
    if status == 0 and ending.state != "stopped":
        return replace(ticket, state="finished", reason=None)
    if standing.state != "RUNNING" and standing.reason != "TimeLimit":
        return replace(ticket, state="stopped", reason="the job was cancelled, or Slurm took its nodes")
    if status == UserError.exit_status:
        return replace(ticket, state="failed", reason=reason or "a mistake in the config, which the job's output names")
    # A signal ends a rank that is still starting, and makes one that is training save.
    signalled = status in [128 + number for number in _WARNINGS] or (status == 0 and " got SIG" in reason)
    interrupted = ending.warned or signalled or standing.preempted or (status == 0 and "run.time_limit" in reason)
    if status == 0 and not interrupted:
        return replace(ticket, state="stopped", reason=reason)
    crashes = ticket.crashes + (not interrupted)
    fruitless = 0 if ending.progressed else ticket.fruitless + (not standing.preempted)
    cause = "it was preempted" if standing.preempted else "it was told to make way"
    if not interrupted:
        cause = f"it crashed with status {status}" + f" ({reason})" * bool(reason)
    ticket = replace(ticket, state="failed", crashes=crashes, fruitless=fruitless)
    if crashes > retries:
        return replace(ticket, reason=f"{cause}, and its {retries} retries are used up")
    if fruitless >= _FRUITLESS_STARTS:
        return replace(ticket, reason=f"{cause}, and {fruitless} starts in a row have added no checkpoint")
    return replace(ticket, state="queued", reason=cause)


def keep_alive(command: Sequence[str], folder: RunFolder, retries: int, saved_step: Callable[[], int]) -> int:
    """Run `command`, which starts the ranks, requeue this job if it should go on, and return its exit status."""
    received: dict[int, float] = {}
    for number in _WARNINGS:
        signal.signal(number, lambda number, _frame: received.setdefault(number, time.monotonic()))
    ticket, step, said = _check_in(folder), saved_step(), changed_at(folder.status_file)
    ranks = subprocess.Popen(command)
    while ranks.poll() is None:
        if received:
            folder.stop_file.touch()  # Again and again, since ranks that are still starting take it for an old one.
        if time.monotonic() - received.get(signal.SIGTERM, math.inf) > _LAST_MOMENT_SECONDS:
            if _insist(ticket.standing).state != "RUNNING":
                break
            received[signal.SIGTERM] = time.monotonic()
        time.sleep(0.5)
    if received:
        folder.stop_file.unlink(missing_ok=True)
    status = ranks.returncode and (ranks.returncode if ranks.returncode > 0 else 128 - ranks.returncode)
    words = folder.read_status() if changed_at(folder.status_file) != said else {}
    standing = _insist(ticket.standing)
    ending = Ending(status, words.get("state"), words.get("reason"), bool(received), saved_step() > step, standing)
    ticket = judge(ticket, ending, retries)
    ticket.write(folder.path)
    if ticket.state == "queued":
        log.info("Requeueing job %s, because %s", ticket.id, ticket.reason)
        _insist(lambda: call("scontrol", "requeue", ticket.id))
    else:
        log.info("Job %s has %s%s", ticket.id, ticket.state, f": {ticket.reason}" * bool(ticket.reason))
    ranks.wait()
    return (status or 1) if ticket.state == "failed" else 0


def _check_in(folder: RunFolder) -> Ticket:
    """A requeued job has the same id, and keeps its counts."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        raise UserError("This script runs as a Slurm job. Give it to sbatch.")
    earlier = Ticket.read(folder.path)
    ticket = earlier if earlier and earlier.id == job else Ticket(Scheduler.SLURM, job)
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        replace(ticket, state="running", reason=None).write(folder.path)
    except OSError as error:
        raise UserError(f"run.dir: cannot write in {folder.path}: {error.strerror}") from None
    return ticket


def _insist(ask: Callable[[], T]) -> T:
    """A busy controller drops requests, and a run must not end for that."""
    for pause in (1, 5, 20, 60):
        try:
            return ask()
        except RunError as error:
            log.warning("%s. Trying again in %d s.", error, pause)
            time.sleep(pause)
    return ask()
