"""A run's mirror: whose it is, which of its checkpoints count, and taking a run's history back from it.

A mirror is laid out as a run's folder. docs/mirror.md describes it, and upload.py keeps it up to date.
"""

import json
import logging
import math
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from framework.checkpoint.config_changes import result_changes
from framework.checkpoint.manifest import MANIFEST, Checkpoint, CorruptCheckpointError, checkpoints_in, step_of
from framework.checkpoint.state import State
from framework.config import Config
from framework.config.loading import parse_config
from framework.errors import OutageError, RunError, UserError
from framework.storage.files import entries, exists, read_bytes, rename, sync, temp_path, write_text
from framework.storage.remote import Location, RemotePath, remote_path
from framework.storage.retry import cause_of, is_transient, retry
from framework.storage.run_folder import RunFolder, read_optional_json
from framework.threads import in_background

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
OWNER = "mirror.json"
DAMAGED_MANIFEST = f"damaged-{MANIFEST}"
_PROBE_SECONDS = 10


class ForeignMirrorError(UserError):
    """The mirror is not this job's to write to."""


class Owner(BaseModel):
    """The content of mirror.json."""

    format_version: int
    run: str
    job: str
    has_saved: bool
    """Whether the mirror has ever had a complete checkpoint."""
    config: dict[str, Any]


class CheckpointInfo(NamedTuple):
    """The part of a manifest that is kept in memory for each checkpoint."""

    checksum: str
    state: State

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint.manifest["checksum"], State.from_json(checkpoint.manifest["state"]))

    @classmethod
    def read(cls, path: Location) -> Self | None:
        """It is None if the checkpoint is incomplete, or its manifest is damaged."""
        try:
            return cls.of(Checkpoint.open(path)) if exists(path / MANIFEST) else None
        except CorruptCheckpointError:
            return None


