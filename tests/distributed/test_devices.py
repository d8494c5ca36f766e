"""Nodes without their GPUs, and launchers and schedulers that say less than they should."""

import os
import socket
import subprocess

import pytest
from lab import script
from ranks import Ranks, on_ranks
from runs import HERE, assert_close, metrics, train

from framework import RunError, Trainer


@pytest.fixture
def job_script(pretrain, tmp_path, corpus):
    def write(*options):
        arguments = HERE / "tiny.yaml", f"run.dir={tmp_path / 'run'}", f"data.sources.0.path={corpus}"
        text = pretrain("submit", *arguments, *options, "--dry-run")
        (tmp_path / "job.sh").write_text(text[text.index("#!") :])
        return tmp_path / "job.sh"

    return write


def test_one_node_without_cuda_ends_all_ranks_at_once_and_is_named(tiny):
    config = tiny()

    def work():
        import torch

        socket.gethostname = lambda: f"node-{os.environ['RANK']}"
        os.environ["GLOO_SOCKET_IFNAME"] = "any"  # They never get as far as to use it.
        if os.environ["RANK"] == "0":
            torch.cuda.is_available, torch.cuda.device_count, torch.cuda.set_device = (lambda: True), (lambda: 1), id
        Trainer(config).train()

    with Ranks(2, work) as ranks:
        failure = ranks.outcome(0, timeout=30)
        assert isinstance(failure, RunError) and "CUDA does not work on node-1" in str(failure)


@pytest.mark.parametrize(("visible", "message"), [(0, "CUDA does not work on"), (1, "shows only 1 of its 2 GPUs")])
@pytest.mark.parametrize("variable", ["SLURM_GPUS_ON_NODE=2", "SLURM_GPUS_PER_NODE=a100:2", "PRETRAIN_GPUS=2"])
def test_a_node_that_lacks_the_gpus_of_its_allocation_fails_with_a_status_that_requeues(
    tiny, variable, visible, message
):
    config = tiny()

    def work():
        import torch

        os.environ.update([variable.split("=")], RANK="0", WORLD_SIZE="1", LOCAL_RANK="1")
        torch.cuda.is_available, torch.cuda.device_count = (lambda: visible > 0), (lambda: visible)
        Trainer(config).train()

    with pytest.raises(RunError, match=message):
        on_ranks(1, work)


@pytest.mark.slow
def test_a_job_that_asked_for_gpus_does_not_train_on_cpu(job_script, tmp_path):
    job = job_script("--scheduler=lsf", "--gpus-per-node=1")
    environment = os.environ | {"LSB_MCPU_HOSTS": "localhost 4", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(["bash", job], env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and f"CUDA does not work on {socket.gethostname()}" in done.stderr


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


def test_ranks_that_one_task_of_mpirun_starts_train_under_zero(tiny):
    config = tiny("run", "train.deepspeed=zero2", "train.duration=2")

    def work():
        os.environ.update(OMPI_COMM_WORLD_LOCAL_RANK="0", OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="1")
        Trainer(config).train()

    on_ranks(2, work)
    assert_close(metrics(config), train(tiny("alone", "train.duration=2")))
