"""A JSON Lines file that grows by a row at a time. All but a full read work from its end, whatever its size."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from framework.files import exists, fence, sync
from framework.retry import retry

Row = dict[str, Any]

_BLOCK_BYTES = 1 << 16
_LATEST_ROWS = 128


@dataclass(frozen=True)
class Journal:
    """A kill, or a write that is still going on, may leave a torn row. Every reader passes over it."""

    path: Path

    def __iter__(self) -> Iterator[Row]:
        return self._rows_from(0)

    def latest(self) -> list[Row]:
        """The last few rows."""
        return self._retry(lambda: [row for _, row in islice(self._backwards(), _LATEST_ROWS)][::-1])

    def after(self, step: int) -> Iterator[Row]:
        """The rows of later steps, if the steps ascend."""
        return self._rows_from(self._retry(lambda: self._end_of(lambda row: row["step"] <= step)))

    def append(self, row: Row) -> None:
        self._replace_from(self._retry(self._size), [row])

    def cut_back(self, settled: Callable[[Row], bool], wanted: Callable[[Row], bool] = lambda row: False) -> None:
        """Of the rows after the last `settled` one, keep those that are `wanted`."""
        if exists(self.path):
            start = self._retry(lambda: self._end_of(settled))
            self._replace_from(start, self._retry(lambda: list(filter(wanted, self._rows_from(start)))))

    def sync(self) -> None:
        if exists(self.path):
            retry(lambda: sync(self.path), f"write {self.path}")

    def _replace_from(self, offset: int, rows: list[Row]) -> None:
        content = "".join(json.dumps(row) + "\n" for row in rows).encode()

        def write() -> None:
            fence()
            with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(offset)
                file.write(content)
                if os.fstat(file.fileno()).st_size > offset + len(content):
                    file.truncate()

        retry(write, f"write {self.path}")

    def _end_of(self, found: Callable[[Row], bool]) -> int:
        """Where the last such row ends."""
        return next((end for end, row in self._backwards() if found(row)), 0)

    def _rows_from(self, offset: int) -> Iterator[Row]:
        if self.path.exists():
            with self.path.open("rb") as lines:
                lines.seek(offset)
                yield from filter(None, map(_parse, lines))

    def _backwards(self) -> Iterator[tuple[int, Row]]:
        """Each row that has its line end, and the offset after it."""
        if not (end := self._size()):
            return
        with self.path.open("rb") as file:
            start, held = end, b""
            while start:
                stop, start = start, max(0, start - _BLOCK_BYTES)
                file.seek(start)
                lines = (file.read(stop - start) + held).splitlines(keepends=True)
                held = lines.pop(0) if start and lines else b""
                for line in reversed(lines):
                    if line.endswith(b"\n") and (row := _parse(line)):
                        yield end, row
                    end -= len(line)

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _retry(self, read: Callable[[], Any]) -> Any:
        return retry(read, f"read {self.path}")


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and "step" in row else None
