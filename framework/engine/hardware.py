"""The devices that a plan is for."""

from dataclasses import dataclass
from typing import Self

import torch

from framework.engine.devices import DTYPES, GPUS, USABLE_SHARE, Gpu, known_gpu, peak_flops, usable_memory
from framework.engine.layout import choose_precision
from framework.errors import UserError

_GPUS_ON_A_NODE = 8


@dataclass(frozen=True)
class Hardware:
    name: str
    device: str
    ranks: int
    capacity: int
    """The bytes that one rank may plan with."""
    precision: str
    """What `train.precision: auto` comes to."""
    gpu: Gpu | None = None
    """None stands for this machine."""

    @classmethod
    def of(cls, ranks: int | None, gpu_type: str | None) -> Self:
        if gpu_type is not None:
            if not (gpu := known_gpu(gpu_type)):
                raise UserError(f"--gpu-type: '{gpu_type}' is not known. Choose the nearest of: {', '.join(GPUS)}.")
            capacity = int(USABLE_SHARE * gpu.gibibytes * 2**30)
            return cls(gpu_type, "cuda", ranks or 1, capacity, "bf16" if gpu.bf16 else "fp16", gpu)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        ranks = ranks or max(1, torch.cuda.device_count())
        return cls(name, device.type, ranks, usable_memory(device, ranks), choose_precision("auto", device))

    @property
    def ranks_on_host(self) -> int:
        return self.ranks if self.device == "cpu" else min(self.ranks, _GPUS_ON_A_NODE)

    def peak_flops(self, precision: str) -> float:
        """Of all ranks together. Ranks on CPU share the cores that the measurement has."""
        if self.gpu:
            return self.ranks * self.gpu.teraflops * 1e12
        return peak_flops(torch.device(self.device), DTYPES[precision]) * (self.ranks if self.device == "cuda" else 1)
