"""The layout of a run's folder, and the status that a job records in it."""

import errno
import json
import logging
import os
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from framework.system.errors import UserError
from framework.system.files import entries, exists, read_bytes, remove, temp_path, write_text
from framework.system.jsonl import JsonlFile, Row
from framework.system.remote import Location, RemotePath, local_copy

log = logging.getLogger(__name__)


class StopCause(StrEnum):
    """Why a job stopped early. Code decides by this, and never by the `reason` that is stored beside it."""

    SIGNAL = "signal"
    STEP = "step"
    TIME_LIMIT = "time limit"
    STOP_FILE = "stop file"
    LAUNCHER_GONE = "launcher gone"
    CALLBACK = "callback"
    DIVERGENCE = "divergence"
    """The only cause with which a job fails, and does not save."""


@dataclass(frozen=True)
class Status:
    """The content of status.json, as the latest job last wrote it. What no job has written is None."""

    state: str | None = None
    """One of running, stopped, failed and finished."""
    cause: str | None = None
    """The value of a `StopCause`."""
    reason: str | None = None
    step: int | None = None
    total_steps: int | None = None
    loss: float | None = None
    seconds_left: float | None = None
    hosts: list[str] | None = None


_STATES = ("running", "stopped", "failed", "finished")
_BAD_PATH = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


class RunFolder:
    """The names in a run's folder."""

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
        """The files that are read together with a checkpoint."""
        return self.model, self.config, self.status_file

    def refuse_others_files(self) -> None:
        """Refuse a folder in which a run would replace a file that no run has written."""
        status = self.status()
        has_had_job = status.state in _STATES and status.hosts is not None
        signs = self.mirror_id, self.mirror_owner, self.final / "training.json"
        if (
            (has_had_job and status.total_steps is not None)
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
        """Remove STOP. A folder of that name stops the run too, but the files in it are the user's to delete."""
        if entries(self.stop_file):
            raise UserError(f"{self.stop_file} is a folder with files in it, and its name stops the run. Rename it.")
        remove(self.stop_file)

    def status(self) -> Status:
        stored = read_optional_json(self.status_file)
        return Status(**{field.name: stored.get(field.name) for field in fields(Status)})

    def record(self, event: str, step: int, **facts: Any) -> None:
        """Append a row to events.jsonl."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.events.append({"step": step, "event": event, "time": now, **facts})

    def update_status(self, **changes: Any) -> None:
        """Change some fields of the stored `Status`."""
        write_text(self.status_file, json.dumps(read_optional_json(self.status_file) | changes, indent=1) + "\n")

    def record_failure(self, cause: str | None, reason: str) -> None:
        """Store the status `failed`. A full disk takes no new file, but still what fits into the old one's block."""
        changes = {"state": "failed", "cause": cause, "reason": reason, "seconds_left": None}
        try:
            self.update_status(**changes)
        except OSError:
            text = json.dumps(read_optional_json(self.status_file) | changes | {"reason": reason[:1000]})
            with self.status_file.open("r+b", buffering=0) as file:
                old = file.read()
                if os.pwrite(file.fileno(), text.encode().ljust(len(old)), 0) < max(len(text), len(old)):
                    os.pwrite(file.fileno(), old, 0)
                    file.truncate(len(old))


def make_writable(folder: Path, key: str) -> None:
    """Make the folder that `key` names, and fail now if it is not writable."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (probe := temp_path(folder / "probe")).touch()
        probe.unlink()
    except OSError as error:
        if error.errno in _BAD_PATH:
            raise UserError(f"{key}: cannot write in {folder}: {error.strerror}") from None
        raise


def read_optional_json(path: Location) -> Row:
    """A JSON object that the run can do without. It is empty if the file is missing, or a crash has damaged it."""
    if not exists(path):
        return {}
    try:
        return dict(json.loads(read_bytes(path)))
    except (ValueError, TypeError):
        log.warning("%s is damaged, and is ignored", path)
        return {}
