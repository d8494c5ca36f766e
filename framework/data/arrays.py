"""Arrays that stay on disk and are read one slice at a time."""

import errno
import os
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import fsspec
import numpy as np

from framework.system.errors import Failure, RunError
from framework.system.retry import cause_of, is_transient, retry

MAX_OPEN_FILES = 256
_SEARCH_PAGE = 4096


class Array(ABC):
    length: int
    dtype: np.dtype[Any]

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray: ...

    def item(self, index: int) -> Any:
        return self.read(index, index + 1).item()

    def search(self, value: int) -> int:
        """How many items of a sorted array are at most `value`."""
        low, high = 0, self.length
        while high - low > _SEARCH_PAGE:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.item(middle) <= value else (low, middle)
        return low + int(self.read(low, high).searchsorted(value, "right"))

    def is_hole(self, start: int, stop: int) -> bool:
        """Whether these items are known to be zero without reading them, as in a sparse file."""
        return False


class FileArray(Array):
    """An array in a local or remote file. np.memmap is not used: a failed read would kill the process with SIGBUS."""

    def __init__(self, url: str | os.PathLike[str], dtype: str, length: int, offset: int = 0) -> None:
        self.url, self.dtype, self.length, self.offset = os.fspath(url), np.dtype(dtype), length, offset
        self.nbytes, self._task = length * self.dtype.itemsize, f"read {self.url}"

    def read(self, start: int, stop: int) -> np.ndarray:
        at, size = self.offset + start * self.dtype.itemsize, (stop - start) * self.dtype.itemsize
        try:
            content = retry(lambda: self._read(at, size), self._task) if size else b""
        except Failure:
            raise
        except Exception as error:  # noqa: BLE001 - Each fsspec driver has its own exception types.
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
            if is_transient(error):
                _open.cache_clear()  # A stale handle never recovers, so the retry must reopen the file.
            raise


class _LocalFile:
    """A descriptor that is closed once neither the cache nor any reading thread refers to it."""

    _descriptor = -1

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def is_hole(self, offset: int, end: int) -> bool:
        try:
            return os.lseek(self._descriptor, offset, os.SEEK_DATA) >= end
        except OSError as error:  # ENXIO means that no data follows. Some file systems do not support SEEK_DATA.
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
    """For consecutive parts that begin at `starts`, yield each part that a range overlaps, and the range within it."""
    part = bisect_right(starts, start) - 1
    while start < stop:
        end = min(stop, starts[part + 1])
        if end > start:
            yield part, start - starts[part], end - starts[part]
        start, part = end, part + 1


def chunks(length: int, size: int = 1 << 20) -> Iterator[tuple[int, int]]:
    return ((start, min(start + size, length)) for start in range(0, length, size))


def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0, np.int64)])
