"""Keeping a mirror up to date with a run's folder, in an order that leaves it usable after a kill at any point."""

import hashlib
import json
import logging
import math
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from framework.checkpoint.manifest import MANIFEST, Checkpoint, CorruptCheckpointError, name_of, step_folders, step_of
from framework.checkpoint.reader import CheckpointReader
from framework.checkpoint.state import History
from framework.checkpoint.writer import is_of_checkpoint
from framework.data.encoder import digest
from framework.export.provenance import (
    PROVENANCE,
    CorruptExportError,
    is_of_export,
    provenance_of,
    verify_export,
    verify_exported_file,
)
from framework.migration.formats import predates_file_lists
from framework.run.mirror import DAMAGED_MANIFEST, CheckpointInfo, ForeignMirrorError, Mirror, Owner, first_undone
from framework.run.retention import earlier_final_name, expendable, milestones_in, protected_steps, undone_name
from framework.system.errors import Failure, OutageError, RunError
from framework.system.files import changed_at, entries, exists, fence, read_bytes
from framework.system.remote import Location, RemotePath
from framework.system.retry import cause_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Transfer:
    """The files of a checkpoint or an export that have yet to go up."""

    source: Path
    target: RemotePath
    names: list[str]

    def send(self, share: slice, is_cancelled: Callable[[], bool]) -> tuple[list[str], Exception | None]:
        """Upload a share of the files. It returns the names of those that went up, and why the rest did not.

        Each is verified first, since a damaged checkpoint must not push a good one out of the mirror.
        """
        sent: list[str] = []
        try:
            reader = CheckpointReader(Checkpoint.open(self.source)) if exists(self.source / MANIFEST) else None
            checksums = provenance_of(self.source).get("files", {})
            for name in self.names[share]:
                if reader:
                    reader.verify_file(name)
                elif name in checksums:
                    verify_exported_file(self.source, name, checksums[name])
                fence()
                (self.target / name).upload(self.source / name)
                sent.append(name)
                if is_cancelled():
                    raise RunError("the job is ending")
        except Exception as error:  # noqa: BLE001 - It goes to rank 0, and a library's own kind cannot be sent.
            return sent, error if isinstance(error, Failure | FileNotFoundError) else RunError(cause_of(error))
        return sent, None


class Uploaded(NamedTuple):
    step: int
    seconds: float


