"""Bringing a mirror up to date with a run's folder, in an order that leaves it usable after a kill at any point."""

import hashlib
import json
import logging
import math
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from framework.checkpoint.export import PROVENANCE, provenance_of
from framework.checkpoint.manifest import (
    MANIFEST,
    Checkpoint,
    CorruptCheckpointError,
    checkpoints_in,
    name_of,
    step_folders,
    step_of,
)
from framework.checkpoint.mirror import (
    DAMAGED_MANIFEST,
    CheckpointInfo,
    ForeignMirrorError,
    Mirror,
    Owner,
    first_undone,
)
from framework.checkpoint.reader import CheckpointReader
from framework.checkpoint.retention import earlier_final_name, expendable, milestones_in
from framework.checkpoint.state import State
from framework.storage.files import changed_at, exists, fence, read_bytes
from framework.storage.remote import Location, RemotePath

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Transfer:
    """The files of a checkpoint or an export that have yet to go up."""

    source: Path
    target: RemotePath
    names: list[str]

    def run(self) -> Iterator[str]:
        """Yield each name once its file is there. A damaged checkpoint must not push a good one out of the mirror."""
        reader = CheckpointReader(Checkpoint.open(self.source)) if exists(self.source / MANIFEST) else None
        for name in self.names:
            if reader:
                reader.verify_file(name)
            fence()
            (self.target / name).upload(self.source / name)
            yield name


class Uploaded(NamedTuple):
    step: int
    seconds: float


