"""Reading a launcher's environment, and refusing launches that are not one job."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from lab import until

from framework.cluster.environment import Launch, read_launch
from framework.cluster.meeting import Arrival, absent, meet
from framework.errors import UserError

SRUN = "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_JOB_ID=5 SLURM_STEP_ID=0 MASTER_PORT=9"
TORCHRUN = "TORCHELASTIC_RUN_ID=x RANK=1 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=9"


@pytest.fixture
def launch(monkeypatch, tmp_path):
    def read(variables):
        monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
        try:
            return read_launch(tmp_path)
        finally:
            monkeypatch.undo()

    return read


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (f"{SRUN} SLURM_STEP_NODELIST=gpu-[007-009,12],cpu1", Launch("srun", 3, 4, 1, "gpu-007", 9)),
        (f"{SRUN} SLURM_STEP_NODELIST=r[1-2]n[03,05]", Launch("srun", 3, 4, 1, "r1n03", 9)),
        (f"{SRUN} {TORCHRUN} WORLD_SIZE=8", Launch("torchrun", 1, 8, 1, "a", 9)),
        (f"{SRUN} MPI_LOCALRANKID=0 PMI_RANK=2 PMI_SIZE=6 MASTER_ADDR=a", Launch("mpiexec", 2, 6, 0, "a", 9)),
        (f"{SRUN} SLURM_PTY_PORT=1", Launch()),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", Launch()),
    ],
)
def test_a_process_finds_its_place(launch, variables, expected):
    assert launch(variables) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (f"{SRUN} {TORCHRUN} WORLD_SIZE=2", "srun started 4 copies of torchrun"),
        ("OMPI_COMM_WORLD_SIZE=2 LOCAL_SIZE=8 RANK=0 WORLD_SIZE=8", "mpirun started 2 copies of deepspeed"),
        ("MASTER_ADDR=a ACCELERATE_MIXED_PRECISION=no", "starts each as a run of its own"),
        ("WORLD_SIZE=2", "nothing says which rank"),
        ("PMI_SIZE=2", "nothing says which rank"),
        ("RANK=2 WORLD_SIZE=2", "counted from 0"),
        ("RANK=one WORLD_SIZE=2", "RANK must be a number"),
    ],
)
def test_independent_copies_are_refused(launch, variables, message):
    with pytest.raises(UserError, match=message):
        launch(variables)


@pytest.mark.parametrize(
    ("second", "message"), [((1, 3), "as part of [23] ranks, but .* as part of [23]"), ((1, 4), "Rank 1 was started")]
)
def test_ranks_that_disagree_fail_at_the_meeting_instead_of_waiting(second, message):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    places = [(0, 2), second] if second[1] == 3 else [(0, 4), (1, 4), second]
    with ThreadPoolExecutor() as pool:
        meetings = [pool.submit(meet, Launch("test", rank, size, 0, "127.0.0.1", port)) for rank, size in places]
        for meeting in meetings:
            with pytest.raises(UserError, match=message):
                meeting.result(timeout=120)


def test_a_loopback_address_is_an_error_only_between_hosts():
    assert absent([Arrival(0, 4, "a", True), Arrival(2, 4, "a", True)]) == [1, 3]
    with pytest.raises(UserError, match=r"a would offer .* GLOO_SOCKET_IFNAME"):
        absent([Arrival(0, 2, "a", True), Arrival(1, 2, "b", False)])


def test_nproc_under_a_launcher_of_ranks_is_refused(pretrain, monkeypatch):
    for pair in f"{TORCHRUN} RANK=0 LOCAL_RANK=0 WORLD_SIZE=2".split():
        monkeypatch.setenv(*pair.split("="))
    assert "torchrun starts the ranks already" in pretrain("run", "--nproc=2", status=2)


def test_a_node_numbers_its_ranks_and_passes_signals_on(tmp_path):
    rank = ["bash", "-c", 'touch "$RANK-of-$WORLD_SIZE-local-$LOCAL_RANK-at-$MASTER_ADDR"; exec sleep 999']
    code = f"from framework.cluster.spawn import Launch, spawn; exit(spawn({rank}, 2, Launch('srun', 2, 3, 0, 'a', 9)))"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as node:
        try:
            until(lambda: len(list(tmp_path.iterdir())) == 2, "the ranks")
        finally:
            node.terminate()
        assert node.wait(timeout=60) == 128 + signal.SIGTERM
    assert {path.name for path in tmp_path.iterdir()} == {"4-of-6-local-0-at-a", "5-of-6-local-1-at-a"}
