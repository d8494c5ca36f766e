"""The doctor's checks of each node: its software, its limits, and whether it sees the run's folder and the tokens."""

import os
import platform
import resource
import shutil
import time
import uuid
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from framework.config import Config
from framework.data.catalog import CatalogEntry
from framework.data.demand import Demand
from framework.data.encoder import Encoder, digest
from framework.data.store_files import cache_root
from framework.distributed.world import World
from framework.doctor.findings import Finding, odd_ones_out, reported
from framework.engine.hardware import host_memory
from framework.system.errors import Failure, UserError, first_line
from framework.system.formatting import size
from framework.system.run_folder import RunFolder
from framework.training.job import SHARING_SECONDS

_PACKAGES = ("pretrain-framework", "torch", "transformers", "tokenizers", "accelerate", "deepspeed", "peft", "numpy")
_SAMPLE_TOKENS = 1024
_UNPREPARED = "not prepared"


def versions(device: torch.device) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        found[name] = next((each.version for each in metadata.distributions(name=name)), "not installed")
    if device.type == "cuda":
        found["CUDA"] = str(torch.version.cuda or torch.version.hip)
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def limits() -> dict[str, int | None]:
    """This process's resource limits, with None for no limit, and the node's memory."""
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
    """Warn of low limits. `needed` is a node's estimated memory. `World.join` has checked the limit on open files."""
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


def check_run_folder(config: Config, world: World, checkpoint_bytes: int | None) -> Iterator[Finding]:
    folder = RunFolder(config.run.dir)
    try:
        world.run_on_rank0(folder.refuse_others_files)
    except UserError as error:
        yield Finding("run folder", (0,), str(error))
    yield from (found := list(_check_shared("run folder", folder.path, world)))
    if config.log.dir:
        yield from _check_shared("run folder", config.log.dir, world)
    for inner in world.run_on_rank0(lambda: list(filter(Path.is_file, (folder.checkpoints, folder.exports)))):
        yield Finding("run folder", (0,), f"{inner} is a file, where the run needs a folder.")
    if not found and world.run_on_rank0(folder.checkpoints.is_symlink):
        yield from _check_shared("run folder", folder.checkpoints, world)
    if found:
        return
    free = world.run_on_rank0(lambda: shutil.disk_usage(_nearest(folder.checkpoints)).free)
    if checkpoint_bytes and free < (needed := checkpoint_bytes * ((config.checkpoint.most_kept or 1) + 1)):
        message = f"The disk has {size(free)} free, and the kept checkpoints and a new one take {size(needed)}."
        yield Finding("run folder", (0,), message, is_problem=free < checkpoint_bytes)


def check_tokens(config: Config, tokenizer: Any, demand: Demand, world: World) -> Iterator[Finding]:
    """Check that all ranks read the same tokens. A node may have its own copy, but only of prepared ones."""
    data = config.data
    sources = data.training_sources | data.validation_sources if data.sources else {}
    encoder, own = tokenizer and Encoder(tokenizer), {}
    for name, source in sources.items():
        own[name] = _tokens_of(name, CatalogEntry(source, data, encoder), demand) if encoder else _UNPREPARED
    of_ranks = world.all_gather(own)
    for name in of_ranks[0]:
        answers = [each.get(name) for each in of_ranks]
        unreadable = [answer if answer and answer.startswith("unreadable") else None for answer in answers]
        yield from reported("tokens", [each and f"The token store of {name} is {each}." for each in unreadable])
        readable = [None if failure else answer for answer, failure in zip(answers, unreadable, strict=True)]
        yield from odd_ones_out("tokens", f"The token store of {name}", readable)
    if unprepared := [name for name, answer in of_ranks[0].items() if answer == _UNPREPARED]:
        message = f"The job would begin by tokenizing {', '.join(unprepared)}. Run `pretrain prepare` first."
        yield Finding("tokens", (0,), message, is_problem=False)
        if isinstance(root := cache_root(data), Path):
            yield from _check_shared("tokens", root, world)


def _tokens_of(name: str, entry: CatalogEntry, demand: Demand) -> str:
    """A digest of the store's checksum, and of tokens that are really read from both of its ends."""
    try:
        stock = entry.recall(name if name in entry.data.training_sources else None, demand)
        if not (store := stock and entry.open(stock.lots[-1])):
            return _UNPREPARED
        count = min(_SAMPLE_TOKENS, store.tokens)
        ends = [store.read(start, start + count).tolist() for start in (0, store.tokens - count)]
        return digest(store.checksum, ends)[:12]
    except (Failure, OSError) as error:
        return f"unreadable ({first_line(error)})"


def _check_shared(check: str, path: Path, world: World) -> Iterator[Finding]:
    """Check that all ranks see a file that rank 0 leaves for a moment in `path`, or in its nearest parent."""
    folder = _nearest(path)
    mark = folder / world.run_on_rank0(lambda: f".doctor-{uuid.uuid4().hex}.tmp")

    def write() -> str | None:
        try:
            mark.touch()
        except OSError as error:
            return f"Cannot write in {folder}: {error.strerror}."
        return None

    def look() -> str | None:
        deadline = time.monotonic() + SHARING_SECONDS
        while not os.path.exists(mark):
            if time.monotonic() > deadline:
                return f"{path} is not the folder that rank 0 sees. Put it on a file system that all nodes share."
            time.sleep(0.2)
        return None if os.access(folder, os.W_OK) else f"Cannot write in {folder}."

    if failure := world.run_on_rank0(write):
        yield Finding(check, (0,), failure)
        return
    try:
        messages = world.all_gather(look())
    finally:
        if world.is_rank0:
            mark.unlink()
    yield from reported(check, messages)


def _nearest(path: Path) -> Path:
    """The path, or the first of its parents that exists. That may be a file, or a broken link."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if os.path.lexists(each))
