"""Which ends of a Slurm job lead to a requeue."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from lab import script
from runs import TINY, At

from framework import Trainer
from framework.cluster.requeue import JobExit, decide_requeue
from framework.cluster.schedulers import SchedulerState
from framework.cluster.status import JobRecord
from framework.system.run_folder import RunFolder, Status, StopCause

RECORD = JobRecord("slurm", "7")
RUNNING = SchedulerState("RUNNING")
CRASHED = JobExit(
    failures=("n2: task 1: Exited with exit code 1", "n1: task 0: Terminated"),
    status=Status(state="failed", reason="a disk broke"),
    warned=False,
    progressed=True,
    slurm=RUNNING,
)


def stopped(cause, reason):
    return replace(CRASHED, failures=(), status=Status(state="stopped", cause=cause, reason=reason))


STOPPED = stopped(StopCause.STOP_FILE, "STOP was found in the run's folder")
ENDINGS = [
    (replace(STOPPED, warned=True), "queued"),
    (stopped(StopCause.SIGNAL, "rank 3 got SIGTERM"), "queued"),
    (stopped(StopCause.TIME_LIMIT, "run.time_limit is 2 h"), "queued"),
    (replace(CRASHED, warned=True, slurm=SchedulerState("COMPLETING", "TimeLimit")), "queued"),
    (CRASHED, "queued"),
    (replace(CRASHED, status=Status(state="failed", cause=StopCause.DIVERGENCE)), "queued"),  # A bad GPU does that too.
    (STOPPED, "stopped"),
    (stopped(StopCause.STOP_FILE, "STOP says: rank 3 got SIGBUS, so look at its node"), "stopped"),
    (stopped(StopCause.STEP, "run.stop_after_step is 5"), "stopped"),
    (stopped(StopCause.CALLBACK, "a callback asked for it"), "stopped"),
    (stopped(StopCause.LAUNCHER_GONE, "the launcher has gone"), "stopped"),
    (replace(STOPPED, warned=True, slurm=SchedulerState("COMPLETING")), "stopped"),
    (replace(CRASHED, slurm=SchedulerState("COMPLETING", preempted=True)), "stopped"),
    (replace(STOPPED, warned=True, status=Status(state="finished")), "finished"),
    (replace(STOPPED, status=Status(), progressed=False), "finished"),
    (replace(CRASHED, failures=("n1: task 0: Killed", "n2: task 1: Exited with exit code 2"), warned=True), "failed"),
]


@pytest.mark.parametrize(("ending", "state"), ENDINGS)
def test_only_interruptions_and_crashes_are_requeued(ending, state):
    assert decide_requeue(RECORD, ending, retries=1).state == state


@pytest.mark.parametrize("ending", [ending for ending, _ in ENDINGS])
def test_rewording_a_reason_changes_no_decision(ending):
    def decision(reason):
        record = decide_requeue(RECORD, replace(ending, status=replace(ending.status, reason=reason)), retries=1)
        return record.state, record.crashes, record.fruitless

    reasons = {other.status.reason for other, _ in ENDINGS} | {"", "some other words", "exit code 2"}
    assert len({decision(reason) for reason in reasons}) == 1


def test_every_stop_cause_has_a_tested_decision():
    assert {ending.status.cause for ending, _ in ENDINGS} >= set(StopCause)


@pytest.mark.parametrize(
    ("overrides", "action", "state"),
    [
        (["run.time_limit=0.001 s"], lambda run: None, "queued"),
        ([], lambda run: os.kill(os.getpid(), signal.SIGUSR1), "queued"),
        ([], lambda run: run.request_stop("run.time_limit is not why"), "stopped"),
    ],
    ids=["time limit", "signal", "callback"],
)
def test_the_status_that_a_real_run_writes_decides_the_requeue(tiny, overrides, action, state):
    Trainer(config := tiny("run", *overrides), callbacks=[At(1, action)]).train()
    ending = replace(STOPPED, status=RunFolder(config.run.dir).status())
    assert decide_requeue(RECORD, ending, retries=0).state == state


@pytest.mark.parametrize(
    ("ranks", "crashes"),
    [("kill -USR1 $PPID; until [[ -e run/STOP ]]; do sleep .05; done; exit 138", 1), ("exit 1", 2)],
    ids=["warned", "crashed"],
)
def test_a_job_that_release_1_requeued_is_requeued_again_and_keeps_its_counts(tmp_path, fake_bin, ranks, crashes):
    """Its status.json has no cause. That file is from an earlier start, so it decides nothing."""
    (folder := RunFolder(tmp_path / "run")).create()
    folder.status_file.write_text(json.dumps({"state": "stopped", "reason": "run.time_limit is 2 h"}))
    stored = {"scheduler": "slurm", "id": "7", "state": "queued", "reason": "its time was up", "crashes": 1}
    folder.job_file.write_text(json.dumps(stored | {"fruitless": 0}))
    script(fake_bin / "squeue", "echo RUNNING N/A None")
    script(fake_bin / "scontrol", 'echo "$*" >asked')
    options = "--launcher", script(tmp_path / "ranks", ranks), "--nproc", "1", "--retries", "2"
    command = sys.executable, "-m", "framework", "keep-alive", TINY, "run.dir=run", *options
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"SLURM_JOB_ID": "7"}, check=True, timeout=60)
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    assert JobRecord.read(folder).crashes == crashes


def states_after(endings, retries):
    records = [RECORD]
    for ending in endings:
        records.append(decide_requeue(records[-1], ending, retries))
    return [record.state for record in records[1:]]


def test_time_limits_and_preemptions_use_up_no_retries():
    preempted = JobExit(("n1: task 0: Terminated",), Status(), False, False, replace(RUNNING, preempted=True))
    signalled = replace(CRASHED, failures=("n1: task 0: Exited with exit code 138", *CRASHED.failures))
    endings = [replace(STOPPED, warned=True), preempted, preempted, signalled] * 10 + [CRASHED] * 2
    assert states_after(endings, retries=1) == ["queued"] * 41 + ["failed"]


def test_a_job_gives_up_only_after_consecutive_starts_without_a_checkpoint():
    idle, too_short = replace(CRASHED, progressed=False), replace(STOPPED, warned=True, progressed=False)
    assert states_after([idle, CRASHED, idle, too_short], retries=9) == ["queued"] * 3 + ["failed"]
