"""The `state_dict` of a user's dataset as JSON, since a checkpoint holds no pickle."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from framework.errors import UserError


def to_json(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": to_json(list(value))}
    if isinstance(value, Mapping):
        return {"dict": [[to_json(key), to_json(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor):
        return {"tensor": to_json(value.cpu().numpy())}
    if isinstance(value, np.ndarray) and value.dtype != object:
        return {"array": [value.tolist(), value.dtype.str]}
    raise UserError(
        f"train_data: its state_dict holds a {type(value).__name__}. Use numbers, text, lists, dicts and arrays."
    )


def from_json(value: Any) -> Any:
    match value:
        case list():
            return [from_json(item) for item in value]
        case {"tuple": items}:
            return tuple(from_json(items))
        case {"dict": pairs}:
            return dict(from_json(pairs))
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"tensor": array}:
            return torch.from_numpy(from_json(array))
        case {"array": [items, dtype]}:
            return np.array(items, dtype)
    return value
