"""What `pretrain status` reports about a run."""

import errno
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commands import figures, pretrain, refusal
from lab import script
from runs import At, train

from framework import RunError
from framework.cluster.status import JobRecord
from framework.system import lease
from framework.system.run_folder import RunFolder


def test_status_follows_a_run_from_its_start_to_its_end(tiny):
    config, seen = tiny("run", "run.stop_after_step=5"), []

    def look(_run=None):
        seen.append(figures("status", config.run.dir))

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
def test_a_job_on_another_host_is_judged_by_its_heartbeat(tmp_path, monkeypatch, age, state):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    folder = RunFolder(tmp_path)
    folder.update_status(state="running")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "elsewhere")
        with lease.hold(folder.lease):
            record = folder.lease.read_bytes()
    folder.lease.write_bytes(record)
    os.utime(folder.lease, (time.time() - age,) * 2)
    assert figures("status", tmp_path)["state"] == state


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
def test_status_answers_before_the_ranks_have_started_and_without_torch(tmp_path, fake_bin, answer, line):
    JobRecord("slurm", "7").write(RunFolder(tmp_path))
    script(fake_bin / "squeue", answer)
    command = [sys.executable, "-X", "importtime", "-m", "framework", "status", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert line in done.stdout + done.stderr
    assert " torch\n" not in done.stderr


def test_a_folder_without_a_run_is_refused(tmp_path):
    assert "is not a run's folder" in refusal("status", tmp_path)


def test_the_loss_after_a_stop_is_that_of_the_last_steps(tiny):
    every_step = train(tiny("each", "run.stop_after_step=7"))
    train(config := tiny("run", "run.stop_after_step=7", "log.every=6"))
    assert figures("status", config.run.dir)["loss"] == pytest.approx(every_step[-1]["train/loss"])


@pytest.mark.parametrize(("number", "advice"), [(errno.ENOSPC, "Make room"), (errno.EROFS, "Mount the disk")])
def test_a_disk_that_takes_no_new_file_is_the_cause_that_status_gives(tiny, monkeypatch, number, advice):
    real = Path.open

    def opener(path, mode="r", *arguments, **options):
        if mode[0] in "wx" and path.is_relative_to(config.run.dir):
            raise OSError(number, os.strerror(number), str(path))
        return real(path, mode, *arguments, **options)

    with monkeypatch.context() as disk, pytest.raises(RunError, match=advice):
        train(config := tiny(), callbacks=[At(2, lambda _: disk.setattr(Path, "open", opener))])
    facts = figures("status", config.run.dir)
    assert facts["state"] == "failed" and os.strerror(number) in facts["reason"]


def test_a_run_whose_description_is_deleted_says_so_and_its_next_start_mends_that(tiny):
    with pytest.raises(RunError, match="model is gone or damaged"):
        train(config := tiny(), callbacks=[At(2, lambda run: shutil.rmtree(run.folder.model))])
    assert "model is gone or damaged" in figures("status", config.run.dir)["reason"]
    train(config)
    assert (config.run.dir / "final/tokenizer.json").exists()
