"""Finding the functions and classes that a config names, as `file.py:name` or `package.module:name`."""

import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from framework.system.errors import UserError
from framework.system.redaction import WITHHELD

_imported: ContextVar[dict[Path, ModuleType]] = ContextVar("imported")


@contextmanager
def importing_once() -> Iterator[None]:
    """Within this, a file runs once however many keys name it, so that a loss and a callback can share its globals."""
    token = _imported.set({})
    try:
        yield
    finally:
        _imported.reset(token)


def bind(
    function: Any, key: str, arguments: Mapping[str, Any], *, positional: int = 0, offered: Mapping[str, Any] = {}
) -> partial[Any]:
    """Give a function the `arguments` under `key`, and those of `offered` that it has a parameter for.

    The caller will pass the first `positional` arguments.
    """
    if name := next((name for name, value in arguments.items() if WITHHELD in repr(value)), None):
        raise UserError(f"{key}.{name} looked like a credential, and was not stored. Give it again as an override.")
    signature = inspect.signature(function)
    named = {name: value for name, value in offered.items() if name in signature.parameters} | dict(arguments)
    try:
        signature.bind(*[None] * positional, **named)
    except TypeError as error:
        raise UserError(f"{key}: {getattr(function, '__name__', 'the function')}{signature}: {error}") from None
    return partial(function, **named)


def find(reference: str, key: str) -> Any:
    """`reference` is the value of `key`."""
    where, _, attributes = reference.rpartition(":")
    if not where or not attributes:
        raise UserError(f"{key}: write package.module:function or file.py:function, not '{reference}'")
    try:
        module = _import(where, key)
    except ModuleNotFoundError as error:
        raise UserError(f"{key}: cannot import '{where}': {error}") from None
    try:
        found = reduce(getattr, attributes.split("."), module)
    except AttributeError as error:
        raise UserError(f"{key}: cannot find '{reference}': {error}") from None
    if not callable(found):
        raise UserError(f"{key}: '{reference}' is not a function or a class")
    return found


def _import(where: str, key: str) -> ModuleType:
    """A file gets a name of its own, since `model.py` or `code.py` may be the name of something else as well."""
    if not where.endswith(".py"):
        _search_in(Path.cwd())
        return importlib.import_module(where)
    path, imported = Path(where), _imported.get({})
    if not path.is_file():
        raise UserError(f"{key}: '{path}' does not exist")
    if (path := path.resolve()) not in imported:
        _search_in(path.parent)
        name = f"{path.stem}_{xxhash.xxh32_hexdigest(bytes(path))}"
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        imported[path] = module
    return imported[path]


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
