"""Lance datasets: opening them, and reading a column of tokens in place."""

import os
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.config.data import Source
from framework.data.arrays import MAX_OPEN_FILES, Array
from framework.errors import RunError, UserError, first_line
from framework.retry import retry


def open_dataset(url: str, version: int | None = None) -> Any:
    try:
        import lance
    except ImportError:
        raise UserError(f"{url} is a Lance dataset: run `pip install pylance`.") from None
    try:
        return retry(lambda: lance.dataset(url, version=version), f"open {url}")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot open the Lance dataset {url}: {first_line(error)}") from None


def token_column(schema: Any, source: Source) -> tuple[str, bool] | None:
    """The column of tokens, and whether each row holds a list of them. None if the source reads text."""
    from pyarrow import types

    names = {name.casefold(): name for name in schema.names} | {name: name for name in schema.names}
    wanted = [source.column, source.column.casefold()] if source.column else ["input_ids", "value"]
    for name in (names[name] for name in wanted if name in names and not source.has_examples):
        kind = schema.field(name).type
        nested = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
        if types.is_integer(kind.value_type if nested else kind):
            return name, nested
    return None


def as_ids(values: Any, url: str) -> NDArray[Any]:
    if values.null_count:
        raise UserError(f"{url} has nulls among its tokens. Write it again without them.")
    return values.to_numpy()


class LanceTokens(Array):
    """One token a row or, with the `ends` of the rows, a list of them."""

    def __init__(self, url: str, column: str, version: int | None, ends: Array | None, length: int) -> None:
        self.length, self.dtype = length, np.dtype("<i8")
        self._url, self._column, self._version, self._ends = url, column, version, ends

    def read(self, start: int, stop: int) -> NDArray[Any]:
        if self._ends is None:
            return as_ids(self._rows(start, stop), self._url)
        first, last = self._ends.search(start), self._ends.search(stop - 1)
        before = int(self._ends.read(first - 1, first)[0]) if first else 0
        return as_ids(self._rows(first, last + 1).flatten()[start - before : stop - before], self._url)

    def _rows(self, start: int, stop: int) -> Any:
        def take() -> Any:
            return _opened(self, os.getpid()).take(np.arange(start, stop), [self._column])

        try:
            return retry(take, f"read {self._url}").column(0).combine_chunks()
        except (OSError, ValueError) as error:
            raise RunError(f"Cannot read {self._url}: {first_line(error)}") from None


@lru_cache(MAX_OPEN_FILES)
def _opened(tokens: LanceTokens, process: int) -> Any:
    """One handle for each process: a forked child that used its parent's would wait for threads that it lacks."""
    return open_dataset(tokens._url, tokens._version)
