"""Arrays that stay in a local file, at a URL or in a Lance dataset, and are read one slice at a time."""

import errno
import os
import threading
import time
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeVar

import fsspec
import numpy as np

from framework.system.errors import Failure, RunError, UserError, first_line
from framework.system.retry import cause_of, is_transient, retry

T = TypeVar("T")

MAX_OPEN_FILES = 256
_SEARCH_PAGE = 4096
_THREADS, _SLOW_SECONDS = 64, 0.0005
_SMALL_READ, _SMALL_READS = 1 << 15, 2048
"""So many small reads from servers are cached. They hold indexes, checksums and validation rows."""


class MissingError(RunError):
    """A file is not there, or is too short."""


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

    def __init__(self, url: object, dtype: str | np.dtype[Any], length: int, offset: int = 0) -> None:
        self.url, self.dtype, self.length, self.offset = str(url), np.dtype(dtype), length, offset
        self.nbytes, self._task = length * self.dtype.itemsize, f"read {self.url}"

    def read(self, start: int, stop: int) -> np.ndarray:
        at, size = self.offset + start * self.dtype.itemsize, (stop - start) * self.dtype.itemsize
        try:
            content = retry(lambda: self._read(at, size), self._task) if size else b""
        except Failure:
            raise
        except Exception as error:  # noqa: BLE001 - Each fsspec driver has its own exception types.
            kind = MissingError if isinstance(error, FileNotFoundError) else RunError
            raise kind(f"Cannot read {self.url}: {cause_of(error)}") from None
        if len(content) != size:
            raise MissingError(f"{self.url} is shorter than when it was prepared. Start again to prepare it anew.")
        return np.frombuffer(content, self.dtype)

    def is_hole(self, start: int, stop: int) -> bool:
        at, end = (self.offset + index * self.dtype.itemsize for index in (start, stop))
        return "://" not in self.url and _LocalFile(self.url).is_hole(at, end)

    def _read(self, at: int, size: int) -> bytes:
        try:
            return _cached(self, at, size) if size <= _SMALL_READ and "://" in self.url else _open(self).read(at, size)
        except OSError as error:
            if is_transient(error):
                _open.cache_clear()  # A stale handle never recovers, so the retry must reopen the file.
            raise


class MemoryArray(Array):
    def __init__(self, values: np.ndarray) -> None:
        self._values, self.length, self.dtype = values, len(values), values.dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._values[start:stop]


class _Recent(threading.local):
    def __init__(self) -> None:
        self.reads: deque[tuple[Array, int, np.ndarray]] = deque(maxlen=4)


_recent = _Recent()


def remembered(array: Array, start: int, stop: int, read: Callable[[int, int], np.ndarray]) -> np.ndarray:
    """`read(start, stop)`, unless one of this thread's last reads covers that. One request so serves adjacent rows."""
    for other, first, values in _recent.reads:
        if other is array and first <= start and stop <= first + len(values):
            return values[start - first : stop - first]
    _recent.reads.appendleft((array, start, values := read(start, stop)))
    return values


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


@lru_cache(_SMALL_READS)
def _cached(array: FileArray, at: int, size: int) -> bytes:
    return _open(array).read(at, size)


def open_lance(url: str, version: int | None = None) -> Any:
    try:
        import lance
    except ImportError:
        raise UserError(f"{url} is a Lance dataset: run `pip install pylance`.") from None
    try:
        return lance.dataset(url, version=version)
    except (OSError, ValueError) as error:
        if is_transient(error):
            raise
        raise UserError(f"Cannot open the Lance dataset {url}: {first_line(error)}") from None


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
    return open_lance(tokens._url, tokens._version)


@dataclass(frozen=True)
class InPlace:
    """The location of tokens that another tool wrote."""

    url: str
    offset: int = 0
    column: str | None = None
    """This field and the next two apply only to Lance."""
    version: int | None = None
    nested: bool = False

    def array(self, dtype: str, length: int, ends: Array | None = None) -> Array:
        if self.column is None:
            return FileArray(self.url, dtype, length, self.offset)
        return LanceTokens(self.url, self.column, self.version, ends if self.nested else None, length)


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


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """Each process needs its own pool, since threads do not survive a fork."""
    return ThreadPoolExecutor(_THREADS, "read")


class Fetcher:
    """Runs reads in threads while they are slow, and serially while they hit the page cache, where that is faster."""

    def __init__(self) -> None:
        self._slow = False

    def __call__(self, reads: Sequence[Callable[[], T]]) -> list[T]:
        results: list[T] = []
        waits = 0
        while len(results) < len(reads) and not self._slow:
            result, waited = _timed(reads[len(results)])
            results.append(result)
            waits += waited
            self._slow = waits > 1
        if rest := reads[len(results) :]:
            timed = list(_pool(os.getpid()).map(_timed, rest))
            results += [result for result, _ in timed]
            self._slow = 2 * sum(waited for _, waited in timed) > len(timed)
        return results


def _timed(read: Callable[[], T]) -> tuple[T, bool]:
    start = time.perf_counter()
    return read(), time.perf_counter() - start > _SLOW_SECONDS
