"""This process's rank and its job's size, from its launcher's variables."""

import os
import re
import signal
import socket
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import psutil

from framework.system.errors import UserError
from framework.system.files import write_text

LOOPBACK = "127.0.0.1"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
RANK_LAUNCHERS = ("torchrun", "deepspeed", "pretrain run")  # The ranks are their child processes.
_ADDRESS_WAIT_SECONDS = 120
_MPI_LOCAL_RANK = "OMPI_COMM_WORLD_LOCAL_RANK"


@dataclass(frozen=True)
class Launch:
    """This process's place in the job, as its launcher describes it."""

    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    address: str | None = None
    port: int | None = None
    local_size: int | None = None
    """The ranks on this machine, if the launcher says."""

    @property
    def store_address(self) -> str | None:
        """Where the ranks meet. torchrun serves their store itself, at the address that it has given them."""
        return LOOPBACK if self.is_on_one_machine and not uses_agents_store() else self.address

    @property
    def is_on_one_machine(self) -> bool:
        """Whether all ranks share a machine. The address decides last: the first node may be told `localhost`."""
        return self.size == (self.local_size or 1) or (not self.local_size and self.address in (LOOPBACK, "localhost"))

    def variables(self, local_size: int, gpu: int | None = None) -> dict[str, str]:
        """This launch as the variables that torch, Accelerate and DeepSpeed read. They use `LOCAL_RANK` as the GPU."""
        values = {"RANK": self.rank, "WORLD_SIZE": self.size, "LOCAL_RANK": self.local_rank if gpu is None else gpu}
        master = {"MASTER_ADDR": self.address, "MASTER_PORT": self.port} if self.address and self.port else {}
        # Under `mpirun` each task may start several ranks, and DeepSpeed insists that the two agree.
        inherited = {_MPI_LOCAL_RANK: values["LOCAL_RANK"]} if _MPI_LOCAL_RANK in os.environ else {}
        variables = {**values, **master, **inherited, "LOCAL_WORLD_SIZE": local_size}
        return {name: str(value) for name, value in variables.items()}


def read_launch(run_dir: Path) -> Launch:
    """Read the launcher's variables. Under MPI, rank 0 publishes its address in a file in `run_dir`."""
    env = os.environ
    address, port = env.get("MASTER_ADDR"), _number("MASTER_PORT", 0) or None
    if "RANK" in env and "WORLD_SIZE" in env:
        launcher = "torchrun" if "TORCHELASTIC_RUN_ID" in env else "deepspeed" if "LOCAL_SIZE" in env else "environment"
        rank, size, local_rank = _number("RANK"), _number("WORLD_SIZE"), _number("LOCAL_RANK", 0)
        if not 0 <= rank < size:
            raise UserError(f"RANK is {rank} and WORLD_SIZE is {size}. Ranks, and nodes too, are counted from 0.")
        local_size = _number("LOCAL_WORLD_SIZE", _number("LOCAL_SIZE", 0))
        _refuse_copies(launcher, size, local_size)
        return Launch(env.get("PRETRAIN_LAUNCHER", launcher), rank, size, local_rank, address, port, local_size or None)
    if "OMPI_COMM_WORLD_SIZE" in env:
        rank, size, local_rank = (_number(f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK"))
        job, local_size = _port_for(env.get("PMIX_NAMESPACE", "")), _number("OMPI_COMM_WORLD_LOCAL_SIZE")
        if not address:
            address = LOOPBACK if local_size == size else _exchange_address(run_dir / f".meeting-{job}.tmp", rank)
        return Launch("mpirun", rank, size, local_rank, address, port or job, local_size)
    if "MPI_LOCALRANKID" in env:  # MPICH and Intel MPI, which give a job no name to derive a port from.
        rank, size, local_rank = map(_number, ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"))
        return Launch("mpiexec", rank, size, local_rank, address, port, _number("MPI_LOCALNRANKS", 0) or None)
    if _srun_tasks() > 1:
        rank, local_rank = _number("SLURM_PROCID"), _number("SLURM_LOCALID")
        first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
        port = port or _port_for(f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}")
        local_size = _srun_tasks() if _number("SLURM_STEP_NUM_NODES", 0) == 1 else 0
        return Launch("srun", rank, _srun_tasks(), local_rank, address or first_host, port, local_size or None)
    if address and "ACCELERATE_MIXED_PRECISION" in env:
        raise UserError(
            "accelerate launch was asked for several processes, but on CPU it starts each as a run of its own. Use "
            "`pretrain run --nproc N`, or --config_file accelerate_configs/ddp.yaml. "
            "If you set MASTER_ADDR yourself and want one process, unset it."
        )
    for name in ("WORLD_SIZE", "PMI_SIZE"):
        if _number(name, 1) > 1:
            raise UserError(
                f"{name} is {env[name]}, but nothing says which rank this process is. Set RANK, LOCAL_RANK, "
                f"WORLD_SIZE, MASTER_ADDR and MASTER_PORT. For one process, unset {name}."
            )
    return Launch()


def uses_agents_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def rank_of_process() -> int:
    """This process's rank. It is used in error messages, so it never raises."""
    ranks = (os.environ.get(name, "") for name in ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"))
    return int(next(filter(str.isdecimal, ranks), 0))


def allocated_nodes() -> int:
    return _number("SLURM_JOB_NUM_NODES", 1)


def allocated_gpus() -> int:
    """How many GPUs this node should have, according to our job script or else to Slurm's allocation."""
    asked = os.environ.get("SLURM_GPUS_ON_NODE") or os.environ.get("SLURM_GPUS_PER_NODE", "").rpartition(":")[2]
    return _number("PRETRAIN_GPUS", int(asked) if asked.isdecimal() else 0)


def _number(name: str, default: int | None = None) -> int:
    try:
        return int(os.environ.get(name) or str(default))
    except ValueError:
        raise UserError(f"The environment variable {name} must be a number, not {os.environ.get(name)!r}") from None


def _srun_tasks() -> int:
    # A batch script's own shell has SLURM_PROCID too, and an interactive shell is one process whatever the task count.
    # The tasks of an srun in such a shell inherit its port, but Slurm's own daemon has started them.
    is_interactive = "SLURM_PTY_PORT" in os.environ and not psutil.Process(os.getppid()).name().startswith("slurmstepd")
    return 1 if is_interactive else _number("SLURM_STEP_NUM_TASKS", 1)


def _refuse_copies(launcher: str, size: int, local_size: int) -> None:
    """Refuse a launch such as `srun torchrun --standalone`, which starts a separate job on each node."""
    name = "mpirun"
    if not (copies := _number("OMPI_COMM_WORLD_SIZE", 0)):
        name, copies = "srun", _srun_tasks()
    if copies > 1 and size in (1, local_size) and launcher != "environment":
        raise UserError(
            f"{name} started {copies} copies of {launcher}, and each believes that it is the whole job. Tell "
            f"{launcher} the number of nodes and each node's rank, or use `{name} pretrain run --nproc N`."
        )


def _exchange_address(file: Path, rank: int) -> str:
    if rank == 0:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, socket.gethostname())
    deadline = time.monotonic() + _ADDRESS_WAIT_SECONDS
    while not file.exists():
        if time.monotonic() > deadline:
            raise UserError(f"run.dir: rank {rank} cannot see rank 0's file in {file.parent}. All nodes must share it.")
        time.sleep(0.2)
    return file.read_text()


def _port_for(job: str) -> int:
    """A port that is the same on every rank, and below the kernel's ephemeral range."""
    return 20000 + zlib.crc32(job.encode()) % 10000
