"""Saving: each rank writes its slices into a hidden folder, and rank 0 indexes them and gives the folder its name."""

import shutil
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.checkpoint.manifest import name_of, write_manifest
from framework.checkpoint.tensors import DTYPE_NAMES, write_tensors
from framework.engine import Piece, World
from framework.errors import RunError
from framework.files import fence, rename, sync
from framework.retry import retry
from framework.threads import in_background

Index = list[tuple[str, tuple[int, ...], str, int, int, str]]
"""A file's slices: key, the whole tensor's shape, type, offset, length and checksum."""


@dataclass(frozen=True)
class Saved:
    path: Path
    step: int
    bytes: int
    seconds: float


class Writer:
    """A save is `capture`, which holds training up, then `commit`, which does not. One is in flight at a time."""

    def __init__(self, world: World, folder: Path, token: str, background: bool) -> None:
        self._world = world.for_thread("checkpoints")
        self._folder, self._token, self._background = folder, token, background
        self._buffers: dict[str, Tensor] = {}

    def capture(self, step: int, pieces: Iterable[Piece]) -> None:
        """After this the pieces may change."""
        self._step, self._start = step, time.perf_counter()
        self._draft = self._folder / f".{name_of(step)}.{self._token}.tmp"
        self._pieces = _share(pieces, self._world.rank, self._world.size)
        if not self._background:
            self._index = self._write({piece.key: piece.values for piece in self._pieces})
            return
        for piece in self._pieces:
            if piece.key not in self._buffers:  # Fresh memory would cost page faults at every save.
                self._buffers[piece.key] = torch.empty_like(piece.values, device="cpu", pin_memory=piece.values.is_cuda)
            self._buffers[piece.key].copy_(piece.values, non_blocking=True)
        if self._world.device.type == "cuda":
            torch.cuda.synchronize()

    def commit(self, header: dict[str, Any]) -> Future[Saved]:
        def work() -> Saved:
            indexes = self._world.collect(self._write(self._buffers) if self._background else self._index)
            return self._world.on_first(lambda: self._publish(header, indexes))

        return in_background(work)

    def _write(self, tensors: dict[str, Tensor]) -> Index:
        def attempt() -> dict[str, str]:
            fence()
            self._draft.mkdir(parents=True, exist_ok=True)
            return write_tensors(self._draft / _file_of(self._world.rank), tensors)

        def write() -> dict[str, str]:
            try:
                return retry(attempt, self._task)
            except OSError as error:
                raise self._failure(error) from None

        try:
            checksums = self._world.together(write)
        except RunError:
            shutil.rmtree(self._draft, ignore_errors=True)
            raise
        return [
            (
                piece.key,
                piece.shape,
                DTYPE_NAMES[piece.values.dtype],
                piece.offset,
                len(piece.values),
                checksums[piece.key],
            )
            for piece in self._pieces
        ]

    def _publish(self, header: dict[str, Any], indexes: list[Index]) -> Saved:
        tensors: dict[str, Any] = {}
        for rank, index in enumerate(indexes):
            for key, shape, dtype, *place in index:
                tensors.setdefault(key, {"shape": shape, "dtype": dtype, "slices": []})["slices"].append([rank, *place])
        files = [_file_of(rank) for rank in range(len(indexes))]
        path = self._folder / name_of(self._step)
        try:
            write_manifest(self._draft, {"step": self._step, **header, "files": files, "tensors": tensors})
            size = retry(lambda: sum((self._draft / file).stat().st_size for file in files), self._task)
            rename(self._draft, path)
            retry(lambda: sync(self._folder), self._task)
        except OSError as error:
            shutil.rmtree(self._draft, ignore_errors=True)
            raise self._failure(error) from None
        return Saved(path, self._step, size, time.perf_counter() - self._start)

    @property
    def _task(self) -> str:
        return f"write rank {self._world.rank}'s part of the checkpoint of step {self._step} in {self._folder}"

    def _failure(self, error: OSError) -> RunError:
        return RunError(
            f"Rank {self._world.rank} cannot write the checkpoint of step {self._step} in {self._folder}: "
            f"{error.strerror or error}. The older checkpoints are whole. Make room, then start the run again."
        )


def _file_of(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def _share(pieces: Iterable[Piece], rank: int, ranks: int) -> list[Piece]:
    """The pieces that `rank` writes. What every rank holds goes to the one that has the least so far."""
    mine, loads = [], [0] * ranks
    for piece in pieces:
        writer = rank
        if piece.replicated:
            writer = loads.index(min(loads))
            loads[writer] += piece.values.nbytes
        if writer == rank and (len(piece.values) or piece.replicated):
            mine.append(piece)
    return mine
