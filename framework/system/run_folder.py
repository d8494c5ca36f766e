"""The layout of a run's folder, and the status that a job records in it."""

import errno
import json
import logging
import os
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from framework.system.errors import UserError
from framework.system.files import entries, exists, read_bytes, remove, temp_path, write_text
from framework.system.jsonl import JsonlFile, Row
from framework.system.remote import Location, RemotePath, local_copy
from framework.system.retry import retry

log = logging.getLogger(__name__)


class StopCause(StrEnum):
    """The value is stored as `cause` in status.json. Code decides by it, and never by the `reason` beside it."""

    SIGNAL = "signal"
    STEP = "step"
    TIME_LIMIT = "time limit"
    STOP_FILE = "stop file"
    LAUNCHER_GONE = "launcher gone"
    CALLBACK = "callback"
    DIVERGENCE = "divergence"
    """The only one with which a job fails, and does not save."""


_STATES = ("running", "stopped", "failed", "finished")
_BAD_PATH = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.model = path / "model"  # A Hugging Face model folder without the weights.
        self.hub_commits = path / "hub.json"
        self.metrics = JsonlFile(path / "metrics.jsonl")
        # Rows of `step` and `event`: import, start, resume, checkpoint, skip, rollback, sample or stop.
        self.events = JsonlFile(path / "events.jsonl")
        self.checkpoints = path / "checkpoints"
        self.exports = path / "exports"
        self.final = path / "final"
        self.status_file = path / "status.json"
        self.job_file = path / "job.json"
        self.stop_file = path / "STOP"
        self.lease = path / ".lease"
        self.wandb_id = path / "wandb-id"
        self.kept = path / "kept.json"
        self.parent = path / "parent.json"
        self.mirror_owner = path / "mirror.json"  # Only a download of a mirror has it.
        self.mirror_id = path / "mirror-id"

    @classmethod
    def existing(cls, path: Path) -> Self:
        cls.check(path)
        return cls(path)

    @staticmethod
    def check(path: Location) -> None:
        if not exists(path / "config.yaml"):
            raise UserError(f"{path} is not a run's folder: it has no config.yaml")

    @classmethod
    def copy_of(cls, mirror: RemotePath, *, with_history: bool = False) -> Self:
        """A temporary folder with the description of a mirrored run."""
        names = cls(Path())
        return cls(
            local_copy(mirror, [path.name for path in names.description + (names.history if with_history else ())])
        )

    @property
    def history(self) -> tuple[Path, ...]:
        """The files that one job hands to the next, beside the checkpoints."""
        return self.metrics.path, self.events.path, self.hub_commits, self.wandb_id, self.kept, self.parent

    @property
    def description(self) -> tuple[Path, ...]:
        """What is read together with a checkpoint."""
        return self.model, self.config, self.status_file

    def refuse_others_files(self) -> None:
        """Refuse a folder in which a run would replace a file that no run has written."""
        status = read_optional_json(self.status_file)
        has_had_job = status.get("state") in _STATES and "hosts" in status
        signs = self.mirror_id, self.mirror_owner, self.final / "training.json"
        if (
            (has_had_job and "total_steps" in status)
            or any(map(exists, signs))
            or any(exists(path / "manifest.json") for path in entries(self.checkpoints) if path.match("step-*"))
            or self.events.last(lambda row: row.keys() >= {"event", "time"})[1]
        ):
            return
        replaced = [self.model, self.config, self.metrics.path, self.events.path, self.final]
        replaced += [] if has_had_job else [self.status_file, self.kept, self.parent]
        if not all(key.startswith(("models/", "datasets/")) for key in read_optional_json(self.hub_commits)):
            replaced.append(self.hub_commits)
        for path in replaced:
            if exists(path) and (entries(path) if path.is_dir() else path.stat().st_size):
                raise UserError(f"run.dir: a run would replace {path}, which no run has made. Choose another folder.")

    def create(self) -> None:
        make_writable(self.path, "run.dir")

    def remove_stop_file(self) -> None:
        """A folder of that name stops the run too, but the files in it are the user's, and are not deleted."""
        if entries(self.stop_file):
            raise UserError(f"{self.stop_file} is a folder with files in it, and its name stops the run. Rename it.")
        remove(self.stop_file)

    def read_status(self) -> Row:
        """The status that the latest job last wrote. Its `state` is running, stopped, failed or finished."""
        return read_optional_json(self.status_file)

    def record(self, event: str, step: int, **facts: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.events.append({"step": step, "event": event, "time": now, **facts})

    def update_status(self, **fields: Any) -> None:
        write_text(self.status_file, json.dumps(self.read_status() | fields, indent=1) + "\n")

    def record_failure(self, cause: str | None, reason: str) -> None:
        """A full disk has no room for a new file, but still takes what fits into the old one's block."""
        fields = {"state": "failed", "cause": cause, "reason": reason, "seconds_left": None}
        try:
            self.update_status(**fields)
        except OSError:
            text = json.dumps(self.read_status() | fields | {"reason": reason[:1000]})
            with self.status_file.open("r+b", buffering=0) as file:
                old = file.read()
                if os.pwrite(file.fileno(), text.encode().ljust(len(old)), 0) < max(len(text), len(old)):
                    os.pwrite(file.fileno(), old, 0)
                    file.truncate(len(old))


def make_writable(folder: Path, key: str) -> None:
    """Make the folder that `key` names, and fail now if it is not writable."""

    def attempt() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (probe := temp_path(folder / "probe")).touch()
            probe.unlink()
        except OSError as error:
            if error.errno in _BAD_PATH:
                raise UserError(f"{key}: cannot write in {folder}: {error.strerror}") from None
            raise

    retry(attempt, f"write in {folder}")


def read_optional_json(path: Location) -> Row:
    """A JSON object that the run can do without. It is empty if the file is missing, or a crash has damaged it."""
    if not exists(path):
        return {}
    try:
        return dict(json.loads(read_bytes(path)))
    except (ValueError, TypeError):
        log.warning("%s is damaged, and is ignored", path)
        return {}
