"""Reading a launcher's environment variables, and refusing launches that are not one job."""

import os

import pytest

from framework.distributed.environment import Launch, read_launch
from framework.system.errors import UserError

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
        (f"{SRUN} {TORCHRUN} WORLD_SIZE=8", Launch("torchrun", 1, 8, 1, "a", 9, 2)),
        (f"{SRUN} MPI_LOCALRANKID=0 PMI_RANK=2 PMI_SIZE=6 MASTER_ADDR=a", Launch("mpiexec", 2, 6, 0, "a", 9)),
        (f"{SRUN} SLURM_PTY_PORT=1", Launch()),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", Launch()),
    ],
)
def test_a_process_reads_its_rank_from_each_launchers_variables(launch, variables, expected):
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
def test_a_launch_that_is_not_one_job_is_refused(launch, variables, message):
    with pytest.raises(UserError, match=message):
        launch(variables)