class Mirror:
    def __init__(self, config: Config) -> None:
        assert config.checkpoint.mirror is not None
        self.config, self.folder = config, RunFolder(config.run.dir)
        self.url = remote_path(config.checkpoint.mirror, "checkpoint.mirror")
        self.checkpoints = self.url / self.folder.checkpoints.name

    def owner(self) -> Owner | None:
        """It is None if the mirror is unused, and another run's mirror is refused. Callers do their own retrying."""
        try:
            record = json.loads((self.url / OWNER).read_bytes())
            if record["format_version"] != FORMAT_VERSION:
                raise UserError(
                    f"{self.url} has format version {record['format_version']}. Upgrade pretrain-framework."
                )
            owner = Owner.model_validate(record)
        except (FileNotFoundError, NotADirectoryError):
            self._check_unused()
            return None
        except (ValueError, KeyError, TypeError):
            raise RunError(f"{self.url / OWNER} is damaged. Restore it, or name another checkpoint.mirror.") from None
        if owner.run != self._run_id() and (reason := self._why_foreign(owner)):
            raise ForeignMirrorError(
                f"checkpoint.mirror: {self.url} belongs to another run, {reason}. Give this run a mirror of its own."
            )
        return owner

    def outage(self) -> str | None:
        """Why the mirror does not answer within a few seconds, or None if it does."""
        try:
            in_background(self.owner).result(_PROBE_SECONDS)
        except Exception as error:
            if not (isinstance(error, OutageError) or is_transient(error)):
                raise
            return cause_of(error)
        return None

    def _check_unused(self) -> None:
        folder, found = self.folder, {entry.name for entry in entries(self.url)}
        for path in (folder.checkpoints, folder.exports, folder.final, *folder.description, *folder.history):
            if path.name in found:
                raise ForeignMirrorError(
                    f"checkpoint.mirror: {self.url} has {path.name} but no {OWNER}, so its files may be another run's. "
                    "Name a place that is not in use."
                )

    def _why_foreign(self, owner: Owner) -> str | None:
        """An empty disk holds nothing that names its run. So the run is known by its folder, or by its settings."""
        theirs = parse_config(owner.config)
        if checkpoints_in(self.folder.checkpoints) or exists(self.folder.final):
            return f"which trained in {theirs.run.dir}"
        # A checkpoint can tell a corpus that has moved from another one.
        paths = tuple(f"data.sources.{index}.path" for index in range(len(theirs.data.sources)) if owner.has_saved)
        changes = result_changes(theirs, self.config, paths) if theirs.run.dir != self.config.run.dir else []
        return f"which trained in {theirs.run.dir}, where {'; '.join(changes)}" if changes else None

    def _run_id(self) -> str | None:
        """A folder that is a download of the mirror has the mirror's own record."""
        if exists(self.folder.mirror_id):
            return read_bytes(self.folder.mirror_id).decode(errors="replace").strip("\0 \n")
        return read_optional_json(self.folder.path / OWNER).get("run")

    def claim(self, job: str) -> Owner:
        """Make the mirror this job's. Any other job that writes to it stops doing so."""
        earlier = self.owner()
        owner = Owner(
            format_version=FORMAT_VERSION,
            run=earlier.run if earlier else self._run_id() or uuid.uuid4().hex,
            job=job,
            has_saved=earlier is not None and earlier.has_saved,
            config=self.config.model_dump(mode="json"),
        )
        write_text(self.folder.mirror_id, f"{owner.run}\n")
        self.write_owner(owner)
        return owner

    def write_owner(self, owner: Owner) -> None:
        (self.url / OWNER).write_bytes(f"{owner.model_dump_json(indent=1)}\n".encode())

    def resume_candidates(self, local: list[Path]) -> list[Location]:
        """The checkpoints of the disk and the mirror, oldest first. In an outage, a disk that has any must do."""
        if not local:
            return [*self._only_copies()]
        if cause := self.outage():
            log.warning("%s does not answer (%s), so the job starts from its own disk", self.url, cause)
            return [*local]
        mirrored = checkpoints_in(self.checkpoints)
        ours, theirs = newest_state(local), newest_state(mirrored)
        if (undone := first_undone(ours, theirs)) < math.inf:  # The run has rolled back on another disk.
            local = [path for path in local if step_of(path) < min(undone, theirs.progress.step)]
        return self.candidates(local, ours)

    def candidates(self, local: Sequence[Path], state: State) -> list[Location]:
        """Those that lead to `state` or follow it. One on the disk comes after its copy, and so is tried first."""
        mirrored = [path for path in checkpoints_in(self.checkpoints) if not is_undone(path, state)]
        return sorted([*mirrored, *local], key=step_of)

    def _only_copies(self) -> list[RemotePath]:
        try:
            owner = retry(self.owner, f"reach {self.url}")
        except OutageError as error:
            raise OutageError(f"{self.folder.path} has no checkpoint, and its mirror may have one. {error}") from None
        found = checkpoints_in(self.checkpoints)
        if owner and owner.has_saved and not found and not exists(self.folder.final):
            raise RunError(
                f"The run has saved to {self.url}, but neither that nor {self.folder.path} holds a checkpoint. Nothing "
                "was changed. Restore one. To start again from step 1 on purpose, name another checkpoint.mirror."
            )
        return found

    def restore_history(self) -> None:
        names = {entry.name for entry in entries(self.url)}
        for path in self.folder.history:
            if path.name in names:
                (self.url / path.name).download(draft := temp_path(path))
                sync(draft)
                rename(draft, path)
        kept = [entry.name for entry in entries(self.url / "exports") if not exists(self.folder.exports / entry.name)]
        if kept:
            log.info("These exports stay in %s, and are not downloaded: %s", self.url, ", ".join(kept))


def newest_state(paths: Sequence[Location]) -> State:
    infos = filter(None, map(CheckpointInfo.read, reversed(paths)))
    return next((info.state for info in infos), State())


def first_undone(old: State, new: State) -> float:
    """The first step of `old` that a rollback on the way to `new` has undone, or infinity."""
    skipped = set(new.skips) - set(old.skips) if new.rollbacks > old.rollbacks else ()
    return min((first for first, _ in skipped if first <= old.progress.step), default=math.inf)


def is_undone(path: Location, state: State) -> bool:
    """The manifest is read only if a rollback may have reached it."""
    if not (state.rollbacks and any(first <= step_of(path) for first, _ in state.skips)):
        return False
    return first_undone(newest_state([path]), state) < math.inf


def quarantine_mirrored(path: RemotePath) -> str:
    """A damaged checkpoint stops counting once its manifest has another name."""
    retry(lambda: (path / MANIFEST).rename(path / DAMAGED_MANIFEST), f"rename {path / MANIFEST}")
    return f"{path.name}/{DAMAGED_MANIFEST}"
