"""Another trainer's checkpoint in our terms, with tensors that are read from its files a piece at a time.

This is the only place that opens a pickle. Its tensors load on the meta device, which tells where their bytes are.
"""

import json
import math
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, serialization
from torch.utils._pytree import tree_map_only

from framework.checkpoint.reader import read_header
from framework.checkpoint.tensors import DTYPES_BY_NAME, bytes_of
from framework.system.errors import UserError, first_line
from framework.system.retry import retry

CHUNK_VALUES = 2**22
ALLOWED_CLASSES = (
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)
"""What a pickle may name beside tensors and plain containers. Each loads as an `_Unused`, so none of its code runs."""
_UNREADABLE = (OSError, RuntimeError, EOFError, ValueError, LookupError)


class _Unused:
    def __init__(self, *_: object) -> None:
        pass


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    """The place of its first value in the file, in bytes."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...] | None = None
    """The strides of a tensor that is not contiguous."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[Tensor]:
        """A range of its values in row order, as flat tensors."""
        stop = self.numel if stop is None else stop
        if self.stride:
            span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
            yield self._read(0, span).as_strided(self.shape, self.stride).flatten()[start:stop]
            return
        for at in range(start, stop, CHUNK_VALUES):
            yield self._read(at, min(CHUNK_VALUES, stop - at))

    def item(self) -> float:
        return self._read(0, 1).item()

    def _read(self, start: int, count: int) -> Tensor:
        values = torch.empty(count, dtype=self.dtype)

        def read() -> int:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * self.dtype.itemsize)
                return file.readinto(bytes_of(values))

        if retry(read, f"read {self.path}") != values.nbytes:
            raise UserError(f"{self.path} is cut short. Copy it again, or import an earlier checkpoint.")
        return values


def joined(parts: Sequence[StoredTensor], start: int, stop: int) -> Iterator[Tensor]:
    """A range of the values that the parts hold one after another."""
    for part in parts:
        if start < part.numel and stop > 0:
            yield from part.chunks(max(start, 0), min(stop, part.numel))
        start, stop = start - part.numel, stop - part.numel
    if stop > 0:
        raise UserError(f"The files in {parts[0].path.parent} hold fewer values than their own index lists")


def open_tensors(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a state dict, in either format."""
    if path.suffix != ".safetensors":
        return {name: value for name, value in open_pickle(path).items() if isinstance(value, StoredTensor)}

    def read() -> bytes:
        with path.open("rb") as file:
            return read_header(file)

    try:
        entries = json.loads((header := retry(read, f"read {path}"))[8:])
        entries.pop("__metadata__", None)
        return {
            name: StoredTensor(
                path, len(header) + entry["data_offsets"][0], DTYPES_BY_NAME[entry["dtype"]], tuple(entry["shape"])
            )
            for name, entry in entries.items()
        }
    except (FileNotFoundError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from None


def open_pickle(path: Path) -> dict[str, Any]:
    """What `torch.save` wrote, with a `StoredTensor` for each tensor."""

    def stored(tensor: Any) -> StoredTensor:
        offset = tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * tensor.element_size()
        stride = None if tensor.is_contiguous() else tensor.stride()
        return StoredTensor(path, offset, tensor.dtype, tuple(tensor.shape), stride)

    others = serialization.get_safe_globals()  # Libraries add their own classes when they are imported.
    serialization.clear_safe_globals()
    try:
        serialization.add_safe_globals([(_Unused, name) for name in ALLOWED_CLASSES])
        tree = retry(lambda: _load(path), f"read {path}")
    except (pickle.UnpicklingError, zipfile.BadZipFile, struct.error, *_UNREADABLE) as error:
        raise UserError(f"Cannot read {path} as a file of torch.save: {first_line(error)}") from None
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(others)
    if not isinstance(tree, dict):
        raise UserError(f"{path} holds a {type(tree).__name__}, where a state dict is expected")
    return tree_map_only(Tensor, stored, tree, is_leaf=lambda node: isinstance(node, torch.Size))


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is cut short, or is not in the zip format that torch has written since 1.6")
    if names := sorted(serialization.get_unsafe_globals_in_checkpoint(path)):
        raise UserError(
            f"{path} is refused, because it names {', '.join(names)}, and loading that could run code. Nothing of it "
            "was run. If you trust the file, save it again with only tensors, numbers, text, lists and dicts."
        )
    _check_content(path)
    return torch.load(path, map_location="meta", weights_only=True)


def _check_content(path: Path) -> None:
    """torch ignores the zip's checksums, and ours would then vouch for damaged values. A checksum of 0 was left out."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.CRC:
                with archive.open(member) as content:
                    while content.read(CHUNK_VALUES):
                        pass


MOMENTS = ("exp_avg", "exp_avg_sq")
SAME_MODEL = "The config must describe the checkpoint's model, with the same number of rows for its vocabulary."
# RAdam and LAMB have the same moments. Each Adam of torch, DeepSpeed and transformers 4 has one of the first keys.
_ADAM_SETTINGS, _LAMB_SETTINGS = {"amsgrad", "bias_correction", "correct_bias"}, {"max_coeff", "grad_averaging"}


class ForeignTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: Callable[[], Iterator[Tensor]]
    """Reads the values in row order, as flat tensors."""

    @classmethod
    def of(cls, stored: StoredTensor) -> Self:
        return cls(stored.shape, stored.dtype, stored.chunks)


@dataclass(frozen=True)
class ForeignCheckpoint:
    kind: str
    """The trainer that wrote it, for messages."""
    step: int
    updates: int
    """Adam's own count, which leaves out the steps that overflowed."""
    tensors: dict[str, dict[str, ForeignTensor]]
    """The weights, under `weight`, and each of `MOMENTS`, by the parameter's name."""
    groups: list[tuple[list[str], dict[str, Any]]]
    """The names and the settings of each of the optimizer's groups. Its `lr` is that of the next step."""
    settings: dict[str, float]
    """The other settings that it records, under our keys."""


def plain_name(name: str) -> str:
    """A parameter's name without what torch.compile, DDP and activation checkpointing add to it."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "").removeprefix("module.")


def number(value: Any) -> Any:
    """A setting or a count, which an optimizer may keep as a tensor."""
    return value.item() if isinstance(value, StoredTensor) else value


def adams_updates(optimizer: Mapping[str, Any], file: Path) -> int:
    """The count of an optimizer's state dict, which must be Adam's. Some kernels count in the groups."""
    states = [state for state in optimizer["state"].values() if state]
    if not states:
        raise UserError(f"{file} was saved before the first step. Name its weights in model.pretrained instead.")
    kept = {str(key) for state in states for key in state}
    settings = {key for group in optimizer["param_groups"] for key in group}
    if kept - {"step"} != set(MOMENTS) or not settings & _ADAM_SETTINGS or settings & _LAMB_SETTINGS:
        raise UserError(
            f"{file} is not of Adam or AdamW: it keeps {', '.join(sorted(kept))}, and has the settings "
            f"{', '.join(sorted(settings - {'params'}))}. To take only the weights, save them with save_pretrained, "
            "and name that folder in model.pretrained."
        )
    return int(max(number(each.get("step", 0)) for each in (*states, *optimizer["param_groups"])))
