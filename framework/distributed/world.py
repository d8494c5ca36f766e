"""The ranks of a job: how they join, and the collectives that they use outside the engine."""

import atexit
import ipaddress
import json
import logging
import os
import resource
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, partial
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.distributed as dist

from framework.distributed import messages
from framework.distributed.environment import LOOPBACK, Launch, allocated_gpus, allocated_nodes, uses_agents_store
from framework.system import hub
from framework.system.errors import Failure, RunError, UserError, first_line
from framework.system.logs import counted
from framework.system.threads import in_background

log = logging.getLogger(__name__)
T = TypeVar("T")

_NEVER = timedelta(days=30)
"""The watchdog ends a hung job, so collectives wait as long as tokenizing may take."""
_JOIN_TIMEOUT = timedelta(minutes=30)
_REMINDER_SECONDS = 60
_EXIT_SECONDS = 0.1
_GPU_ADVICE = "Run nvidia-smi there, check that torch is a CUDA build, or exclude the node."
DUMP_KEY = "exception_dump"
"""The key in the ranks' store at which a thread of torch's writes the flight recorder's files, without the GIL."""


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
        totals = torch.tensor(numbers, dtype=torch.float64, device=self.device)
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
            f"CUDA does not work on {socket.gethostname()}, which was asked for {counted(gpus, 'GPU')}. {_GPU_ADVICE} "
            "To train on CPU all the same, set PRETRAIN_GPUS=0."
        )
    return torch.device("cpu")


def _gpu_of(launch: Launch) -> int:
    visible = torch.cuda.device_count()
    if launch.launcher == "srun" and visible == 1:  # Slurm may bind one GPU to each task.
        return 0
    if visible <= launch.local_rank < (gpus := allocated_gpus()):
        raise RunError(f"{socket.gethostname()} shows only {visible} of its {gpus} GPUs. {_GPU_ADVICE}")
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


class RankInfo(NamedTuple):
    """What a rank registers at the rendezvous."""

    rank: int
    size: int
    host: str
    on_loopback: bool
    """Whether gloo would offer its peers an address that only this host can reach."""
    on_gpu: bool = False


def rendezvous(launch: Launch, on_gpu: bool = False) -> dist.Store:
    """Wait until every rank has registered, and return the store that they share.

    torch's own rendezvous listens on every interface, and waits in silence if the ranks cannot form one job.
    """
    if not (launch.address and launch.port):
        raise UserError(f"The {launch.size} ranks need MASTER_ADDR and MASTER_PORT, to reach rank 0's host")
    serves = launch.rank == 0 and not uses_agents_store()
    options: dict[str, Any] = {"timeout": _JOIN_TIMEOUT, "wait_for_workers": False, "multi_tenant": True}
    try:
        if serves and launch.is_on_one_machine:
            options["master_listen_fd"] = socket.create_server((LOOPBACK, launch.port)).detach()
        server = dist.TCPStore(str(launch.store_address), launch.port, is_master=serves, **options)
        if launch.rank == 0:  # torchrun's store outlasts an attempt that hung.
            server.delete_key(DUMP_KEY)
        store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", server)
        _register_and_wait(store, RankInfo(launch.rank, launch.size, socket.gethostname(), _on_loopback(), on_gpu))
    except (dist.DistError, OSError) as error:
        place = f"{launch.address}, port {launch.port}"
        raise RunError(f"The rendezvous of {launch.size} ranks at {place} failed: {first_line(error)}") from None
    return store


def _register_and_wait(store: dist.Store, me: RankInfo) -> None:
    store.append("ranks", json.dumps(me) + "\n")  # type: ignore[attr-defined]
    started, reminders = time.monotonic(), 0
    while missing := missing_ranks([RankInfo(*json.loads(line)) for line in store.get("ranks").splitlines()]):
        waited = time.monotonic() - started
        ranks = f"rank {', '.join(map(str, missing[:16]))}{' and more' if len(missing) > 16 else ''}"
        if waited > _JOIN_TIMEOUT.total_seconds():
            raise TimeoutError(f"{ranks} did not join")
        if waited // _REMINDER_SECONDS > reminders:
            reminders += 1
            log.warning("Still waiting for %s of the %d", ranks, me.size)
        time.sleep(0.02 + me.size / 500)  # Each poll transfers the whole list.


def missing_ranks(ranks: Sequence[RankInfo]) -> list[int]:
    """The ranks that have not registered yet. Raises if those that have cannot form one job."""
    first, hosts = ranks[0], dict[int, str]()
    several_hosts = any(info.host != first.host for info in ranks)
    cpu_hosts = sorted({info.host for info in ranks if not info.on_gpu})
    if cpu_hosts and any(info.on_gpu for info in ranks):
        raise RunError(f"CUDA does not work on {', '.join(cpu_hosts)}, while other ranks have a GPU. {_GPU_ADVICE}")
    for rank, size, host, on_loopback, _ in ranks:
        if size != first.size:
            raise UserError(
                f"{first.host} was started as part of {first.size} ranks, but {host} as part of {size}. "
                "Give every node the same number of nodes, and of ranks on a node."
            )
        if rank in hosts:
            raise UserError(f"Rank {rank} was started on {hosts[rank]} and on {host}. Give each node its own rank.")
        if on_loopback and several_hosts:
            raise UserError(
                f"{host} would offer the other nodes its loopback address, which they cannot reach. Set "
                "GLOO_SOCKET_IFNAME to the interface between the nodes, such as eth0 (`ip -br address` lists them)."
            )
        hosts[rank] = host
    return [rank for rank in range(first.size) if rank not in hosts]


def _on_loopback() -> bool:
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        return interface == "lo"
    try:
        address = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0]
    except socket.gaierror:  # gloo then falls back to loopback.
        return True
    return ipaddress.ip_address(address).is_loopback
