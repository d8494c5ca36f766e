"""The ranks of a job: how they join, and the collectives that they use outside the engine."""

import atexit
import os
import resource
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, partial
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from framework.distributed import messages
from framework.distributed.environment import Launch, allocated_gpus, allocated_nodes
from framework.distributed.rendezvous import GPU_ADVICE, rendezvous
from framework.system import hub
from framework.system.errors import Failure, RunError, UserError, first_line
from framework.system.logs import counted
from framework.system.threads import in_background

T = TypeVar("T")

_NEVER = timedelta(days=30)
"""The watchdog ends a hung job, so collectives wait as long as tokenizing may take."""
_EXIT_SECONDS = 0.1


@dataclass(frozen=True)
class World:
    """All processes of the job, as one of them sees it. Its methods that communicate are collective calls."""

    launch: Launch
    device: torch.device
    hosts: tuple[str, ...] = ()
    """The host of each rank."""
    channel: str = "control"
    """The name of the gloo group to use. Each thread that communicates needs one of its own."""

    @classmethod
    def join(cls, launch: Launch, device: torch.device | None = None) -> Self:
        """Join the other ranks. `device` is that of a user's own Accelerator."""
        device = device or _device_of(launch)
        if device.type == "cuda":
            device = torch.device("cuda", device.index or 0)
            torch.cuda.set_device(device)
        else:
            device = torch.device(device.type)  # Accelerate says cpu:0, and moving a tensor there copies it.
        if dist.is_initialized():
            launch = replace(launch, rank=dist.get_rank(), size=dist.get_world_size())
        world = cls(launch, device)
        if launch.size > 1:
            allow_sockets(launch.size)
        if launch.launcher:
            world.connect()
        return replace(world, hosts=tuple(world.all_gather(socket.gethostname())))

    def connect(self) -> None:
        """Have Accelerate start the training process group, which then lasts as long as the process."""
        if dist.is_initialized():
            return
        from accelerate import PartialState
        from accelerate.utils import patch_environment

        launch, on_gpu = self.launch, self.device.type == "cuda"
        if launch.is_on_one_machine and sys.platform == "linux":
            os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        store = rendezvous(launch, on_gpu) if self.size > 1 else dist.HashStore()
        # DeepSpeed makes groups of its own, which take their timeouts from these.
        dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = _NEVER
        group = {"store": store, "rank": self.rank, "world_size": self.size, "timeout": _NEVER}
        PartialState._reset_state()  # One that was made without a group would never start one.
        with patch_environment(
            **launch.variables(launch.local_size or 1, self.device.index),  # It knows neither srun's nor MPICH's.
            ACCELERATE_USE_DEEPSPEED=False,  # The engine starts DeepSpeed, and chooses FSDP2's backends.
            ACCELERATE_USE_FSDP=False,
            OMP_NUM_THREADS=torch.get_num_threads(),
        ):
            PartialState(cpu=not on_gpu, backend="nccl" if on_gpu else "gloo", **group)

    @property
    def rank(self) -> int:
        return self.launch.rank

    @property
    def size(self) -> int:
        return self.launch.size

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    @property
    def node(self) -> int:
        """The index of this rank's host."""
        return list(dict.fromkeys(self.hosts)).index(self.hosts[self.rank])

    @property
    def local_size(self) -> int:
        return self.hosts.count(self.hosts[self.rank])

    @property
    def is_first_on_host(self) -> bool:
        return self.hosts.index(self.hosts[self.rank]) == self.rank

    def for_thread(self, channel: str) -> Self:
        """The same ranks, for use in another thread. Every rank must call this at the same point."""
        if self.size > 1:
            _group(channel)
        return replace(self, channel=channel)

    def all_reduce_sum(self, *values: float | torch.Tensor) -> list[float]:
        """The sum of each value over all ranks. It uses the training group, so only the main thread may call it."""
        numbers = [float(value) for value in values]
        if self.size == 1:
            return numbers
        totals = torch.tensor(numbers, dtype=torch.float64, pin_memory=self.device.type == "cuda")
        totals = totals.to(self.device, non_blocking=True)  # The host waits only for the result.
        dist.all_reduce(totals)
        return totals.tolist()

    def all_gather(self, value: T) -> list[T]:
        return messages.all_gather(value, _group(self.channel)) if self.size > 1 else [value]

    def first_of(self, value: T | None) -> T | None:
        """The value of the lowest rank that has one."""
        if self.size == 1:
            return value or None
        if not (remaining := self.all_reduce_max(self.size - self.rank if value else 0)):
            return None
        return self._broadcast(value, self.size - remaining)

    def _broadcast(self, value: T, source: int) -> T:
        return messages.broadcast(value, source, _group(self.channel)) if self.size > 1 else value

    def all_reduce_max(self, value: int) -> int:
        values = torch.tensor([value])
        dist.all_reduce(values, dist.ReduceOp.MAX, group=_group(self.channel))
        return int(values)

    def run_on_all(self, work: Callable[[], T]) -> T:
        """Do work that makes no collective call. If it fails on one rank, it fails on all."""
        try:
            result = work()
        except Exception as error:
            summary = RunError(f"Rank {self.rank} failed with {type(error).__name__}: {first_line(error)}")
            self.first_of(error if isinstance(error, Failure) else summary)
            raise
        if failure := self.first_of(None):
            raise failure
        return result

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. All get its result, or its failure."""
        result: Any = self.run_on_all(work if self.is_rank0 else lambda: None)
        return self._broadcast(result, 0)

    def run_rank0_first(self, work: Callable[[], T]) -> T:
        """Every rank does the work, but rank 0 before the others, who then find what it has cached."""
        first: Any = self.run_on_all(work if self.is_rank0 else lambda: None)
        return self.run_on_all(work if not self.is_rank0 else lambda: first)

    def gather_to_rank0(self, value: T) -> list[T]:
        """Every rank's value, on rank 0 alone."""
        return messages.gather_to_rank0(value, _group(self.channel)) if self.size > 1 else [value]

    def has_failed(self, here: bool, patience: float) -> bool:
        """Whether some work has failed on any rank. That work may have made collective calls.

        The other ranks may then be stuck in one, so a rank that has failed raises TimeoutError after `patience`.
        """
        if self.size == 1:
            return here
        failures = torch.tensor([int(here)])
        agreed = in_background(lambda: dist.all_reduce(failures, group=_group(self.channel)))
        agreed.result(patience if here else None)
        return bool(failures)

    def describe(self) -> str:
        """The ranks, their hosts and their devices, for the start of the log."""
        names = self.all_gather(self._device_name())
        lines = [f"{counted(self.size, 'rank')}, started by {self.launch.launcher or 'python'}"]
        for host in dict.fromkeys(self.hosts):
            ranks = [rank for rank, other in enumerate(self.hosts) if other == host]
            lines.append(f"  {host}: rank {', '.join(map(str, ranks))} on {names[ranks[0]]}")
        if (idle := allocated_nodes() - len(set(self.hosts))) > 0:
            lines.append(f"  The allocation has {counted(idle, 'more node')}, which this run does not use")
        return "\n".join(lines)

    def _device_name(self) -> str:
        if self.device.type != "cuda":
            return "CPU"
        idle = torch.cuda.device_count() - self.local_size
        return torch.cuda.get_device_name(self.device) + (f", leaving {idle} of its GPUs unused" if idle > 0 else "")


