"""Building a user's own torch module from `model.factory`."""

import importlib.util
import inspect
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash
from torch import nn

from framework.config.schema import ModelConfig
from framework.errors import UserError
from framework.redaction import WITHHELD


def call_factory(config: ModelConfig, **offered: int) -> nn.Module:
    """Call the factory with its own arguments, and those of `offered` that it has a parameter for."""
    if name := next((key for key, value in config.factory_args.items() if WITHHELD in repr(value)), None):
        raise UserError(
            f"model.factory_args.{name} looked like a credential, and was not stored. Give it again as an override."
        )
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
    try:
        module = _import(where)
    except ModuleNotFoundError as error:
        raise UserError(f"model.factory: cannot import '{where}': {error}") from None
    try:
        found = reduce(getattr, attributes.split("."), module)
    except AttributeError as error:
        raise UserError(f"model.factory: cannot find '{reference}': {error}") from None
    if not callable(found) or isinstance(found, nn.Module):
        raise UserError(f"model.factory: '{reference}' is not a function or a class. Name one that builds the module.")
    return found


def _import(where: str) -> ModuleType:
    """A file gets a name of its own, since `model.py` or `code.py` may be the name of something else as well."""
    if not where.endswith(".py"):
        _search_in(Path.cwd())
        return importlib.import_module(where)
    path = Path(where)
    if not path.is_file():
        raise UserError(f"model.factory: '{path}' does not exist")
    path = path.resolve()
    _search_in(path.parent)
    name = f"{path.stem}_{xxhash.xxh32_hexdigest(bytes(path))}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