class MirrorUpdater:
    """What rank 0 uploads and deletes, and in which order.

    `send` carries out a transfer, and removes from its `names` those that have arrived. The methods take the
    checkpoint that the job last saved or loaded, once that one's milestones are exported.
    """

    def __init__(self, mirror: Mirror, job: str, parent: dict[str, Any], send: Callable[[Transfer], None]) -> None:
        self._mirror, self._folder, self._job, self._parent, self._send = mirror, mirror.folder, job, parent, send
        self._owner: Owner | None = None
        self._mirrored: dict[RemotePath, CheckpointInfo] = {}
        """The mirror's complete checkpoints. Each manifest is read once."""
        self._transfers: dict[RemotePath, tuple[object, Transfer]] = {}
        """Each upload in progress, with a fingerprint of its content. A second attempt sends only what is left."""
        self._sent: dict[RemotePath, object] = {}
        """A digest of what each export and each file of the history held when it went up."""
        self._examined: dict[Path, tuple[float, str | None]] = {}
        """The disk's folders that are not to go up, each with its marker's modification time, and any damage."""
        self.in_use: tuple[Location, ...] = ()
        """The checkpoints that are going up. If rotation took them, a slow link would never complete one."""
        self.latest: Uploaded | None = None

    def claim(self) -> Owner:
        """Take the mirror, or check that it is still this job's. One that somebody has emptied is filled anew."""
        if not (self._owner and (owner := self._mirror.owner())):
            owner, exports = self._mirror.claim(self._job, self._parent), self._mirror.url / self._folder.exports.name
            self._mirrored, self._transfers, self._examined = {}, {}, {}
            self._sent = {path: owner.exports[path.name] for path in entries(exports) if path.name in owner.exports}
        elif owner.job != self._job:
            raise ForeignMirrorError(f"another job has taken over {self._mirror.url}")
        self._owner = owner
        return owner

    def _amend(self, **facts: Any) -> None:
        """Change mirror.json, unless another job has taken it over in the meantime."""
        assert self._owner is not None
        if any(getattr(self._owner, name) != value for name, value in facts.items()):
            self._mirror.write_owner(owner := self.claim().model_copy(update=facts))
            self._owner = owner

    def _list_checkpoints(self) -> None:
        complete = self._mirror.complete(self._owner)
        infos = {path: self._mirrored.get(path) or info or CheckpointInfo.read(path) for path, info in complete.items()}
        self._mirrored = {path: info for path, info in infos.items() if info}

    def update(self, newest: Location) -> None:
        """Upload what a new disk would need: the checkpoint, its exports and history, and those that the run keeps."""
        with self._sparing(newest):
            self.claim()
            self._list_checkpoints()
            if not (info := CheckpointInfo.read(newest)):
                return  # A rollback has removed it.
            step, url, config = info.history.step, self._mirror.url, self._mirror.config
            if later := [path for path in self._valid(info.history) if step_of(path) > step]:
                raise OutageError(f"it is left as it is until this job has passed {later[-1]}")
            self._keep_earlier_final(step)
            for folder in (*milestones_in(self._folder.exports), *self._folder.exports.glob(earlier_final_name("*"))):
                self._upload_export(folder, url / self._folder.exports.name / folder.name, step)
            self._protect_only_copy(newest, info)
            local = self._local(step)
            spare = set(expendable(local, config, set(config.checkpoint.keep_steps), info.history.changed_at, keep=1))
            for path in reversed(local):
                if path not in spare:
                    self._upload_checkpoint(path, newest, info)
            self._upload_export(self._folder.final, url / self._folder.final.name, step)
            if self._mirrored.get(self._mirror.checkpoints / newest.name) == info:
                self._upload_history(newest, info)
                self._rotate(info.history)

    def backfill(self, newest: Location, *, only_protected: bool) -> bool:
        """Upload one older checkpoint that the mirror lacks and would keep, and say whether there was one."""
        self.claim()
        if not (info := CheckpointInfo.read(newest)):
            return False
        local = self._local(step_of(newest))
        together = sorted({*self._mirrored, *(self._mirror.checkpoints / path.name for path in local)}, key=step_of)
        protected, keep = self._protected(together), 1 if only_protected else None
        spare = set(map(step_of, expendable(together, self._mirror.config, protected, info.history.changed_at, keep)))
        if any(self._upload_checkpoint(path, newest, info) for path in reversed(local) if step_of(path) not in spare):
            self._rotate(info.history)
            return True
        return False

    def damage(self, newest: Location) -> str | None:
        """Why the mirror lacks an export, the newest checkpoint or a protected one, although all uploads are over."""
        needed = {step_of(newest), *protected_steps(self._folder)} - set(map(step_of, self._mirrored))
        for path, (version, damage) in list(self._examined.items()):
            is_checkpoint = path.parent == self._folder.checkpoints
            if not damage or (is_checkpoint and step_of(path) not in needed):
                continue
            if exists(path) and version == changed_at(path / (MANIFEST if is_checkpoint else PROVENANCE)):
                return damage
        return None

    def _protected(self, paths: Iterable[RemotePath]) -> set[int]:
        assert self._owner is not None
        by_config = filter(self._mirror.config.checkpoint.protects, map(step_of, paths))
        by_manifest = (step_of(path) for path, info in self._mirrored.items() if info.is_kept)
        return {*by_config, *by_manifest, *self._owner.kept, *protected_steps(self._folder)}

    def _protect_only_copy(self, newest: Location, info: CheckpointInfo) -> None:
        """If `newest` is about to replace the mirror's only checkpoint, an older one goes up first."""
        if len(self._mirrored) == 1 and self._mirrored.get(self._mirror.checkpoints / newest.name) not in (None, info):
            for path in self._local(step_of(newest) - 1)[-1:]:
                self._upload_checkpoint(path, newest, info)

    def _local(self, through: int) -> list[Path]:
        return [path for path in step_folders(self._folder.checkpoints) if step_of(path) <= through]

    def _valid(self, history: History) -> list[RemotePath]:
        """The mirror's checkpoints that no rollback on the way to `history` has undone."""
        valid = (path for path, info in self._mirrored.items() if math.isinf(first_undone(info.history, history)))
        return sorted(valid, key=step_of)

    @contextmanager
    def _sparing(self, path: Location) -> Iterator[None]:
        before, self.in_use = self.in_use, (*self.in_use, path)
        try:
            yield
        finally:
            self.in_use = before

    def _upload_checkpoint(self, path: Path, newest: Location, newest_info: CheckpointInfo) -> bool:
        """Upload a checkpoint unless it is there or damaged, and return whether the mirror has gained it."""
        target, began = self._mirror.checkpoints / path.name, time.perf_counter()
        if self._is_examined(path, version := changed_at(path / MANIFEST)):
            return False
        try:
            with self._sparing(path):
                manifest, checkpoint = read_bytes(path / MANIFEST), Checkpoint.open(path)
                info = CheckpointInfo.of(checkpoint)
                if self._mirrored.get(target) == info:
                    self._examined[path] = version, None
                    return False
                if target in self._mirrored:  # Its copy in the mirror is about to go.
                    CheckpointReader(checkpoint).verify()
                    self._set_aside_undone(newest_info)
                self._transfer(info.checksum, Transfer(path, target, list(checkpoint.files)), MANIFEST)
        except (CorruptCheckpointError, FileNotFoundError) as error:
            if changed_at(path / MANIFEST) != version:  # A rollback or rotation has taken it.
                return False
            if isinstance(error, FileNotFoundError) and version:
                raise
            self._pass_over(path, version, error)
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
        provenance, version = provenance_of(folder), changed_at(folder / PROVENANCE)
        is_known = self._sent.get(target) == digest(provenance) or self._is_examined(folder, version)
        if provenance.get("step", math.inf) > through or is_known:
            return
        if (theirs := provenance_of(target)) != provenance:
            present = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
            names = sorted({*present, *provenance.get("files", ())} - {PROVENANCE})
            try:
                if theirs:  # They are about to go.
                    verify_export(folder)
                self._transfer(provenance, Transfer(folder, target, names), PROVENANCE)
            except CorruptExportError as error:
                self._pass_over(folder, version, error)
                return
            if provenance_of(folder) != provenance:  # A rollback has undone it meanwhile.
                return
            (target / PROVENANCE).write_bytes(f"{json.dumps(provenance, indent=2)}\n".encode())
        self._sent[target] = digest(provenance)

    def _is_examined(self, folder: Path, version: float) -> bool:
        return folder in self._examined and self._examined[folder][0] == version

    def _pass_over(self, folder: Path, version: float, damage: Exception) -> None:
        log.warning("%s. It is not mirrored.", damage)
        self._examined[folder] = version, str(damage)

    def _transfer(self, content: object, transfer: Transfer, marker: str) -> None:
        if (target := transfer.target) not in self._transfers or self._transfers[target][0] != content:
            self._remove(target, marker)
            self._transfers[target] = content, transfer
        self._send(self._transfers[target][1])

    def _upload_history(self, newest: Location, info: CheckpointInfo) -> bool:
        """Upload the history, before each manifest so that it covers every checkpoint that counts.

        A rollback deletes checkpoints before it cuts the history. So if `newest` outlasts a copy, that has its steps.
        """
        folder, train_log = self._folder, self._mirror.config.log_dir / "train.log"
        files = [*folder.history, folder.config, folder.status_file, *filter(Path.is_file, folder.model.rglob("*"))]
        sources = {str(path.relative_to(folder.path)): path for path in filter(exists, files)}
        for name in [name for name in sources if name.endswith(".safetensors")]:  # These are large, and never change.
            if (target := self._mirror.url / name) not in self._sent and not exists(target):
                target.replace_with(sources[name])
            self._sent[target] = sources.pop(name)
        sources |= {_log_name(train_log): train_log} if exists(train_log) else {}
        with TemporaryDirectory(prefix=".history.", suffix=".tmp", dir=folder.path) as scratch:
            copies = {
                self._mirror.url / name: Path(shutil.copyfile(path, Path(scratch, str(number))))
                for number, (name, path) in enumerate(sources.items())
            }
            if CheckpointInfo.read(newest) != info:
                return False
            self._set_aside_undone(info)
            for target, copy in copies.items():
                with copy.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").digest()
                if self._sent.get(target) != content:
                    target.replace_with(copy)
                    self._sent[target] = content
        return True

    def _set_aside_undone(self, newest: CheckpointInfo) -> None:
        """Delete the checkpoints that a rollback has undone. A protected one stays under another name."""
        for path in self._mirrored.keys() - self._valid(newest.history):
            if step_of(path) in self._protected([path]):
                _copy(path, path.parent / f"{undone_name(path)}-{self._mirrored[path].checksum[:8]}", MANIFEST)
            log.info("Deleting %s, because its step is undone", path)
            self._remove(path, MANIFEST)

    def _keep_earlier_final(self, step: int) -> None:
        """Move the mirror's `final/` into `exports/` if the run is extended. The disk may have lost its own."""
        final = self._mirror.url / self._folder.final.name
        if (earlier := provenance_of(final).get("step", step)) < step:
            kept = self._mirror.url / self._folder.exports.name / earlier_final_name(name_of(earlier))
            _copy(final, kept, PROVENANCE)
            self._remove(final, PROVENANCE)

    def _rotate(self, newest: History) -> None:
        """Delete old and half-sent checkpoints. Damaged ones stay, and do not count towards `checkpoint.keep`."""
        protected, exports = self._protected(self._mirrored), self._mirror.url / self._folder.exports.name
        self._amend(
            has_saved=True,
            kept={step_of(path): info for path, info in self._mirrored.items() if step_of(path) in protected},
            exports={path.name: content for path, content in self._sent.items() if path.parent == exports},
        )
        for path in step_folders(self._mirror.checkpoints):
            if path not in self._mirrored and not any(exists(path / name) for name in (MANIFEST, DAMAGED_MANIFEST)):
                self._remove(path, MANIFEST)
        config = self._mirror.config
        for path in expendable(sorted(self._mirrored, key=step_of), config, protected, newest.changed_at):
            log.info("Deleting %s, because checkpoint.keep is %d", path, config.checkpoint.keep)
            self._remove(path, MANIFEST)

    def _remove(self, folder: RemotePath, marker: str) -> None:
        """Delete a checkpoint or an export, its marker first so that it stops counting. The user's files stay."""
        assert self._owner is not None
        fence()
        is_ours = is_of_checkpoint if marker == MANIFEST else partial(_is_exported, provenance_of(folder))
        if marker == MANIFEST:
            self._amend(kept={step: info for step, info in self._owner.kept.items() if step != step_of(folder)})
        else:
            self._amend(exports={name: each for name, each in self._owner.exports.items() if name != folder.name})
        (folder / marker).remove()
        for known in (self._mirrored, self._sent, self._transfers):
            known.pop(folder, None)
        found = entries(folder)
        ours = [entry for entry in found if is_ours(entry.name)]
        for each in [folder] if ours == found else ours:
            each.remove()


def _is_exported(provenance: dict[str, Any], name: str) -> bool:
    """Whether a file in a mirror is of an export. One that is half sent has no training.json yet."""
    is_weights = bool(re.match(r"adapter_|model.*\.safetensors", name))
    return is_weights or is_of_export(provenance, name) or predates_file_lists(provenance)


def _copy(folder: RemotePath, target: RemotePath, marker: str) -> None:
    for file in sorted(folder.files(), key=lambda file: file.name == marker):
        (target / file.url.removeprefix(f"{folder}/")).copy_from(file)


def _log_name(train_log: Path) -> str:
    """The log's name in the mirror, from the time of its first line. Each disk of a run has a log of its own."""
    with train_log.open(encoding="utf-8", errors="replace") as file:
        return f"logs/train-{'-'.join(re.findall(r'[0-9]+', file.read(19)))}.log"
