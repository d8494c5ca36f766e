"""A source's file, local or remote, whose reads outlast a passing fault of its disk or its server."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeVar

import fsspec

from framework.errors import Failure, UserError
from framework.retry import cause_of, retry

T = TypeVar("T")

_DISCARDED_BYTES = 1 << 20


@contextmanager
def open_raw(url: str) -> Iterator[IO[bytes]]:
    """A fault that lasts is raised as a `Failure`, whatever a decoder makes of it, and so is never skipped."""
    raw = _RetryingFile(url)
    try:
        with io.BufferedReader(raw) as file:
            yield file
    except Exception:
        if raw.failure:
            raise raw.failure from None
        raise


class _RetryingFile(io.RawIOBase):
    """After a fault it opens the file again, and goes on from where it was."""

    def __init__(self, url: str) -> None:
        self._url, self._at = url, 0
        self._file: Any = None
        self.failure: Failure | None = None
        self._attempt(self._opened)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._attempt(lambda: self._opened().seek(0, io.SEEK_END))
        self._at = offset + self._at if whence == io.SEEK_CUR else offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        content = self._attempt(lambda: self._read(len(buffer)))
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)

    def close(self) -> None:
        self._drop()
        super().close()

    def _attempt(self, work: Callable[[], T]) -> T:
        def once() -> T:
            try:
                return work()
            except Exception:
                self._drop()
                raise

        try:
            return retry(once, f"read {self._url}")
        except Failure as failure:
            self.failure = failure
        except Exception as error:  # noqa: BLE001 - Each of fsspec's drivers has errors of its own.
            self.failure = UserError(f"Cannot read {self._url}: {cause_of(error)}. What is prepared so far is kept.")
        raise self.failure from None

    def _opened(self) -> Any:
        if self._file is None and "://" in self._url:
            system, path = fsspec.url_to_fs(self._url)
            self._size = system.size(path)
            self._file = system.open(path, "rb")
        elif self._file is None:
            self._size, self._file = None, open(self._url, "rb", buffering=0)  # noqa: SIM115 - `close` does.
        return self._file

    def _read(self, size: int) -> bytes:
        if self._opened().tell() != self._at:
            self._move()
        content = self._file.read(size)
        if size and not content and self._at < (self._size or 0):
            raise ConnectionError("the response was cut short")
        return content

    def _move(self) -> None:
        try:
            self._file.seek(self._at)
        except ValueError:  # The server sends the file only from its start.
            self._drop()
            left = self._at
            while left and (passed := self._opened().read(min(left, _DISCARDED_BYTES))):
                left -= len(passed)
            if left:
                raise ConnectionError("the response was cut short") from None
            self._opened()

    def _drop(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):  # Nothing was written to it.
                file.close()
