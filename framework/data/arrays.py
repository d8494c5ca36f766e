"""Arrays that stay on disk and are read a slice at a time."""

import errno
import os
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import fsspec
import numpy as np
from numpy.typing import NDArray

from framework.errors import Failure, RunError
from framework.retry import cause_of, is_passing, retry

MAX_OPEN_FILES = 256
_SEARCH_PAGE = 4096


class Array(ABC):
    length: int
    dtype: np.dtype[Any]

    @abstractmethod
    def read(self, start: int, stop: int) -> NDArray[Any]: ...

    def search(self, value: int) -> int:
        """How many items are at most `value`, if they ascend."""
        low, high = 0, self.length
        while high - low > _SEARCH_PAGE:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.read(middle, middle + 1)[0] <= value else (low, middle)
        return low + int(self.read(low, high).searchsorted(value, "right"))

    def is_hole(self, start: int, stop: int) -> bool:
        """Whether these items are known to be 0 without reading them, as in a sparse file."""
        return False


class FileArray(Array):
    """Numbers in a file, local or at a URL. Not a memory map: a failed read would kill the process with SIGBUS."""

    def __init__(self, url: str | os.PathLike[str], dtype: str, length: int, offset: int = 0) -> None:
        self.url, self.dtype, self.length, self.offset = os.fspath(url), np.dtype(dtype), length, offset
        self._task = f"read {self.url}"

    def read(self, start: int, stop: int) -> NDArray[Any]:
        at, size = self.offset + start * self.dtype.itemsize, (stop - start) * self.dtype.itemsize
        try:
            content = retry(lambda: self._read(at, size), self._task) if size else b""
        except Failure:
            raise
        except Exception as error:  # noqa: BLE001 - Each of fsspec's drivers has errors of its own.
            raise RunError(f"Cannot read {self.url}: {cause_of(error)}") from None
        if len(content) != size:
            raise RunError(f"{self.url} is shorter than when it was prepared. Start again to prepare it anew.")
        return np.frombuffer(content, self.dtype)

    def is_hole(self, start: int, stop: int) -> bool:
        at, end = (self.offset + index * self.dtype.itemsize for index in (start, stop))
        return "://" not in self.url and retry(lambda: _LocalFile(self.url).is_hole(at, end), self._task)

    def _read(self, at: int, size: int) -> bytes:
        try:
            return _open(self).read(at, size)
        except OSError as error:
            if is_passing(error):
                _open.cache_clear()  # A stale handle stays stale.
            raise


class _LocalFile:
    """Closes when the cache and the last reading thread have both let go of it."""

    _descriptor = -1

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def is_hole(self, offset: int, end: int) -> bool:
        try:
            return os.lseek(self._descriptor, offset, os.SEEK_DATA) >= end
        except OSError as error:  # ENXIO says that no data follows. A file system may also not know.
            return error.errno == errno.ENXIO and os.fstat(self._descriptor).st_size >= end

    def __del__(self, close: Any = os.close) -> None:
        if self._descriptor >= 0:
            close(self._descriptor)


class _RemoteFile:
    def __init__(self, url: str) -> None:
        self._system, self._path = fsspec.url_to_fs(url)

    def read(self, offset: int, size: int) -> bytes:
        content = self._system.cat_file(self._path, start=offset, end=offset + size)
        if len(content) < size and offset + size <= (self._system.size(self._path) or 0):
            raise ConnectionError("the response was cut short")
        if len(content) > size:
            raise RunError(f"The server of {self._path} does not serve ranges, which token files need. Download it.")
        return content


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
