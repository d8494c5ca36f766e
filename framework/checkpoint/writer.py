"""Saving and deleting checkpoints.

Each rank writes its slices into a hidden folder, and rank 0 indexes them and gives the folder its name.
"""

import heapq
import logging
import mmap
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from framework.checkpoint.manifest import MANIFEST, Manifest, name_of, rank_file_name, write_manifest
from framework.checkpoint.tensors import RankIndex, in_file_order, index_of_rank, merge_indexes, write_slices
from framework.distributed.world import World
from framework.engine import TensorShard
from framework.system.errors import RunError
from framework.system.files import exists, fence, publish, remove_folder, spare_others, sync
from framework.system.retry import advice_on_writing, retry
from framework.system.threads import in_background

log = logging.getLogger(__name__)
T = TypeVar("T")

Written = tuple[dict[str, Any], int, RankIndex]
"""A rank's file: its entry in the manifest, its size, and what it holds."""


@dataclass(frozen=True)
class SavedCheckpoint:
    path: Path
    step: int
    bytes: int
    seconds: float


class CheckpointWriter:
    """A save is `snapshot`, which makes training wait, then `commit`, which does not. One is in flight at a time."""

    def __init__(self, world: World, folder: Path, lease_id: str, background: bool) -> None:
        self._world = world.for_thread("checkpoints")
        self._folder, self._lease_id, self._background = folder, lease_id, background
        self._buffers: dict[str, Tensor] = {}
        self._reserving: Future[None] | None = None

    def reserve(self, shards: Iterable[TensorShard]) -> None:
        """Make room for the copy in a thread, while training runs. Fresh memory costs more than the copying does."""
        mine = _share(in_file_order(shards))

        def touch() -> None:
            if self._world.device.type == "cuda":  # Each thread starts on the first GPU.
                torch.cuda.set_device(self._world.device)
            for shard in mine:
                self._buffer_for(shard).view(torch.uint8).numpy()[:: mmap.PAGESIZE] = 0

        self._reserving = in_background(touch)

    def wait_for_room(self) -> None:
        reserving, self._reserving = self._reserving, None
        if reserving:
            reserving.result()

    def _buffer_for(self, shard: TensorShard) -> Tensor:
        found = self._buffers.get(shard.key)  # A callback's tensors may change their sizes.
        if found is None or (found.shape, found.dtype) != (shard.values.shape, shard.values.dtype):
            self._buffers[shard.key] = torch.empty_like(shard.values, device="cpu", pin_memory=shard.values.is_cuda)
        return self._buffers[shard.key]

    def snapshot(self, step: int, shards: Iterable[TensorShard]) -> None:
        """Copy this rank's shards to the host, or else write them at once. After this they may change."""
        self._step, self._start = step, time.perf_counter()
        self._draft = self._folder / f".{name_of(step)}.{self._lease_id}.tmp"
        self._shards = in_file_order(shards)
        mine = _share(self._shards)
        if not self._background:
            self._written = self._write({shard.key: shard.values for shard in mine})
            return
        self.wait_for_room()
        self._copies = {each.key: self._buffer_for(each).copy_(each.values, non_blocking=True) for each in mine}
        self._buffers = dict(self._copies)
        if self._world.device.type == "cuda":
            torch.cuda.synchronize()

    def commit(self, header: Manifest) -> Future[SavedCheckpoint]:
        def work() -> SavedCheckpoint:
            files = self._world.gather_to_rank0(self._write(self._copies) if self._background else self._written)
            return self._world.run_on_rank0(lambda: self._publish(header, files))

        return in_background(work)

    def _write(self, tensors: dict[str, Tensor]) -> Written:
        path = self._draft / rank_file_name(self._world.rank)

        def write() -> Written:
            fence()
            self._draft.mkdir(parents=True, exist_ok=True)
            return write_slices(path, tensors), path.stat().st_size, index_of_rank(self._shards, tensors)

        with self._discarding_on_failure():
            return self._world.run_on_all(lambda: self._retry(write))

    def _publish(self, header: Manifest, written: list[Written]) -> SavedCheckpoint:
        files, sizes, indexes = zip(*written, strict=True)
        content = replace(header, files=list(files), **merge_indexes(self._shards, indexes))
        path = self._folder / name_of(self._step)

        def finish() -> None:
            if exists(self._draft):
                write_manifest(self._draft, content)
                publish_checkpoint(self._draft, path)
            else:  # The attempt before this one failed after its rename.
                sync(path / MANIFEST)
                sync(self._folder)

        with self._discarding_on_failure():
            self._retry(finish)
        return SavedCheckpoint(path, self._step, sum(sizes), time.perf_counter() - self._start)

    def _retry(self, write: Callable[[], T]) -> T:
        task = f"write rank {self._world.rank}'s part of the checkpoint of step {self._step} in {self._folder}"
        try:
            return retry(write, task)
        except OSError as error:
            raise RunError(
                f"Rank {self._world.rank} cannot write the checkpoint of step {self._step} in {self._folder}: "
                f"{error.strerror or error}. The older checkpoints are intact. {advice_on_writing(error)}".rstrip()
            ) from None

    @contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        try:
            yield
        except RunError:
            shutil.rmtree(self._draft, ignore_errors=True)
            raise


def _share(shards: Iterable[TensorShard]) -> list[TensorShard]:
    """The shards that this rank writes. Of the ranks that hold copies of one, that with the least so far does."""
    mine, loads = [], dict[object, list[tuple[int, int]]]()
    for shard in shards:
        if (holders := (shard.copies, shard.stages)) not in loads:
            loads[holders] = [(0, copy) for copy in range(shard.copies)]
        load, writer = loads[holders][0]
        heapq.heapreplace(loads[holders], (load + shard.values.nbytes, writer))
        if writer == shard.copy and len(shard.values):
            mine.append(shard)
    return mine


def is_of_checkpoint(name: str) -> bool:
    """Whether a checkpoint's folder has such a file, on a disk or in a mirror."""
    return bool(re.fullmatch(r"rank-\d+\.safetensors|\.?(damaged-)?manifest\.json(\.tmp)?", name))


def publish_checkpoint(draft: Path, path: Path) -> None:
    spare_others(path, is_of_checkpoint)
    publish(draft, path, replace=True)


def delete_checkpoint(path: Path, reason: str) -> None:
    """A folder without a manifest may be the user's, and stays."""
    if exists(path / MANIFEST):
        spare_others(path, is_of_checkpoint)
        log.info("Deleting %s, because %s", path, reason)
        remove_folder(path)