def load_in_turns(world: World, load: Callable[[], T]) -> T:
    """Load a model's files on every rank, while few ranks ask the hub, which limits requests.

    Rank 0 loads, then the first rank of each node, and then the rest. A rank stays offline if its cache by then has all
    of rank 0's files. `load` makes no collective call.
    """
    if not world.run_on_rank0(hub.has_pinned_models):
        return world.run_on_all(load)
    result: Any = world.run_on_all(load if world.is_rank0 else lambda: None)
    files = world.run_on_rank0(hub.cached_model_files)
    own_round = 0 if world.is_rank0 else 1 if world.is_first_on_host else 2
    for later in (1, 2):
        loaded = world.run_on_all(partial(hub.offline_if_cached, files, load) if own_round == later else lambda: None)
        result = loaded if own_round == later else result
    return result


@cache
def _group(channel: str) -> Any:
    if channel == "control":
        # gloo's threads need the GIL to drop their last tensors, and abort the process if Python has shut down by then.
        # `destroy_process_group` would wait for them, but also for any collective that a failed rank has left open.
        atexit.register(time.sleep, _EXIT_SECONDS)
    return dist.new_group(backend="gloo", timeout=_NEVER, group_desc=channel)


def _device_of(launch: Launch) -> torch.device:
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", _gpu_of(launch))
    if gpus := allocated_gpus():
        raise RunError(
            f"CUDA does not work on {socket.gethostname()}, which was asked for {counted(gpus, 'GPU')}. {GPU_ADVICE} "
            "To train on CPU all the same, set PRETRAIN_GPUS=0."
        )
    return torch.device("cpu")


def _gpu_of(launch: Launch) -> int:
    visible = torch.cuda.device_count()
    if launch.launcher == "srun" and visible == 1:  # Slurm may bind one GPU to each task.
        return 0
    if visible <= launch.local_rank < (gpus := allocated_gpus()):
        raise RunError(f"{socket.gethostname()} shows only {visible} of its {gpus} GPUs. {GPU_ADVICE}")
    if launch.local_rank >= visible:
        raise UserError(f"More ranks were started on {socket.gethostname()} than it has GPUs ({visible})")
    return launch.local_rank


def allow_sockets(ranks: int) -> None:
    """Raise this process's soft limit on open files, often 1,024, or refuse a job that exceeds the hard limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 256 + 7 * ranks  # A socket to each peer for the rendezvous, four gloo groups, and the training groups.
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise UserError(
            f"A job of {ranks:,} ranks needs {needed:,} open files in each process, but {socket.gethostname()} allows "
            f"{hard:,}. Raise `ulimit -Hn` there. Slurm passes on the limit of the shell that submits the job."
        )
    wanted = max(needed, 2**16)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
