"""Building a user's own torch module from `model.factory`."""

import importlib
import inspect
import sys
from functools import reduce
from pathlib import Path
from typing import Any

from torch import nn

from framework.config.schema import ModelConfig
from framework.errors import UserError


def call_factory(config: ModelConfig, **offered: int) -> nn.Module:
    """Call the factory with its own arguments, and those of `offered` that it has a parameter for."""
    factory = _find(str(config.factory))
    signature = inspect.signature(factory)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters} | config.factory_args
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(f"model.factory_args: {config.factory}{signature}: {error}") from None
    module = factory(**arguments)
    if not isinstance(module, nn.Module):
        raise UserError(f"model.factory: {config.factory} returned {type(module).__name__}, not a torch module")
    return module


def _find(reference: str) -> Any:
    where, _, attributes = reference.rpartition(":")
    if not where or not attributes:
        raise UserError(f"model.factory: write package.module:function or file.py:function, not '{reference}'")
    folder, name = (Path(where).parent, Path(where).stem) if where.endswith(".py") else (Path(), where)
    if str(folder.resolve()) not in sys.path:
        sys.path.insert(0, str(folder.resolve()))
    try:
        return reduce(getattr, attributes.split("."), importlib.import_module(name))
    except (ModuleNotFoundError, AttributeError) as error:
        raise UserError(f"model.factory: cannot find '{reference}': {error}") from None
