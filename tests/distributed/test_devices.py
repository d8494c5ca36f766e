"""Nodes without their GPUs, and the device of a rank that mpirun did not start itself."""

import os
import socket

import pytest
from ranks import Ranks, on_ranks
from runs import assert_close, metrics, train

from framework import RunError, Trainer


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


def test_ranks_that_one_task_of_mpirun_starts_train_under_zero(tiny):
    config = tiny("run", "train.deepspeed=zero2", "train.duration=2")

    def work():
        os.environ.update(OMPI_COMM_WORLD_LOCAL_RANK="0", OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="1")
        Trainer(config).train()

    on_ranks(2, work)
    assert_close(metrics(config), train(tiny("alone", "train.duration=2")))
