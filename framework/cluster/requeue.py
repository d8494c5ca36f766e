"""The head of a Slurm job. It passes Slurm's warning on to the ranks, and then decides whether the job goes on."""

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

from framework.cluster.schedulers import Scheduler, Standing, Ticket, call
from framework.errors import Failure, RunError, UserError
from framework.files import changed_at
from framework.folder import RunFolder
from framework.threads import in_background

log = logging.getLogger(__name__)
T = TypeVar("T")

_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)
_TASK_FAILED = re.compile(r"srun: error: (\S+: tasks? [\d,-]+: .+)")
_SIGNALLED = re.compile(f"Terminated|User defined signal|exit code ({'|'.join(str(128 + n) for n in _WARNINGS)})$")
_FRUITLESS_STARTS = 2
_LAST_MOMENT_SECONDS = 20
"""Slurm kills a job 30 s after SIGTERM by default, and one that is to go on must have asked by then."""


@dataclass(frozen=True)
class Ending:
    """How one start of a job ended."""

    failures: tuple[str, ...]
    """In order, and in srun's words, such as `n2: task 1: Killed`."""
    state: str | None
    """This and `reason` are what the ranks wrote in the run's status during this start."""
    reason: str | None
    warned: bool
    progressed: bool
    standing: Standing


def judge(ticket: Ticket, ending: Ending, retries: int) -> Ticket:
    """The ticket after this start. Its state is `queued` if the job is to go on."""
    failures, reason, standing = ending.failures, ending.reason or "", ending.standing
    if ending.state == "finished":
        return replace(ticket, state="finished", reason=None)
    if standing.state != "RUNNING" and standing.reason != "TimeLimit":
        return replace(ticket, state="stopped", reason="the job was cancelled, or Slurm took its nodes")
    if any(failure.endswith(f"exit code {UserError.exit_status}") for failure in failures):
        return replace(ticket, state="failed", reason=reason or "a mistake in the config, which the job's output names")
    interruption = _interruption(ending)
    if not failures and ending.state is None:  # Only a run that had finished before leaves without a word.
        return replace(ticket, state="finished", reason=None)
    if ending.state == "stopped" and not interruption:
        return replace(ticket, state="stopped", reason=reason)
    cause = interruption or f"it crashed ({'; '.join(filter(None, [*failures[:1], reason]))})"
    crashes = ticket.crashes + (not interruption)
    fruitless = 0 if ending.progressed else ticket.fruitless + (not standing.preempted)
    ticket = replace(ticket, state="failed", crashes=crashes, fruitless=fruitless)
    if crashes > retries:
        return replace(ticket, reason=f"{cause}, and its {retries} retries are used up")
    if fruitless >= _FRUITLESS_STARTS:
        return replace(ticket, reason=f"{cause}, and {fruitless} starts in a row have added no checkpoint")
    return replace(ticket, state="queued", reason=cause)


def _interruption(ending: Ending) -> str | None:
    """A signal makes a rank that is training save, and ends one that is still starting."""
    stopped = (ending.state == "stopped" and ending.reason) or ""
    if ending.standing.preempted:
        return "it was preempted"
    if ending.warned or stopped.startswith("run.time_limit"):
        return "its time was up"
    if ending.failures:  # After a first failure, srun itself signals the other ranks.
        return "it got a signal" if _SIGNALLED.search(ending.failures[0]) else None
    return "it got a signal" if re.match(r"rank \d+ got SIG", stopped) else None


def keep_alive(command: Sequence[str], folder: RunFolder, retries: int, saved_step: Callable[[], int]) -> int:
    """Run `command`, which starts the ranks, requeue this job if it should go on, and return its exit status."""
    received: dict[int, float] = {}
    for number in _WARNINGS:
        signal.signal(number, lambda number, _frame: received.setdefault(number, time.monotonic()))
    ticket, step, spoken = _check_in(folder), saved_step(), changed_at(folder.status_file)
    failures: list[str] = []
    srun = in_background(lambda: _relay(command, failures))
    while not srun.done():
        if received:
            _despite_the_disk(lambda: _pass_on(folder, next(iter(received))), None)
        if time.monotonic() - received.get(signal.SIGTERM, math.inf) > _LAST_MOMENT_SECONDS:
            if _insist(ticket.standing).state != "RUNNING":
                failures.append("the ranks did not leave in time")
                break
            received[signal.SIGTERM] = time.monotonic()
        time.sleep(0.5)
    if received:
        _despite_the_disk(folder.remove_stop_file, None)
    unknown = {"state": "failed", "reason": "its folder cannot be read"}
    said = _despite_the_disk(lambda: folder.read_status() if changed_at(folder.status_file) != spoken else {}, unknown)
    progressed, standing = _despite_the_disk(saved_step, step) > step, _insist(ticket.standing)
    ending = Ending(tuple(failures), said.get("state"), said.get("reason"), bool(received), progressed, standing)
    ticket = judge(ticket, ending, retries)
    _despite_the_disk(lambda: ticket.write(folder.path), None)
    if ticket.state == "queued":
        log.info("Requeueing job %s, because %s", ticket.id, ticket.reason)
        _insist(lambda: call("scontrol", "requeue", ticket.id))
    else:
        log.info("Job %s has %s%s", ticket.id, ticket.state, f": {ticket.reason}" * bool(ticket.reason))
    srun.result()
    return int(ticket.state == "failed")


def _pass_on(folder: RunFolder, number: int) -> None:
    if not folder.stop_file.exists():  # Ranks that are still starting remove it as an old one.
        folder.stop_file.write_text(f"Slurm sent {signal.Signals(number).name}")


def _despite_the_disk(work: Callable[[], T], default: T) -> T:
    """The fault that ended the ranks must not also end the one process that can requeue them."""
    try:
        return work()
    except (OSError, Failure) as error:
        log.warning("%s", error)
        return default


def _relay(command: Sequence[str], failures: list[str]) -> None:
    """srun's own status is often that of a task that it ended itself. Only its messages tell the cause."""
    try:
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as srun:
            for line in srun.stderr or ():
                print(line, end="", file=sys.stderr, flush=True)
                failures += _TASK_FAILED.findall(line)
        if srun.returncode and not failures:
            failures.append(f"{command[0]} ended with exit code {srun.returncode}")
    except OSError as error:
        failures.append(str(error))


def _check_in(folder: RunFolder) -> Ticket:
    """A requeued job has the same id, and keeps its counts."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        raise UserError("This script runs as a Slurm job. Give it to sbatch.")
    earlier = Ticket.read(folder.path)
    ticket = earlier if earlier and earlier.id == job else Ticket(Scheduler.SLURM, job)
    folder.create()
    replace(ticket, state="running", reason=None).write(folder.path)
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
