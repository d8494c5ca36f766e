"""The `state_dict` of a user's dataset, callback or optimizer as JSON, since a checkpoint holds no pickle."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from framework.system.errors import UserError


def to_json(value: Any, owner: str = "train_data", set_aside: Callable[[Any], int | None] = lambda _: None) -> Any:
    """`set_aside` may take any value, to store it elsewhere. It then returns a number for it."""

    def convert(value: Any) -> Any:
        if (number := set_aside(value)) is not None:
            return {"stored": number}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return [convert(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": convert(list(value))}
        if isinstance(value, Mapping):
            return {"dict": [[convert(key), convert(item)] for key, item in value.items()]}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, torch.Tensor):
            return {"tensor": convert(value.cpu().numpy())}
        if isinstance(value, np.ndarray) and value.dtype != object:
            return {"array": [value.tolist(), value.dtype.str]}
        raise UserError(
            f"{owner}: its state_dict holds a {type(value).__name__}. "
            "Use numbers, text, lists, dicts, arrays and tensors."
        )

    return convert(value)


def from_json(value: Any, stored: Sequence[Any] = ()) -> Any:
    match value:
        case list():
            return [from_json(item, stored) for item in value]
        case {"tuple": items}:
            return tuple(from_json(items, stored))
        case {"dict": pairs}:
            return dict(from_json(pairs, stored))
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"tensor": array}:
            return torch.from_numpy(from_json(array))
        case {"array": [items, dtype]}:
            return np.array(items, dtype)
        case {"stored": number}:
            return stored[number]
    return value
