"""A run's mirror: whose it is, which of its checkpoints count, and taking a run's history back from it.

A mirror is laid out as a run's folder. docs/mirror.md describes it, and upload.py keeps it up to date.
"""

import json
import logging
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

from framework.checkpoint.config_changes import result_changes
from framework.checkpoint.manifest import MANIFEST, Checkpoint, CorruptCheckpointError, checkpoints_in, step_of
from framework.checkpoint.state import State
from framework.config import Config
from framework.config.loading import parse_config
from framework.errors import OutageError, RunError, UserError
from framework.storage.files import entries, exists, read_bytes, rename, sync, temp_path, write_text
from framework.storage.remote import Location, RemotePath, remote_path
from framework.storage.retry import cause_of, is_transient, retry
from framework.storage.run_folder import RunFolder
from framework.threads import in_background

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
OWNER = "mirror.json"
DAMAGED_MANIFEST = f"damaged-{MANIFEST}"
_PROBE_SECONDS = 10
"""A job that has a checkpoint on its disk waits no longer than this for the mirror's answer."""


class ForeignMirrorError(UserError):
    """The mirror is not this job's to write to."""


class Summary(NamedTuple):
    """What the mirror needs of a checkpoint's manifest."""

    checksum: str
    state: State

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint.manifest["checksum"], State.from_json(checkpoint.manifest["state"]))


class Mirror:
    def __init__(self, config: Config) -> None:
        assert config.checkpoint.mirror is not None
        self.config, self.folder = config, RunFolder(config.run.dir)
        self.url = remote_path(config.checkpoint.mirror, "checkpoint.mirror")
        self.checkpoints = self.url / self.folder.checkpoints.name
        self.summaries: dict[Location, Summary] = {}

    def owner(self) -> dict[str, Any]:
        """The content of mirror.json, or nothing if the mirror is unused. Another run's mirror is refused.

        This is not retried, since it is the first request of all that use the mirror, and their patience differs.
        """
        try:
            owner = json.loads((self.url / OWNER).read_bytes())
            version = owner["format_version"]
        except (FileNotFoundError, NotADirectoryError):
            return self._check_unused()
        except (ValueError, KeyError, TypeError):
            raise RunError(f"{self.url / OWNER} is damaged. Restore it, or name another checkpoint.mirror.") from None
        if version != FORMAT_VERSION:
            raise UserError(f"{self.url} has format version {version}. Upgrade pretrain-framework.")
        if owner["run"] != self._run_id() and (reason := self._why_foreign(parse_config(owner["config"]))):
            raise ForeignMirrorError(
                f"checkpoint.mirror: {self.url} belongs to another run, {reason}. Give this run a mirror of its own."
            )
        return owner

    def _check_unused(self) -> dict[str, Any]:
        folder, found = self.folder, {entry.name for entry in entries(self.url)}
        for path in (folder.checkpoints, folder.exports, folder.final, *folder.description, *folder.history):
            if path.name in found:
                raise ForeignMirrorError(
                    f"checkpoint.mirror: {self.url} has {path.name} but no {OWNER}, so its files may be another run's. "
                    "Name a place that is not in use."
                )
        return {}

    def _why_foreign(self, theirs: Config) -> str | None:
        """An empty disk holds nothing that names its run. So the run is known by its folder, or by its settings."""
        if checkpoints_in(self.folder.checkpoints) or exists(self.folder.final):
            return f"which trained in {theirs.run.dir}"
        moved = tuple(f"data.sources.{index}.path" for index in range(len(theirs.data.sources)))
        changes = result_changes(theirs, self.config, moved) if theirs.run.dir != self.config.run.dir else []
        return f"which trained in {theirs.run.dir}, where {'; '.join(changes)}" if changes else None

    def _run_id(self) -> str | None:
        return read_bytes(self.folder.mirror_id).decode().strip("\0 \n") if exists(self.folder.mirror_id) else None

    def claim(self, job: str) -> None:
        """Make the mirror this job's. Any other job that writes to it stops doing so."""
        run = self.owner().get("run") or self._run_id() or uuid.uuid4().hex
        write_text(self.folder.mirror_id, f"{run}\n")
        owner = {
            "format_version": FORMAT_VERSION,
            "run": run,
            "job": job,
            "config": self.config.model_dump(mode="json"),
        }
        with TemporaryDirectory() as scratch:
            (file := Path(scratch, OWNER)).write_text(json.dumps(owner, indent=1) + "\n")
            (self.url / OWNER).replace_with(file)

    def checkpoints_beside(self, local: list[Path]) -> list[RemotePath]:
        """Those that a job may resume from. It does without them in an outage, unless its disk has none."""
        if not local:
            try:
                retry(self.owner, f"reach {self.url}")
            except OutageError as error:
                raise OutageError(
                    f"{self.folder.path} has no checkpoint, and its mirror may have one. {error}"
                ) from None
            return checkpoints_in(self.checkpoints)
        try:
            in_background(self.owner).result(_PROBE_SECONDS)
            newest = self.summary_of(local[-1])
            return self.not_undone(newest.state) if newest else checkpoints_in(self.checkpoints)
        except Exception as error:
            if not (isinstance(error, OutageError) or is_transient(error)):
                raise
            log.warning("%s does not answer (%s), so the job starts from its own disk", self.url, cause_of(error))
            return []

    def summary_of(self, path: Location) -> Summary | None:
        """None if the checkpoint is incomplete, or its manifest is damaged."""
        try:
            if path not in self.summaries and exists(path / MANIFEST):
                self.summaries[path] = Summary.of(Checkpoint.open(path))
        except CorruptCheckpointError:
            return None
        return self.summaries.get(path)

    def not_undone(self, state: State) -> list[RemotePath]:
        return [path for path in checkpoints_in(self.checkpoints) if not self.is_undone(path, state)]

    def is_undone(self, path: RemotePath, state: State) -> bool:
        """Whether a rollback on the way to `state` has undone the checkpoint, which then lacks its skipped range."""
        skips = {skip for skip in state.skips if skip[0] <= (step_of(path) or 0)} if state.rollbacks else None
        if not (skips and (summary := self.summary_of(path))):
            return False
        return summary.state.rollbacks < state.rollbacks and not skips <= set(summary.state.skips)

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


def set_aside(path: RemotePath) -> str:
    """A damaged checkpoint stops counting once its manifest has another name."""
    retry(lambda: (path / MANIFEST).rename(path / DAMAGED_MANIFEST), f"set {path} aside")
    return f"{path.name}/{DAMAGED_MANIFEST}"
