"""What a run keeps in its folder."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from framework.errors import UserError
from framework.files import write_text

Row = dict[str, Any]

_TAIL_BYTES = 1 << 16


@dataclass(frozen=True)
class Journal:
    """A JSON Lines file that grows by a row at a time."""

    path: Path

    def __iter__(self) -> Iterator[Row]:
        return self._rows_from(0)

    def latest(self) -> list[Row]:
        """The last few rows. A long run's file is large, so only its end is read."""
        return list(self._rows_from(max(0, self.path.stat().st_size - _TAIL_BYTES))) if self.path.exists() else []

    def _rows_from(self, offset: int) -> Iterator[Row]:
        """The whole rows. A kill, or a write that is still going on, may leave a torn one."""
        if not self.path.exists():
            return
        with self.path.open("rb") as lines:
            lines.seek(offset)
            for line in lines:
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if isinstance(row, dict) and "step" in row:
                    yield row

    def append(self, row: Row) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def keep(self, wanted: Callable[[Row], bool]) -> None:
        if self.path.exists():
            write_text(self.path, "".join(json.dumps(row) + "\n" for row in self if wanted(row)))


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: Path) -> Self:
        folder = cls(path)
        if not folder.config.is_file():
            raise UserError(f"{path} is not a run's folder: it has no {folder.config.name}")
        return folder

    @contextmanager
    def first_write(self) -> Iterator[None]:
        """Make the folder. A failure to write within this is a mistake in `run.dir`."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise UserError(f"run.dir: cannot write in {self.path}: {error.strerror}") from None

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Journal:
        return Journal(self.path / "metrics.jsonl")

    @property
    def events(self) -> Journal:
        """Rows of `step` and `event`: start, resume, checkpoint, skip, rollback, sample or stop."""
        return Journal(self.path / "events.jsonl")

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def exports(self) -> Path:
        return self.path / "exports"

    @property
    def final(self) -> Path:
        return self.path / "final"

    @property
    def model(self) -> Path:
        """All of a Hugging Face folder but the weights."""
        return self.path / "model"

    @property
    def stop_file(self) -> Path:
        return self.path / "STOP"

    @property
    def lease(self) -> Path:
        return self.path / ".lease"

    @property
    def status_file(self) -> Path:
        return self.path / "status.json"

    def read_status(self) -> Row:
        """What the latest job last said of itself. `state` is running, stopped, failed or finished."""
        return json.loads(self.status_file.read_text(encoding="utf-8")) if self.status_file.exists() else {}

    def update_status(self, **facts: Any) -> None:
        write_text(self.status_file, json.dumps(self.read_status() | facts, indent=1) + "\n")
