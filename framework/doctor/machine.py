"""A node's software and limits."""

import platform
import resource
from collections.abc import Iterator
from importlib import metadata

import torch

from framework.distributed.world import World
from framework.doctor.findings import Finding, odd_ones_out, reported
from framework.engine.hardware import host_memory
from framework.system.formatting import size

_PACKAGES = ("pretrain-framework", "torch", "transformers", "tokenizers", "accelerate", "deepspeed", "peft", "numpy")


def versions(device: torch.device) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        found[name] = next((each.version for each in metadata.distributions(name=name)), "not installed")
    if device.type == "cuda":
        found["CUDA"] = str(torch.version.cuda or torch.version.hip)
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def limits() -> dict[str, int | None]:
    """None stands for no limit. The memory is the whole node's."""
    kinds = {
        "open_files": resource.RLIMIT_NOFILE,
        "locked_memory": resource.RLIMIT_MEMLOCK,
        "address_space": resource.RLIMIT_AS,
    }
    found = {name: resource.getrlimit(kind)[0] for name, kind in kinds.items()}
    return {name: None if limit < 0 else limit for name, limit in found.items()} | {"host_memory": host_memory()}


def check_versions(of_ranks: list[dict[str, str]]) -> Iterator[Finding]:
    for name in of_ranks[0]:
        yield from odd_ones_out("versions", name, [each.get(name) for each in of_ranks])


def check_limits(world: World, needed: int | None) -> Iterator[Finding]:
    """`needed` is the estimate of a node's host memory. Joining the ranks has checked the limit on open files."""
    own, on_gpu = limits(), world.device.type == "cuda"
    memory = locked = space = None
    if needed and (available := host_memory()) < needed:
        memory = f"The node gives the job {size(available)} of memory, and it may need {size(needed)}."
    if on_gpu and len(set(world.hosts)) > 1 and own["locked_memory"] is not None:
        locked = f"Locked memory is limited to {size(own['locked_memory'])}. InfiniBand needs `ulimit -l unlimited`."
    if own["address_space"] is not None:
        space = f"The address space is limited to {size(own['address_space'])}, which CUDA and mapped files outgrow."
    for message in (memory, locked, space):
        yield from reported("limits", world.all_gather(message), is_problem=False)
