"""Open a local or remote file so that reads are retried after a transient failure of the disk or the server."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeVar

import fsspec

from framework.system.errors import Failure, UserError
from framework.system.retry import cause_of, retry

T = TypeVar("T")

_DISCARDED_BYTES = 1 << 20


@contextmanager
def open_raw(url: str) -> Iterator[IO[bytes]]:
    """An I/O error that persists is raised as a `Failure` even if a decoder wraps it, so it is never skipped."""
    raw = _RetryingFile(url)
    try:
        with io.BufferedReader(raw) as file:
            yield file
    except Exception:
        if raw.failure:
            raise raw.failure from None
        raise


class _RetryingFile(io.RawIOBase):
    """Reopens the file after a failed read and resumes at the same offset, which fsspec's files do not do."""

    def __init__(self, url: str) -> None:
        self._url, self._at = url, 0
        self._file: Any = None
        self.failure: Failure | None = None
        self._attempt(self._handle)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._attempt(lambda: self._handle().seek(0, io.SEEK_END))
        self._at = offset + self._at if whence == io.SEEK_CUR else offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        content = self._attempt(lambda: self._read(len(buffer)))
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)

    def close(self) -> None:
        self._close_handle()
        super().close()

    def _attempt(self, work: Callable[[], T]) -> T:
        def once() -> T:
            try:
                return work()
            except Exception:
                self._close_handle()
                raise

        try:
            return retry(once, f"read {self._url}")
        except Failure as failure:
            self.failure = failure
        except Exception as error:  # noqa: BLE001 - Each fsspec driver has its own exception types.
            self.failure = UserError(f"Cannot read {self._url}: {cause_of(error)}. What is prepared so far is kept.")
        raise self.failure from None

    def _handle(self) -> Any:
        if self._file is None and "://" in self._url:
            system, path = fsspec.url_to_fs(self._url)
            self._size = system.size(path)
            self._file = system.open(path, "rb")
        elif self._file is None:
            self._size, self._file = None, open(self._url, "rb", buffering=0)  # noqa: SIM115 - `close` closes it.
        return self._file

    def _read(self, size: int) -> bytes:
        if self._handle().tell() != self._at:
            self._seek_handle()
        content = self._file.read(size)
        if size and not content and self._at < (self._size or 0):
            raise ConnectionError("the response was cut short")
        return content

    def _seek_handle(self) -> None:
        try:
            self._file.seek(self._at)
        except ValueError:  # The server does not support range requests, so read from the start and discard.
            self._close_handle()
            left = self._at
            while left and (discarded := self._handle().read(min(left, _DISCARDED_BYTES))):
                left -= len(discarded)
            if left:
                raise ConnectionError("the response was cut short") from None
            self._handle()

    def _close_handle(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):  # Nothing was written to it.
                file.close()
