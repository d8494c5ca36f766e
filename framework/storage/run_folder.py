"""What a run keeps in its folder."""

import errno
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from framework.errors import UserError
from framework.files import aside, entries, exists, read_bytes, remove, write_text
from framework.journal import Journal, Row
from framework.retry import retry

log = logging.getLogger(__name__)

_MISTAKES = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: Path) -> Self:
        folder = cls(path)
        if not folder.config.is_file():
            raise UserError(f"{path} is not a run's folder: it has no {folder.config.name}")
        return folder

    def create(self) -> None:
        """Make the folder, and find out now if it is no place to write."""

        def attempt() -> None:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                (probe := aside(self.path / "probe")).touch()
                probe.unlink()
            except OSError as error:
                if error.errno in _MISTAKES:
                    raise UserError(f"run.dir: cannot write in {self.path}: {error.strerror}") from None
                raise

        retry(attempt, f"write in {self.path}")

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

    def remove_stop_file(self) -> None:
        """A folder of that name stops the run too, but what it holds is not ours to delete."""
        if entries(self.stop_file):
            raise UserError(f"{self.stop_file} is a folder with files in it, and its name stops the run. Rename it.")
        remove(self.stop_file)

    @property
    def hub_commits(self) -> Path:
        return self.path / "hub.json"

    @property
    def lease(self) -> Path:
        return self.path / ".lease"

    @property
    def status_file(self) -> Path:
        return self.path / "status.json"

    def read_status(self) -> Row:
        """What the latest job last said of itself. `state` is running, stopped, failed or finished."""
        return read_note(self.status_file)

    def update_status(self, **facts: Any) -> None:
        write_text(self.status_file, json.dumps(self.read_status() | facts, indent=1) + "\n")


def read_note(path: Path) -> Row:
    """A JSON object that the run can do without. A crash of a file server may leave such a file empty."""
    if not exists(path):
        return {}
    try:
        return dict(json.loads(read_bytes(path)))
    except (ValueError, TypeError):
        log.warning("%s is damaged, and is ignored", path)
        return {}
