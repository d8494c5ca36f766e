"""Values that ranks send each other, as JSON. torch's own collectives for objects would unpickle what a peer sends."""

import base64
import dataclasses
import json
import sys
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from framework.system.errors import Failure
from framework.system.run_folder import RunFolder

_TYPE = "\0type"
"""The key that marks a value for which JSON has no type."""
_BUILT_IN: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "bytes": base64.b64decode,
    "path": Path,
    "run folder": RunFolder,
    "array": np.array,
    "missing file": FileNotFoundError,
}


def encode(value: Any) -> bytes:
    return json.dumps(_as_json(value)).encode()


def decode(message: bytes) -> Any:
    return json.loads(message, object_hook=_from_json)


def _as_json(value: Any) -> Any:
    def marked(name: str, *arguments: Any) -> dict[str, Any]:
        return {_TYPE: name, "arguments": _as_json(list(arguments))}

    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if kind is list:
        return [_as_json(item) for item in value]
    if _is_record(kind):
        return marked(f"{kind.__module__}:{kind.__name__}", *_fields_of(value))
    match value:
        case dict() if all(type(key) is str and key != _TYPE for key in value):
            return {key: _as_json(item) for key, item in value.items()}
        case dict():
            return marked("dict", [list(pair) for pair in value.items()])
        case tuple() | set():
            return marked("set" if isinstance(value, set) else "tuple", list(value))
        case bytes():
            return marked("bytes", base64.b64encode(value).decode())
        case Path():
            return marked("path", str(value))
        case RunFolder():
            return marked("run folder", value.path)
        case np.ndarray():
            return marked("array", value.tolist(), value.dtype.str)
        case np.generic():
            return value.item()
        case FileNotFoundError():
            return marked("missing file", str(value))
        case str() | int() | float():
            return value
    raise TypeError(f"A {kind.__name__} cannot be sent to other ranks")


def _is_record(kind: Any) -> bool:
    """Whether `kind` is one of this package's classes that only hold values."""
    if not (isinstance(kind, type) and kind.__module__.startswith("framework.")):
        return False
    return dataclasses.is_dataclass(kind) or issubclass(kind, tuple | Enum | Failure)


def _fields_of(record: Any) -> Any:
    if dataclasses.is_dataclass(record):
        return [getattr(record, field.name) for field in dataclasses.fields(record)]
    return [record.value] if isinstance(record, Enum) else record.args if isinstance(record, Failure) else record


def _from_json(mapping: dict[str, Any]) -> Any:
    if _TYPE not in mapping:
        return mapping
    module, _, name = mapping[_TYPE].rpartition(":")
    kind = getattr(sys.modules.get(module), name, None) if module else _BUILT_IN.get(name)
    if kind is None or (module and not _is_record(kind)):
        raise TypeError(f"Another rank has sent a {mapping[_TYPE]}, which is not a kind of message")
    return kind(*mapping["arguments"])


def broadcast(value: Any, source: int, group: Any) -> Any:
    message = encode(value) if (sends := dist.get_rank() == source) else b""
    dist.broadcast(size := torch.tensor([len(message)]), source, group=group)
    dist.broadcast(content := _padded(message, int(size)), source, group=group)
    return value if sends else decode(content.numpy().tobytes())


def all_gather(value: Any, group: Any) -> list[Any]:
    own = _padded_alike(encode(value), group)
    dist.all_gather(contents := [torch.empty_like(own) for _ in range(dist.get_world_size())], own, group=group)
    return [decode(content.numpy().tobytes()) for content in contents]


def gather_to_rank0(value: Any, group: Any) -> list[Any]:
    own = _padded_alike(encode(value), group)
    contents = [] if dist.get_rank() else [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.gather(own, contents or None, dst=0, group=group)
    return [decode(content.numpy().tobytes()) for content in contents]


def _padded_alike(message: bytes, group: Any) -> Tensor:
    dist.all_reduce(size := torch.tensor([len(message)]), dist.ReduceOp.MAX, group=group)
    return _padded(message, int(size))


def _padded(message: bytes, size: int) -> Tensor:
    """The message as a tensor of `size` bytes. The padding is spaces, which JSON ignores."""
    return torch.frombuffer(bytearray(message.ljust(size)), dtype=torch.uint8)
