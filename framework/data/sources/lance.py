"""Open Lance datasets, and read a column of tokens in place."""

import os
from functools import lru_cache
from typing import Any

import numpy as np

from framework.config.data import Source
from framework.data.arrays import MAX_OPEN_FILES, Array
from framework.system.errors import RunError, UserError, first_line
from framework.system.retry import retry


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
    """The name of the token column and whether it holds lists, or None if the source reads text."""
    from pyarrow import types

    names = {name.casefold(): name for name in schema.names} | {name: name for name in schema.names}
    wanted = [source.column, source.column.casefold()] if source.column else ["input_ids", "value"]
    for name in (names[name] for name in wanted if name in names and not source.has_examples):
        kind = schema.field(name).type
        nested = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
        if types.is_integer(kind.value_type if nested else kind):
            return name, nested
    return None


class LanceTokens(Array):
    """A column with one token per row or, if the rows' `ends` are given, a list of tokens per row."""

    def __init__(self, url: str, column: str, version: int | None, ends: Array | None, length: int) -> None:
        self.length, self.dtype = length, np.dtype("<i8")
        self._url, self._column, self._version, self._ends = url, column, version, ends

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._ends is None:
            ids = self._rows(start, stop)
        else:
            first, last = self._ends.search(start), self._ends.search(stop - 1)
            before = self._ends.item(first - 1) if first else 0
            ids = self._rows(first, last + 1).flatten()[start - before : stop - before]
        if ids.null_count:
            raise UserError(f"{self._url} has nulls among its tokens. Write it again without them.")
        return ids.to_numpy()

    def _rows(self, start: int, stop: int) -> Any:
        def take() -> Any:
            return _open_for_process(self, os.getpid()).take(np.arange(start, stop), [self._column])

        try:
            return retry(take, f"read {self._url}").column(0).combine_chunks()
        except (OSError, ValueError) as error:
            raise RunError(f"Cannot read {self._url}: {first_line(error)}") from None


@lru_cache(MAX_OPEN_FILES)
def _open_for_process(tokens: LanceTokens, pid: int) -> Any:
    """Each process needs its own handle: with its parent's, a forked child would wait for threads that it lacks."""
    return open_dataset(tokens._url, tokens._version)
