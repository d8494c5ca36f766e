"""A JSON Lines file that grows by a row at a time. Only a full read takes time that grows with its size."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.system.files import exists, fence, sync

Row = dict[str, Any]

_BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class JsonlFile:
    """Rows that each have a `step`. Readers skip the partial row that a kill or a write in progress may leave."""

    path: Path

    def __iter__(self) -> Iterator[Row]:
        return self._rows_from(0)

    def last(self, found: Callable[[Row], bool]) -> tuple[int, Row]:
        """The offset after the last row for which `found` is true, and that row. They are 0 and {} if there is none."""
        return next(((end, row) for end, row in self._backwards() if found(row)), (0, {}))

    def after(self, step: int) -> Iterator[Row]:
        """The rows of later steps, if the steps ascend."""
        start, _ = self.last(lambda row: row["step"] <= step)
        return self._rows_from(start)

    def append(self, row: Row) -> None:
        self._replace_from(self._size(), [row])

    def cut_back(self, is_old: Callable[[Row], bool], keep: Callable[[Row], bool] = lambda row: False) -> None:
        """Drop the rows after the last one for which `is_old` is true, except those for which `keep` is true."""
        if exists(self.path):
            start, _ = self.last(is_old)
            self._replace_from(start, list(filter(keep, self._rows_from(start))))

    def sync(self) -> None:
        if exists(self.path):
            sync(self.path)

    def _replace_from(self, offset: int, rows: list[Row]) -> None:
        content = "".join(json.dumps(row) + "\n" for row in rows).encode()
        fence()
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            file.write(content)
            if os.fstat(file.fileno()).st_size > offset + len(content):
                file.truncate()

    def _rows_from(self, offset: int) -> Iterator[Row]:
        if exists(self.path):
            with self.path.open("rb") as lines:
                lines.seek(offset)
                yield from filter(None, map(_parse, lines))

    def _backwards(self) -> Iterator[tuple[int, Row]]:
        """Each complete row and the offset after it, from the last to the first."""
        if not (end := self._size()):
            return
        with self.path.open("rb") as file:
            start, partial = end, b""
            while start:
                stop, start = start, max(0, start - _BLOCK_BYTES)
                file.seek(start)
                lines = (file.read(stop - start) + partial).splitlines(keepends=True)
                partial = lines.pop(0) if start and lines else b""
                for line in reversed(lines):
                    if line.endswith(b"\n") and (row := _parse(line)):
                        yield end, row
                    end -= len(line)

    def _size(self) -> int:
        return self.path.stat().st_size if exists(self.path) else 0


def finite_values(row: Row) -> Row:
    """A row's metrics, without its step. JSON holds null for a value that was not finite."""
    return {name: value for name, value in row.items() if name != "step" and value is not None}


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and "step" in row else None
