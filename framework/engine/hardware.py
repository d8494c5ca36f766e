"""The devices that a run computes on: what they hold, how fast they are, and their settings for a job."""

import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import psutil
import torch

from framework.config.train import TrainConfig
from framework.distributed.world import World
from framework.engine.matmuls import fast_matmuls
from framework.system.errors import UserError
from framework.system.logs import counted

log = logging.getLogger(__name__)


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
USABLE_SHARE = 0.85
"""The share of a GPU's memory that a plan may use. CUDA, NCCL, fragmentation and the estimate's error take the rest."""


@dataclass(frozen=True)
class Gpu:
    gibibytes: float
    teraflops: float
    """The maker's dense peak in half precision, with fp32 accumulation."""
    memory: float
    link: float
    """The GB/s of its memory, and of its links to the node's other GPUs in one direction."""
    bf16: bool = True


# A device is the entry with the most words, among those whose every word is in its name.
GPUS = {
    "V100": Gpu(16, 125, 900, 150, bf16=False),
    "V100-32GB": Gpu(32, 125, 900, 150, bf16=False),
    "T4": Gpu(15, 65, 320, 16, bf16=False),
    "A100": Gpu(39.5, 312, 1555, 300),
    "A100-80GB": Gpu(79, 312, 2039, 300),
    "A40": Gpu(44.5, 150, 696, 32),
    "L4": Gpu(22, 121, 300, 32),
    "L40S": Gpu(44.5, 362, 864, 32),
    "RTX-3090": Gpu(23.5, 71, 936, 32),
    "RTX-4090": Gpu(23.5, 165, 1008, 32),
    "H100": Gpu(79, 989, 3350, 450),
    "H100-PCIe": Gpu(79, 756, 2000, 64),
    "H100-NVL": Gpu(93, 835, 3900, 64),
    "H200": Gpu(139, 989, 4800, 450),
    "H200-NVL": Gpu(139, 835, 4800, 64),
    "B200": Gpu(178, 2250, 8000, 900),
    "MI300X": Gpu(191, 1307, 5300, 448),
}


def known_gpu(name: str) -> Gpu | None:
    words = set(name.upper().replace("-", " ").split())
    matches = [key for key in GPUS if set(key.upper().split("-")) <= words]
    return GPUS[max(matches, key=len)] if matches else None


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The maker's figure where we know it, and else the FLOP/s of a matmul, which a process measures once."""
    gpu = known_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return gpu.teraflops * 1e12 if gpu and dtype != torch.float32 else _measured(device, dtype, torch.get_num_threads())


@cache
def _measured(device: torch.device, dtype: torch.dtype, _threads: int) -> float:
    return matmul_flops(device, dtype)


def matmul_flops(device: torch.device, dtype: torch.dtype, seconds: float = 0.05) -> float:
    side = 4096 if device.type == "cuda" else 512
    matrix = torch.full((side, side), 1 / side, device=device, dtype=dtype)
    times: list[float] = []
    with fast_matmuls(device) if device.type == "cpu" else nullcontext():
        while sum(times[1:]) < seconds:
            with Stopwatch(device) as watch:
                torch.mm(matrix, matrix.T)
            times.append(watch.seconds)
    return 2 * side**3 / min(times)


