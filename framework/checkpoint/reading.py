"""Reading any range of a checkpoint's tensors, whichever ranks wrote it."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from framework.checkpoint.manifest import Checkpoint, Damaged
from framework.checkpoint.tensors import DTYPE_NAMES, checksum
from framework.engine import Piece
from framework.errors import UserError, first_line

_OPEN_FILES = 64
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class Reader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._tensors = checkpoint, checkpoint.manifest["tensors"]
        self._open = lru_cache(_OPEN_FILES)(lambda name: safe_open(checkpoint.path / name, "pt"))

    @property
    def weights(self) -> dict[str, dict[str, Any]]:
        return {key.removeprefix("weight/"): entry for key, entry in self._tensors.items() if key.startswith("weight/")}

    def weight(self, name: str) -> Tensor:
        entry = self._tensors[f"weight/{name}"]
        values = torch.empty(math.prod(entry["shape"]), dtype=_DTYPES[entry["dtype"]])
        self._fill(f"weight/{name}", values, 0)
        self._open.cache_clear()  # Mapped pages would count as our memory.
        return values.view(entry["shape"])

    def load(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            saved = self._tensors.get(piece.key)
            if saved is None or tuple(saved["shape"]) != piece.shape:
                found = f"has the shape {saved['shape']}" if saved else "is missing"
                raise UserError(f"{self.checkpoint.path} is of another model: {piece.key} {list(piece.shape)} {found}")
            self._fill(piece.key, piece.values, piece.offset)

    def verify(self) -> None:
        for key, entry in self._tensors.items():
            for file, _, _, expected in entry["slices"]:
                self._slice(key, file, expected)

    def _fill(self, key: str, values: Tensor, offset: int) -> None:
        for file, start, length, expected in self._tensors[key]["slices"]:
            first, last = max(start, offset), min(start + length, offset + len(values))
            if first < last:
                values[first - offset : last - offset] = self._slice(key, file, expected)[first - start : last - start]

    def _slice(self, key: str, file: int, expected: str) -> Tensor:
        name, path = self.checkpoint.manifest["files"][file], self.checkpoint.path
        try:
            values = self._open(name).get_tensor(key)
        except (OSError, SafetensorError) as error:
            raise Damaged(f"{path} is damaged: cannot read {name} ({first_line(error)})") from None
        if checksum(values) != expected or DTYPE_NAMES.get(values.dtype) != self._tensors[key]["dtype"]:
            raise Damaged(f"{path} is damaged: {key} in {name} does not match its checksum")
        return values
