"""A run's mirror: whose it is, which of its checkpoints count, and taking a run's history back from it.

A mirror is laid out as a run's folder. docs/mirror.md describes it, and upload.py keeps it up to date.
"""

import json
import logging
import math
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from framework.checkpoint.manifest import (
    MANIFEST,
    Checkpoint,
    CorruptCheckpointError,
    checkpoints_in,
    step_folders,
    step_of,
)
from framework.checkpoint.state import History
from framework.config import Config
from framework.config.changes import result_changes
from framework.config.loading import parse_config
from framework.migration.formats import migrate_mirror_record
from framework.run.retention import protect, protected_steps
from framework.system.errors import OutageError, RunError, UserError
from framework.system.files import entries, exists, is_copy, read_bytes, rename, sync, temp_path, write_text
from framework.system.remote import Location, RemotePath, remote_path
from framework.system.retry import cause_of, is_transient, retry
from framework.system.run_folder import RunFolder, read_optional_json
from framework.system.threads import in_background

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
OWNER = "mirror.json"
DAMAGED_MANIFEST = f"damaged-{MANIFEST}"
_PROBE_SECONDS = 10


class ForeignMirrorError(UserError):
    """The mirror is not this job's to write to."""


class CheckpointInfo(NamedTuple):
    """The part of a manifest that is kept in memory for each checkpoint."""

    checksum: str
    history: History
    is_kept: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        history = checkpoint.manifest.state.history
        return cls(checkpoint.manifest.checksum, history, checkpoint.is_kept)

    @classmethod
    def read(cls, path: Location) -> Self | None:
        """The info of the checkpoint at `path`, or None if that is incomplete or its manifest is damaged."""
        try:
            return cls.of(Checkpoint.open(path)) if exists(path / MANIFEST) else None
        except CorruptCheckpointError:
            return None


class Owner(BaseModel):
    """The content of mirror.json."""

    format_version: int
    run: str
    job: str
    has_saved: bool
    """Whether the mirror has ever had a complete checkpoint."""
    config: dict[str, Any]
    folders: list[str] = []
    """The absolute paths at which the run has had its folder."""
    parent: dict[str, Any] = {}
    """The run's parent.json."""
    kept: dict[int, CheckpointInfo] = {}
    """The complete checkpoints that are never deleted, by step. No job asks the mirror about these again."""
    exports: dict[str, str] = {}
    """The complete milestones, each with a digest of its training.json."""


