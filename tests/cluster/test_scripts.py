"""Job scripts: the examples in launch/, time limits, and nodes that fail to start."""

import os
import runpy
import socket
import subprocess

import pytest
from commands import pretrain
from lab import script
from runs import ROOT, TINY

from framework.cluster.submit import parse_time


def test_the_examples_are_what_the_templates_give():
    written = {path.name: path.read_text() for path in (ROOT / "launch").glob("*.sh")}
    examples = runpy.run_path(str(ROOT / "launch/templates/render.py"))["examples"]
    assert written == examples(), "run: python launch/templates/render.py"


@pytest.mark.parametrize(
    ("text", "seconds"), [("90min", 5400), ("1.5 h", 5400), ("01:30:00", 5400), ("2-00:00:01", 172801)]
)
def test_a_time_limit_is_read_in_each_spelling(text, seconds):
    assert parse_time(text) == seconds


@pytest.mark.parametrize("lines", ["", "# none\n", "a slots=2\nb slots=1\n", "a slots=many\n"])
def test_a_hostfile_must_give_each_host_the_same_slots(tmp_path, fake_bin, lines):
    script(fake_bin / "ssh", "exit 9")
    (tmp_path / "hosts").write_text(lines)
    done = subprocess.run([ROOT / "launch/hostfile.sh", tmp_path / "hosts"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "the same number of slots" in done.stderr


@pytest.fixture
def job_script(tmp_path, corpus):
    def write(*options):
        arguments = TINY, f"run.dir={tmp_path / 'run'}", f"data.sources.0.path={corpus}"
        text = pretrain("submit", *arguments, *options, "--dry-run")
        (tmp_path / "job.sh").write_text(text[text.index("#!") :])
        return tmp_path / "job.sh"

    return write


@pytest.mark.slow
def test_a_job_that_asked_for_gpus_does_not_train_on_cpu(job_script, tmp_path):
    job = job_script("--scheduler=lsf", "--gpus-per-node=1")
    environment = os.environ | {"LSB_MCPU_HOSTS": "localhost 4", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(["bash", job], env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and f"CUDA does not work on {socket.gethostname()}" in done.stderr


@pytest.mark.parametrize(
    ("scheduler", "directive", "variable"),
    [
        ("slurm", "#SBATCH --array=1-3", "SLURM_ARRAY_TASK_ID"),
        ("pbs", "#PBS -J 1-3", "PBS_ARRAY_INDEX"),
        ("lsf", '#BSUB -J "run-prepare[1-3]"', "LSB_JOBINDEX"),
    ],
)
def test_each_job_of_an_array_prepares_its_own_share(job_script, scheduler, directive, variable):
    _, first, training = (
        job_script(f"--scheduler={scheduler}", "--prepare-jobs=3", "--setup=python=echo")
        .read_text()
        .split("#!/bin/bash\n")
    )
    assert directive in first.splitlines() and "1-3" not in training.partition("set -e")[0]
    done = subprocess.run(
        ["bash", "-c", first], env=os.environ | {variable: "3"}, capture_output=True, text=True, timeout=60
    )
    assert done.stdout.endswith(" --shard 2/3\n")


def test_lsf_is_asked_for_gpus_that_no_other_job_shares(job_script):
    assert '#BSUB -gpu "num=2:j_exclusive=yes"' in job_script("--scheduler=lsf", "--gpus-per-node=2").read_text()


@pytest.mark.parametrize("words", ["pbsdsh: spawn failed on node 1 err 17000", "pbsdsh: error 15010 on spawn"])
def test_a_node_that_pbsdsh_fails_to_start_ends_the_job_at_once(job_script, tmp_path, words):
    job = job_script("--scheduler=pbs", "--nodes=2")
    script(tmp_path / "bin/pbsdsh", f"echo '{words}'")
    (tmp_path / "nodes").write_text("localhost\nother\n")
    environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PBS_NODEFILE": str(tmp_path / "nodes")}
    done = subprocess.run(["timeout", "60", "bash", job], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 1 and words in done.stderr
