"""The devices that a run is laid out for: those of a live job, or those that a plan assumes."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from framework.distributed.world import World
from framework.engine.devices import DTYPES, GPUS, USABLE_SHARE, Gpu, known_gpu, peak_flops, usable_memory
from framework.errors import UserError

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
        """This is a collective call: the rank with the least memory decides for all."""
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