class Mirror:
    def __init__(self, config: Config) -> None:
        assert config.checkpoint.mirror is not None
        self.config, self.folder = config, RunFolder(config.run.dir)
        self.url = remote_path(config.checkpoint.mirror, "checkpoint.mirror")
        self.checkpoints = self.url / self.folder.checkpoints.name

    def owner(self) -> Owner | None:
        """The mirror's record, or None if it is unused. Another run's mirror is refused. This does not retry."""
        try:
            record = json.loads((self.url / OWNER).read_bytes())
            if record["format_version"] != FORMAT_VERSION:
                raise UserError(
                    f"{self.url} has format version {record['format_version']}. Upgrade pretrain-framework."
                )
            owner = Owner.model_validate(migrate_mirror_record(record))
        except (FileNotFoundError, NotADirectoryError):
            self._check_unused()
            return None
        except (ValueError, KeyError, TypeError):
            raise RunError(f"{self.url / OWNER} is damaged. Restore it, or name another checkpoint.mirror.") from None
        if reason := self._why_foreign(owner):
            raise ForeignMirrorError(f"checkpoint.mirror: {self.url} belongs to another run, {reason}")
        return owner

    def _reach(self) -> Owner | None:
        return retry(self.owner, f"reach {self.url}")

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
        if (path := self.url.local) and not path.parent.is_dir():
            kind = OutageError if exists(self.folder.mirror_id) else UserError
            raise kind(f"checkpoint.mirror: {path.parent} does not exist. Mount its disk, or make that folder.")
        folder, found = self.folder, {entry.name for entry in entries(self.url)}
        for path in (folder.checkpoints, folder.exports, folder.final, *folder.description, *folder.history):
            if path.name in found:
                raise ForeignMirrorError(
                    f"checkpoint.mirror: {self.url} has {path.name} but no {OWNER}, so its files may be another run's. "
                    "Name a place that is not in use."
                )

    def _why_foreign(self, owner: Owner) -> str | None:
        """Why the mirror is another run's. Only a folder that it knows may differ from the run's settings."""
        theirs, here, advice = parse_config(owner.config), self.folder.path, "Give this run a mirror of its own."
        if _run_id(self.folder) != owner.run:
            if checkpoints_in(self.folder.checkpoints) or exists(self.folder.final):
                return f"which trained in {theirs.run.dir}. {advice}"
        elif str(here.resolve()) in owner.folders:
            return None
        elif exists(self.folder.mirror_id) and (originals := list(filter(self._is_copy_of, owner.folders))):
            return f"of whose folder, {originals[-1]}, this one is a copy. {advice}"
        if not owner.has_saved and theirs.run.dir == self.config.run.dir:
            return None
        # A checkpoint can tell a corpus that has moved from another one.
        free = tuple(f"data.sources.{index}.path" for index in range(len(theirs.data.sources)) if owner.has_saved)
        free += ("eval",)
        was, now = theirs.train.duration, self.config.train.duration
        if theirs.run.dir == self.config.run.dir and was.unit == now.unit and was.amount < now.amount:
            free += ("train.duration",)
        if not (changes := result_changes(theirs, self.config, free)):
            return None
        return (
            f"which trained in {theirs.run.dir}, where {'; '.join(changes)}. {advice} To change that run instead, "
            "start it once on this disk with the settings that it has."
        )

    def _is_copy_of(self, path: str) -> bool:
        return is_copy(self.folder.path, path) and _run_id(RunFolder(Path(path))) == _run_id(self.folder)

    def claim(self, job: str, parent: dict[str, Any]) -> Owner:
        """Make the mirror this job's. Any other job that writes to it stops doing so."""
        run = _run_id(self.folder) or uuid.uuid4().hex
        owner = self.owner() or Owner(format_version=FORMAT_VERSION, run=run, job=job, has_saved=False, config={})
        folders = list(dict.fromkeys([*owner.folders, str(self.folder.path.resolve())]))
        own = {"job": job, "config": self.config.model_dump(mode="json"), "folders": folders, "parent": parent}
        write_text(self.folder.mirror_id, f"{owner.run}\n")
        self.write_owner(owner := owner.model_copy(update=own))
        return owner

    def write_owner(self, owner: Owner) -> None:
        (self.url / OWNER).write_bytes(f"{owner.model_dump_json()}\n".encode())

    def resume_candidates(self, local: list[Path]) -> list[Location]:
        """The checkpoints of the disk and the mirror, oldest first. In an outage, a disk that has any must do."""
        if not local:
            return [*self._only_copies()]
        if cause := self.outage():
            log.warning("%s does not answer (%s), so the job starts from its own disk", self.url, cause)
            return [*local]
        mirrored = self.complete(self._reach())
        ours, theirs = newest_history(local), newest_history([*mirrored])
        if (undone := first_undone(ours, theirs)) < math.inf:  # The run has rolled back on another disk.
            local = [path for path in local if step_of(path) < min(undone, theirs.step)]
        return _in_order(mirrored, local, ours)

    def candidates(self, local: Sequence[Path], history: History) -> list[Location]:
        """The checkpoints of the disk and the mirror that lead to `history` or follow it."""
        return _in_order(self.complete(self._reach()), local, history)

    def complete(self, owner: Owner | None) -> dict[RemotePath, CheckpointInfo | None]:
        """The mirror's checkpoints, oldest first, each with what mirror.json says of it."""
        kept = owner.kept if owner else {}
        found = {path: kept.get(step_of(path)) for path in step_folders(self.checkpoints)}
        return {path: info for path, info in found.items() if info or exists(path / MANIFEST)}

    def _only_copies(self) -> list[RemotePath]:
        """The mirror's checkpoints, for a disk that has none."""
        try:
            owner = self._reach()
        except OutageError as error:
            raise OutageError(f"{self.folder.path} has no checkpoint, and its mirror may have one. {error}") from None
        found = [*self.complete(owner)]
        if owner and owner.has_saved and not found and not exists(self.folder.final):
            raise RunError(
                f"The run has saved to {self.url}, but neither that nor {self.folder.path} holds a checkpoint. Nothing "
                "was changed. Restore one. To start again from step 1 on purpose, name another checkpoint.mirror."
            )
        return found

    def restore_history(self) -> None:
        names, protected = {entry.name for entry in entries(self.url)}, protected_steps(self.folder)
        for path in self.folder.history:
            if path.name in names:
                (self.url / path.name).download(draft := temp_path(path))
                sync(draft)
                rename(draft, path)
        protect(self.folder, protected)
        kept = [entry.name for entry in entries(self.url / "exports") if not exists(self.folder.exports / entry.name)]
        if kept:
            log.info("These exports stay in %s, and are not downloaded: %s", self.url, ", ".join(kept))


def _run_id(folder: RunFolder) -> str | None:
    """The id of the run in a folder. A download of the mirror has it in the mirror's own record."""
    if exists(folder.mirror_id):
        return read_bytes(folder.mirror_id).decode(errors="replace").strip("\0 \n")
    return read_optional_json(folder.mirror_owner).get("run")


def _in_order(
    mirrored: Mapping[RemotePath, CheckpointInfo | None], local: Sequence[Path], history: History
) -> list[Location]:
    """The checkpoints that no rollback has undone, by step. One on the disk follows its copy, so is tried first."""

    def is_undone(path: RemotePath, info: CheckpointInfo | None) -> bool:
        if not (history.rollbacks and any(first <= step_of(path) for first, _ in history.skips)):
            return False
        return first_undone(info.history if info else newest_history([path]), history) < math.inf

    return sorted([*(path for path, info in mirrored.items() if not is_undone(path, info)), *local], key=step_of)


def newest_history(paths: Sequence[Location]) -> History:
    infos = filter(None, map(CheckpointInfo.read, reversed(paths)))
    return next((info.history for info in infos), History())


def first_undone(old: History, new: History) -> float:
    """The first step of `old` that a rollback on the way to `new` has undone, or infinity."""
    skipped = set(new.skips) - set(old.skips) if new.rollbacks > old.rollbacks else ()
    return min((first for first, _ in skipped if first <= old.step), default=math.inf)


def quarantine_mirrored(path: RemotePath) -> str:
    """Make a damaged checkpoint stop counting: mirror.json forgets it, and its manifest gets another name."""

    def set_aside() -> None:
        record = json.loads((file := path.parent.parent / OWNER).read_bytes())
        if record.get("kept", {}).pop(str(step_of(path)), None):
            file.write_bytes(json.dumps(record).encode())
        if exists(path / MANIFEST):
            (path / MANIFEST).rename(path / DAMAGED_MANIFEST)

    retry(set_aside, f"rename {path / MANIFEST}")
    return f"{path.name}/{DAMAGED_MANIFEST}"
