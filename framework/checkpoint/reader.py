"""Reading any range of a checkpoint's tensors, whichever ranks wrote it."""

import math
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import Any, BinaryIO

import torch
from torch import Tensor

from framework.checkpoint.manifest import Checkpoint, damage
from framework.checkpoint.tensors import DTYPE_NAMES, checksum, read_header, read_tensor
from framework.engine import TensorShard
from framework.errors import UserError
from framework.storage.retry import retry

_OPEN_FILES = 64
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class CheckpointReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._tensors = checkpoint, checkpoint.manifest["tensors"]
        self._files: dict[str, BinaryIO] = {}
        self._headers: dict[str, dict[str, Any]] = {}

    @property
    def weights(self) -> dict[str, dict[str, Any]]:
        return {key.removeprefix("weight/"): entry for key, entry in self._tensors.items() if key.startswith("weight/")}

    def weight(self, name: str) -> Tensor:
        entry = self._tensors[f"weight/{name}"]
        values = torch.empty(math.prod(entry["shape"]), dtype=_DTYPES[entry["dtype"]])
        with closing(self):
            self._fill(f"weight/{name}", values, 0)
        return values.view(entry["shape"])

    def load(self, shards: Iterable[TensorShard]) -> None:
        with closing(self):
            for shard in shards:
                saved = self._tensors.get(shard.key)
                if saved is None or tuple(saved["shape"]) != shard.shape:
                    found = f"has the shape {saved['shape']}" if saved else "is missing"
                    raise UserError(
                        f"{self.checkpoint.path} is of another model: {shard.key} {list(shard.shape)} {found}"
                    )
                self._fill(shard.key, shard.values, shard.offset)

    def verify(self) -> None:
        with closing(self):
            for key, entry in self._tensors.items():
                for file, _, length, expected in entry["slices"]:
                    self._slice(key, file, length, expected)

    def _fill(self, key: str, values: Tensor, offset: int) -> None:
        for file, start, length, expected in self._tensors[key]["slices"]:
            first, last = max(start, offset), min(start + length, offset + len(values))
            if first < last:
                saved = self._slice(key, file, length, expected)
                values[first - offset : last - offset] = saved[first - start : last - start]

    def _slice(self, key: str, file: int, length: int, expected: str) -> Tensor:
        """A file that is missing or has wrong content is damage. One that cannot be read just now is not."""
        name, path = self.checkpoint.manifest["files"][file], self.checkpoint.path
        try:
            values = retry(lambda: self._read(name, key, length), f"read {path / name}")
        except (FileNotFoundError, IsADirectoryError):
            raise damage(path, f"{name} is missing") from None
        except ValueError as error:
            raise damage(path, f"cannot read {name}, because {error}") from None
        if checksum(values) != expected:
            raise damage(path, f"{key} in {name} does not match its checksum")
        return values

    def _read(self, name: str, key: str, length: int) -> Tensor:
        try:
            if name not in self._files:
                if len(self._files) >= _OPEN_FILES:
                    self.close()
                self._files[name] = (self.checkpoint.path / name).open("rb")
            if name not in self._headers:
                self._headers[name] = read_header(self._files[name])
            if key not in self._headers[name]:
                raise ValueError(f"it lacks {key}")
            dtype = _DTYPES[self._tensors[key]["dtype"]]
            return read_tensor(self._files[name], self._headers[name][key], dtype, length)
        except OSError:
            self.close()  # A stale handle stays stale.
            raise

    def close(self) -> None:
        while self._files:
            with suppress(OSError):  # Nothing was written to it.
                self._files.popitem()[1].close()
