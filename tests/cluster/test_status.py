"""When a job goes on, and what `pretrain status` makes of a run."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from lab import script
from runs import At, train

from framework.cluster.keeper import Ending, judge
from framework.cluster.schedulers import Standing, Ticket
from framework.folder import RunFolder

TICKET = Ticket("slurm", "7")
STOPPED = Ending((), "stopped", "STOP was found in the run's folder", False, True, Standing("RUNNING"))
CRASHED = Ending(
    ("n2: task 1: Exited with exit code 1", "n1: task 0: Terminated"),
    "failed",
    "a disk broke",
    False,
    True,
    Standing("RUNNING"),
)


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        (replace(STOPPED, warned=True), "queued"),
        (replace(STOPPED, reason="rank 3 got SIGTERM"), "queued"),
        (replace(STOPPED, reason="run.time_limit is 2 h"), "queued"),
        (replace(CRASHED, warned=True, standing=Standing("COMPLETING", "TimeLimit")), "queued"),
        (CRASHED, "queued"),
        (STOPPED, "stopped"),
        (replace(STOPPED, reason="STOP says: rank 3 got SIGBUS, so look at its node"), "stopped"),
        (replace(STOPPED, reason="run.stop_after_step is 5"), "stopped"),
        (replace(STOPPED, warned=True, standing=Standing("COMPLETING")), "stopped"),
        (replace(CRASHED, standing=Standing("COMPLETING", preempted=True)), "stopped"),
        (replace(STOPPED, warned=True, state="finished", reason=None), "finished"),
        (replace(STOPPED, state=None, reason=None, progressed=False), "finished"),
        (
            replace(CRASHED, failures=("n1: task 0: Killed", "n2: task 1: Exited with exit code 2"), warned=True),
            "failed",
        ),
    ],
)
def test_which_endings_requeue(ending, state):
    assert judge(TICKET, ending, retries=1).state == state


def states_after(endings, retries):
    tickets = [TICKET]
    for ending in endings:
        tickets.append(judge(tickets[-1], ending, retries))
    return [ticket.state for ticket in tickets[1:]]


def test_time_limits_and_preemptions_use_up_no_retries():
    preempted = Ending(("n1: task 0: Terminated",), None, None, False, False, Standing("RUNNING", preempted=True))
    signalled = replace(CRASHED, failures=("n1: task 0: Exited with exit code 138", *CRASHED.failures))
    endings = [replace(STOPPED, warned=True), preempted, preempted, signalled] * 10 + [CRASHED] * 2
    assert states_after(endings, retries=1) == ["queued"] * 41 + ["failed"]


def test_only_starts_in_a_row_count_as_no_progress():
    idle, too_short = replace(CRASHED, progressed=False), replace(STOPPED, warned=True, progressed=False)
    assert states_after([idle, CRASHED, idle, too_short], retries=9) == ["queued"] * 3 + ["failed"]


def test_status_follows_a_run_through_its_life(tiny, pretrain):
    config, seen = tiny("run", "run.stop_after_step=5"), []

    def look(_run=None):
        seen.append(json.loads(pretrain("status", config.run.dir, "--json")))

    rows = train(config, callbacks=[At(3, look)])
    text = pretrain("status", config.run.dir)
    with pytest.raises(ZeroDivisionError):
        train(tiny("run"), callbacks=[At(7, lambda _: 1 / 0)])
    look()
    train(tiny("run"))
    look()
    assert [(facts["state"], facts["step"]) for facts in seen] == [("running", 2), ("failed", 6), ("finished", 8)]
    assert "division by zero" in seen[1]["reason"]
    lines = {line[:12].strip(): line[12:] for line in text.splitlines()}
    assert lines["State"] == "stopped: run.stop_after_step is 5"
    assert (lines["Step"], lines["Loss"]) == ("5 of 8", f"{rows[-1]['train/loss']:.4f}")
    assert lines["Checkpoint"].endswith("step-00000005")
    assert lines["Time left"].endswith("of training")


@pytest.mark.parametrize(("age", "state"), [(0, "running"), (600, "failed")])
def test_a_job_on_another_host_is_judged_by_its_heartbeat(tmp_path, pretrain, age, state):
    folder = RunFolder(tmp_path)
    folder.update_status(state="running")
    folder.lease.mkdir()
    (owner := folder.lease / "owner.json").write_text(json.dumps({"host": "elsewhere"}))
    os.utime(owner, (time.time() - age,) * 2)
    assert json.loads(pretrain("status", tmp_path, "--json"))["state"] == state


@pytest.mark.parametrize(
    ("answer", "line"),
    [
        ("echo PENDING N/A Priority", "queued: waiting on Priority"),
        ("echo RUNNING N/A None", "running: starting"),
        ("echo CANCELLED N/A None", "stopped: the job was cancelled"),
        ("echo CANCELLED N/A DependencyNeverSatisfied", "failed: tokenizing failed"),
        ("echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1", "failed: the job ended before"),
        ("echo 'Unable to contact slurm controller' >&2; exit 1", "may be out of date"),
    ],
)
def test_status_answers_before_the_ranks_have_started_and_without_torch(tmp_path, answer, line):
    TICKET.write(tmp_path)
    env = os.environ | {"PATH": f"{script(tmp_path / 'bin/squeue', answer).parent}:{os.environ['PATH']}"}
    command = [sys.executable, "-X", "importtime", "-m", "framework", "status", tmp_path]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, check=True)
    assert line in done.stdout + done.stderr
    assert " torch\n" not in done.stderr


def test_status_of_a_folder_that_is_no_run(tmp_path, pretrain):
    assert "is not a run's folder" in pretrain("status", tmp_path, status=2)
