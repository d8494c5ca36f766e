"""This process's place in the job, from whichever launcher or scheduler started it."""

import os
import re
import socket
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

from framework.errors import UserError
from framework.files import write_text

_NOTICE_SECONDS = 120


@dataclass(frozen=True)
class Launch:
    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    address: str | None = None
    port: int | None = None

    def variables(self, local_size: int, gpu: int | None = None) -> dict[str, str]:
        """The same in the form that torch, Accelerate and DeepSpeed read. They take `LOCAL_RANK` for the GPU."""
        values = {"RANK": self.rank, "WORLD_SIZE": self.size, "LOCAL_RANK": self.local_rank if gpu is None else gpu}
        return {name: str(value) for name, value in (values | {"LOCAL_WORLD_SIZE": local_size}).items()}


def read_launch(run_dir: Path) -> Launch:
    """MPI does not say where rank 0 is, so its ranks find that in `run_dir`."""
    env = os.environ
    address, port = env.get("MASTER_ADDR"), int(env.get("MASTER_PORT", 0)) or None
    if "RANK" in env and "WORLD_SIZE" in env:
        launcher = "torchrun" if "TORCHELASTIC_RUN_ID" in env else "deepspeed" if "LOCAL_SIZE" in env else "environment"
        rank, size, local_rank = int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0))
        return Launch(env.get("PRETRAIN_LAUNCHER", launcher), rank, size, local_rank, address, port)
    if "OMPI_COMM_WORLD_SIZE" in env:
        rank, size, local_rank = (int(env[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_RANK"))
        job, one_host = _port_for(env.get("PMIX_NAMESPACE", "")), int(env["OMPI_COMM_WORLD_LOCAL_SIZE"]) == size
        address = address or ("127.0.0.1" if one_host else _posted_address(run_dir / f".meeting-{job}.tmp", rank))
        return Launch("mpirun", rank, size, local_rank, address, port or job)
    # A batch script's own shell has SLURM_PROCID too, and an interactive one stands for all the step's tasks.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in env:
        rank, size, local_rank = (int(env[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID"))
        first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
        port = port or _port_for(f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}")
        return Launch("srun", rank, size, local_rank, address or first_host, port)
    if address and "ACCELERATE_MIXED_PRECISION" in env:
        raise UserError(
            "accelerate launch was asked for several processes, but on CPU it starts each as a run of its own. "
            "Use --config_file accelerate_configs/ddp.yaml, which also works on CPU. For one process, unset MASTER_ADDR."
        )
    return Launch()


def rank_of_process() -> int:
    return int(next(filter(None, map(os.environ.get, ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"))), 0))


def _posted_address(notice: Path, rank: int) -> str:
    if rank == 0:
        notice.parent.mkdir(parents=True, exist_ok=True)
        write_text(notice, socket.gethostname())
    deadline = time.monotonic() + _NOTICE_SECONDS
    while not notice.exists():
        if time.monotonic() > deadline:
            raise UserError(f"run.dir: rank {rank} sees nothing of rank 0 in {notice.parent}. All nodes must share it.")
        time.sleep(0.2)
    return notice.read_text()


def _port_for(job: str) -> int:
    """The same on every rank, and below the range that the kernel hands out."""
    return 20000 + zlib.crc32(job.encode()) % 10000