class MirrorUpdater:
    """Only rank 0 has one. `send` carries out a transfer, and removes from its `names` those that have arrived.

    Its methods take the checkpoint that the job last saved or loaded, once that one's milestones are exported.
    """

    def __init__(self, mirror: Mirror, job: str, send: Callable[[Transfer], None]) -> None:
        self._mirror, self._folder, self._job, self._send = mirror, mirror.folder, job, send
        self._owner: Owner | None = None
        self._mirrored: dict[RemotePath, CheckpointInfo] = {}
        """The mirror's complete checkpoints. Each manifest is read once."""
        self._transfers: dict[RemotePath, tuple[object, Transfer]] = {}
        """Each comes after what identifies its content, so that a second attempt sends only the files that are left."""
        self._sent: dict[RemotePath, object] = {}
        """What each export and each file of the history held when it went up."""
        self._examined: set[tuple[Path, float]] = set()
        """The disk's checkpoints that need no upload, each with the time of its manifest."""
        self.in_use: tuple[Location, ...] = ()
        """Rotation spares these. If it took a checkpoint that is going up, a slow link would never complete one."""
        self.latest: Uploaded | None = None

    def claim(self) -> None:
        """A mirror that somebody has emptied is filled anew."""
        if not (self._owner and (owner := self._mirror.owner())):
            self._owner, self._mirrored = self._mirror.claim(self._job), {}
            self._transfers, self._sent, self._examined = {}, {}, set()
        elif owner.job != self._job:
            raise ForeignMirrorError(f"another job has taken over {self._mirror.url}")

    def _list_checkpoints(self) -> None:
        complete = checkpoints_in(self._mirror.checkpoints)
        infos = {path: self._mirrored.get(path) or CheckpointInfo.read(path) for path in complete}
        self._mirrored = {path: info for path, info in infos.items() if info}

    def update(self, newest: Location) -> None:
        """Upload what a new disk would need: the checkpoint, its exports and history, and those that the run keeps."""
        with self._sparing(newest):
            self.claim()
            self._list_checkpoints()
            if not (info := CheckpointInfo.read(newest)):
                return  # A rollback has removed it.
            step, url = info.state.progress.step, self._mirror.url
            if later := [path for path in self._valid(info.state) if step_of(path) > step]:
                raise ForeignMirrorError(f"it is left as it is until this job has passed {later[-1]}")
            self._keep_earlier_final(step)
            for folder in (*milestones_in(self._folder.exports), *self._folder.exports.glob(earlier_final_name("*"))):
                self._upload_export(folder, url / self._folder.exports.name / folder.name, step)
            self._protect_only_copy(newest, info)
            local = self._local(step)
            spare = expendable(local, self._mirror.config, keep=1)
            for path in reversed(local):
                if path not in spare:
                    self._upload_checkpoint(path, newest, info)
            self._upload_export(self._folder.final, url / self._folder.final.name, step)
            if self._mirrored.get(self._mirror.checkpoints / newest.name) == info:
                self._upload_history(newest, info)
                self._record_first_save()
                self._rotate()

    def backfill(self, newest: Location) -> bool:
        """Upload one older checkpoint that the mirror lacks and would keep, and say whether there was one."""
        self.claim()
        if not (info := CheckpointInfo.read(newest)):
            return False
        local = self._local(step_of(newest))
        together = sorted({*self._mirrored, *(self._mirror.checkpoints / path.name for path in local)}, key=step_of)
        spare = {path.name for path in expendable(together, self._mirror.config)}
        if any(self._upload_checkpoint(path, newest, info) for path in reversed(local) if path.name not in spare):
            self._rotate()
            return True
        return False

    def _record_first_save(self) -> None:
        if self._owner and not self._owner.has_saved:
            self._mirror.write_owner(owner := self._owner.model_copy(update={"has_saved": True}))
            self._owner = owner

    def _protect_only_copy(self, newest: Location, info: CheckpointInfo) -> None:
        """If `newest` is about to replace the mirror's only checkpoint, an older one goes up first."""
        if len(self._mirrored) == 1 and self._mirrored.get(self._mirror.checkpoints / newest.name) not in (None, info):
            for path in self._local(step_of(newest) - 1)[-1:]:
                self._upload_checkpoint(path, newest, info)

    def _local(self, through: int) -> list[Path]:
        return [path for path in step_folders(self._folder.checkpoints) if step_of(path) <= through]

    def _valid(self, state: State) -> list[RemotePath]:
        """The mirror's checkpoints that no rollback on the way to `state` has undone."""
        valid = (path for path, info in self._mirrored.items() if math.isinf(first_undone(info.state, state)))
        return sorted(valid, key=step_of)

    @contextmanager
    def _sparing(self, path: Location) -> Iterator[None]:
        before, self.in_use = self.in_use, (*self.in_use, path)
        try:
            yield
        finally:
            self.in_use = before

    def _upload_checkpoint(self, path: Path, newest: Location, newest_info: CheckpointInfo) -> bool:
        """It returns whether the mirror has gained the checkpoint."""
        target, began = self._mirror.checkpoints / path.name, time.perf_counter()
        if (version := (path, changed_at(path / MANIFEST))) in self._examined:
            return False
        try:
            with self._sparing(path):
                manifest, checkpoint = read_bytes(path / MANIFEST), Checkpoint.open(path)
                info = CheckpointInfo.of(checkpoint)
                if self._mirrored.get(target) == info:
                    self._examined.add(version)
                    return False
                self._transfer(info.checksum, Transfer(path, target, list(checkpoint.files)), MANIFEST)
        except (CorruptCheckpointError, FileNotFoundError) as error:
            if changed_at(path / MANIFEST) != version[1]:  # A rollback or rotation has taken it.
                return False
            if isinstance(error, FileNotFoundError) and version[1]:
                raise
            log.warning("%s. It is not mirrored.", error)
            self._examined.add(version)
            return False
        if not self._upload_history(newest, newest_info):
            return False
        (target / MANIFEST).write_bytes(manifest)
        self._mirrored[target], uploaded = info, Uploaded(step_of(path), time.perf_counter() - began)
        self.latest = uploaded if path == newest else self.latest
        earlier = "" if path == newest else "the earlier "
        log.info(f"Mirrored {earlier}step {uploaded.step} to {target} in {uploaded.seconds:.2f} s")
        return True

    def _upload_export(self, folder: Path, target: RemotePath, through: int) -> None:
        provenance = provenance_of(folder)
        if provenance.get("step", math.inf) > through or self._sent.get(target) == provenance:
            return
        if provenance_of(target) != provenance:
            names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
            self._transfer(
                provenance, Transfer(folder, target, [name for name in names if name != PROVENANCE]), PROVENANCE
            )
            if provenance_of(folder) != provenance:  # A rollback has undone it meanwhile.
                return
            (target / PROVENANCE).write_bytes(f"{json.dumps(provenance, indent=2)}\n".encode())
        self._sent[target] = provenance

    def _transfer(self, content: object, transfer: Transfer, marker: str) -> None:
        if (target := transfer.target) not in self._transfers or self._transfers[target][0] != content:
            self._remove(target, marker)
            self._transfers[target] = content, transfer
        self._send(self._transfers[target][1])

    def _upload_history(self, newest: Location, info: CheckpointInfo) -> bool:
        """The history must cover every checkpoint that counts, so it goes up before each manifest.

        A rollback deletes checkpoints before it cuts the history. So if `newest` outlasts a copy, that has its steps.
        """
        folder, train_log = self._folder, self._mirror.config.log_dir / "train.log"
        files = [*folder.history, folder.config, folder.status_file, *filter(Path.is_file, folder.model.rglob("*"))]
        sources = {str(path.relative_to(folder.path)): path for path in filter(exists, files)}
        sources |= {_log_name(train_log): train_log} if exists(train_log) else {}
        with TemporaryDirectory(prefix=".history.", suffix=".tmp", dir=folder.path) as scratch:
            copies = {
                self._mirror.url / name: Path(shutil.copyfile(path, Path(scratch, str(number))))
                for number, (name, path) in enumerate(sources.items())
            }
            if CheckpointInfo.read(newest) != info:
                return False
            for undone in self._mirrored.keys() - self._valid(info.state):
                self._remove(undone, MANIFEST)
            for target, copy in copies.items():
                with copy.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").digest()
                if self._sent.get(target) != digest:
                    target.replace_with(copy)
                    self._sent[target] = digest
        return True

    def _keep_earlier_final(self, step: int) -> None:
        """A run that is extended does in the mirror what it does on its disk, which may since have lost `final/`."""
        final = self._mirror.url / self._folder.final.name
        if (earlier := provenance_of(final).get("step", step)) < step:
            kept = self._mirror.url / self._folder.exports.name / earlier_final_name(name_of(earlier))
            for file in sorted(final.files(), key=lambda file: file.name == PROVENANCE):
                (kept / file.url.removeprefix(f"{final}/")).copy_from(file)
            self._remove(final, PROVENANCE)

    def _rotate(self) -> None:
        """Only complete checkpoints count towards `checkpoint.keep`. Damaged ones stay, as they do on the disk."""
        for path in step_folders(self._mirror.checkpoints):
            if path not in self._mirrored and not any(exists(path / name) for name in (MANIFEST, DAMAGED_MANIFEST)):
                self._remove(path, MANIFEST)
        for path in expendable(sorted(self._mirrored, key=step_of), self._mirror.config):
            self._remove(path, MANIFEST)

    def _remove(self, folder: RemotePath, marker: str) -> None:
        """The folder stops counting before it loses a file."""
        fence()
        (folder / marker).remove()
        for known in (self._mirrored, self._sent, self._transfers):
            known.pop(folder, None)
        folder.remove()


def _log_name(train_log: Path) -> str:
    """Each disk that a run has had holds another part of its log, which is named for the time of its first line."""
    with train_log.open(encoding="utf-8", errors="replace") as file:
        return f"logs/train-{'-'.join(re.findall(r'[0-9]+', file.read(19)))}.log"
