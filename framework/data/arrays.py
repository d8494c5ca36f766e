"""Arrays that stay on disk and are read a slice at a time."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Protocol

import fsspec
import numpy as np
from numpy.typing import NDArray

from framework.errors import RunError, first_line

MAX_OPEN_FILES = 256
_SEARCH_PAGE = 4096


class Array(Protocol):
    def read(self, start: int, stop: int) -> NDArray[Any]: ...


class FileArray:
    """Numbers in a file, local or at a URL. Not a memory map: a failed read would kill the process with SIGBUS."""

    def __init__(self, url: str | os.PathLike[str], dtype: str, length: int, offset: int = 0) -> None:
        self.url, self.dtype, self.length, self.offset = os.fspath(url), np.dtype(dtype), length, offset

    def read(self, start: int, stop: int) -> NDArray[Any]:
        size = (stop - start) * self.dtype.itemsize
        try:
            content = _open(self).read(self.offset + start * self.dtype.itemsize, size) if size else b""
        except OSError as error:
            raise RunError(f"Cannot read {self.url}: {first_line(error)}") from None
        if len(content) != size:
            raise RunError(f"{self.url} is shorter than when it was prepared. Start again to prepare it anew.")
        return np.frombuffer(content, self.dtype)

    def search(self, value: int) -> int:
        """How many items are at most `value`, if they ascend."""
        low, high = 0, self.length
        while high - low > _SEARCH_PAGE:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.read(middle, middle + 1)[0] <= value else (low, middle)
        return low + int(self.read(low, high).searchsorted(value, "right"))


class _LocalFile:
    """Closes when the cache and the last reading thread have both let go of it."""

    _descriptor = -1

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def __del__(self, close: Any = os.close) -> None:
        if self._descriptor >= 0:
            close(self._descriptor)


class _RemoteFile:
    def __init__(self, url: str) -> None:
        self._system, self._path = fsspec.url_to_fs(url)

    def read(self, offset: int, size: int) -> bytes:
        return self._system.cat_file(self._path, start=offset, end=offset + size)


@lru_cache(MAX_OPEN_FILES)
def _open(array: FileArray) -> _LocalFile | _RemoteFile:
    return _RemoteFile(array.url) if "://" in array.url else _LocalFile(array.url)


def overlaps(starts: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """For parts laid end to end at `starts`, each one that a range touches, and the range within that part."""
    part = bisect_right(starts, start) - 1
    while start < stop:
        end = min(stop, starts[part + 1])
        if end > start:
            yield part, start - starts[part], end - starts[part]
        start, part = end, part + 1


def chunks(length: int, size: int = 1 << 20) -> Iterator[tuple[int, int]]:
    return ((start, min(start + size, length)) for start in range(0, length, size))


def join(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0, np.int64)])