class Stopwatch:
    """Times the work that is given to a device within it. Only reading `seconds` waits for that work."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"

    def __enter__(self) -> Self:
        self._start = self._now()
        return self

    def __exit__(self, *_: object) -> None:
        self._end = self._now()

    def _now(self) -> Any:
        return (
            torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
            if self._on_gpu
            else time.perf_counter()
        )

    @property
    def seconds(self) -> float:
        if not self._on_gpu:
            return self._end - self._start
        if not self._end.query():
            self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000


def usable_memory(device: torch.device, ranks_on_host: int) -> int:
    """The bytes that one rank may plan with. It ignores what is free just now, so that a choice repeats."""
    if device.type == "cuda":
        return int(USABLE_SHARE * torch.cuda.get_device_properties(device).total_memory)
    return host_memory() // 2 // ranks_on_host


def host_memory() -> int:
    """The machine's memory, or less if a container or a scheduler limits this process's group or one above it."""
    limits, root = [psutil.virtual_memory().total], Path("/sys/fs/cgroup")
    with suppress(OSError):
        group = root / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # No such file, or "max", means no limit.
                limits.append(int((folder / "memory.max").read_text()))
    return min(limits)


@contextmanager
def host_threads_for_offload(world: World) -> Iterator[None]:
    """Give each rank its share of the cores for the optimizer. This is a collective call.

    Otherwise each would take them all, or only one, since torchrun sets OMP_NUM_THREADS to 1 where it is not set.
    """
    cores = world.hosts[world.rank], sorted(os.sched_getaffinity(0))
    sharing, before = world.all_gather(cores).count(cores), torch.get_num_threads()
    if os.environ.get("OMP_NUM_THREADS", "1") == "1":
        torch.set_num_threads(max(1, len(cores[1]) // sharing))
    log.info("The optimizer runs on %s of the host for each rank", counted(torch.get_num_threads(), "thread"))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def compute_settings(config: TrainConfig, device: torch.device, ranks_on_host: int) -> Iterator[None]:
    """Set the threads, the matmuls' kernels and determinism for a job, and restore them after it."""
    os.environ.setdefault("DS_ACCELERATOR", device.type)  # DeepSpeed reads it when it is first imported.
    with ExitStack() as undo:
        if device.type == "cpu" and ranks_on_host > 1 and "OMP_NUM_THREADS" not in os.environ:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, torch.get_num_threads() // ranks_on_host))
        if device.type == "cuda":
            _use_expandable_segments()
        undo.enter_context(fast_matmuls(device, tf32=config.tf32))
        # On CPU the deterministic kernels cost next to nothing, and experts' scattered sums need them.
        if (config.deterministic or device.type == "cpu") and not torch.are_deterministic_algorithms_enabled():
            os.environ["FLASH_ATTENTION_DETERMINISTIC"] = "1"
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True, warn_only=not config.deterministic)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        yield


def _use_expandable_segments() -> None:
    """Freed blocks of any size then serve the next request, so that torch reserves little more than it allocates."""
    if not any(os.environ.get(f"PYTORCH_{kind}ALLOC_CONF") for kind in ("", "CUDA_", "HIP_")):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


_GPUS_ON_A_NODE = 8


@dataclass(frozen=True)
class Hardware:
    name: str
    device: str
    ranks: int
    ranks_on_host: int
    capacity: float
    """The bytes that one rank may plan with."""
    bf16: bool = False
    """Whether the device is a GPU that has bf16."""
    gpu: Gpu | None = None
    """The published figures of a GPU that this machine need not have."""

    @classmethod
    def of_job(cls, world: World) -> Self:
        """A live job's hardware, by a collective call. The rank with the least memory decides for all."""
        capacity = min(world.all_gather(usable_memory(world.device, world.local_size)))
        return cls._of_device(world.device, world.size, world.local_size, capacity)

    @classmethod
    def of_this_machine(cls, ranks: int | None) -> Self:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        ranks = ranks or max(1, torch.cuda.device_count())
        on_host = min(ranks, _GPUS_ON_A_NODE) if device.type == "cuda" else ranks
        return cls._of_device(device, ranks, on_host, usable_memory(device, ranks))

    @classmethod
    def _of_device(cls, device: torch.device, ranks: int, on_host: int, capacity: int) -> Self:
        if device.type != "cuda":
            return cls("CPU", device.type, ranks, on_host, capacity)
        bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return cls(torch.cuda.get_device_name(device), "cuda", ranks, on_host, capacity, bf16)

    @classmethod
    def of_gpu_type(cls, name: str, ranks: int) -> Self:
        if not (gpu := known_gpu(name)):
            raise UserError(f"--gpu-type: '{name}' is not known. Choose the nearest of: {', '.join(GPUS)}.")
        capacity = int(USABLE_SHARE * gpu.gibibytes * 2**30)
        return cls(name, "cuda", ranks, min(ranks, _GPUS_ON_A_NODE), capacity, gpu.bf16, gpu)

    @classmethod
    def of_unknown_nodes(cls, nodes: int, ranks_per_node: int) -> Self:
        """A login node cannot see the devices, so nothing may be refused for their kind or their memory."""
        return cls("unknown", "cpu", nodes * ranks_per_node, ranks_per_node, math.inf)

    def peak_flops(self, precision: str) -> float:
        """The FLOP/s of all ranks together. Ranks on CPU share the cores that the measurement has."""
        if self.gpu:
            return self.ranks * self.gpu.teraflops * 1e12
        return peak_flops(torch.device(self.device), DTYPES[precision]) * (self.ranks if self.device == "cuda" else 1)
