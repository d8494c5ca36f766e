"""Bringing a mirror up to date with a run's folder, in an order that leaves it usable after a kill at any point."""

import hashlib
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from framework.checkpoint.export import PROVENANCE, provenance_of
from framework.checkpoint.manifest import MANIFEST, Checkpoint, CorruptCheckpointError, name_of, step_folders, step_of
from framework.checkpoint.mirror import DAMAGED_MANIFEST, ForeignMirrorError, Mirror, Summary
from framework.checkpoint.reader import CheckpointReader
from framework.checkpoint.retention import earlier_final_name, expendable, milestones_in
from framework.checkpoint.state import State
from framework.storage.files import entries, exists, fence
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
    """Only rank 0 has one. `send` carries out a transfer, and removes from its `names` those that have arrived."""

    def __init__(self, mirror: Mirror, job: str, send: Callable[[Transfer], None]) -> None:
        self._mirror, self._folder, self._job, self._send = mirror, mirror.folder, job, send
        self._has_claimed = False
        self._transfers: dict[object, Transfer] = {}
        """By content, so that an attempt after an outage sends only the files that are left."""
        self._sent: dict[RemotePath, object] = {}
        """What each export and each file of the history held when it went up."""
        self._damaged: set[str] = set()
        self.reading: Path | None = None
        """The checkpoint that is going up. If rotation took it, a slow link would never complete one."""
        self.latest: Uploaded | None = None

    def claim(self) -> None:
        """A mirror that somebody has emptied is filled anew."""
        if not (self._has_claimed and (owner := self._mirror.owner())):
            self._mirror.claim(self._job)
            self._has_claimed, self._mirror.summaries, self._transfers, self._sent = True, {}, {}, {}
        elif owner["job"] != self._job:
            raise ForeignMirrorError(f"another job has taken over {self._mirror.url}")

    def update(self, newest: Location) -> None:
        """`newest` is the checkpoint that the job last saved or loaded. Its milestones have been exported."""
        self.claim()
        mirror = self._mirror
        if not exists(newest / MANIFEST) or not (head := self._local_summary(newest)):
            return  # A rollback has removed it.
        if ahead := [path for path, each in self._complete().items() if _place(each.state) > _place(head.state)]:
            log.warning("The mirror is left as it is until this job has passed %s", ahead[-1])
            return
        self._keep_earlier_final(head.state)
        for folder in (*milestones_in(self._folder.exports), *self._folder.exports.glob(earlier_final_name("*"))):
            self._upload_export(folder, mirror.url / self._folder.exports.name / folder.name)
        local = [path for path in step_folders(self._folder.checkpoints) if _step(path) <= _step(newest)]
        # The newest goes first, but last if it takes the place of one that may be the mirror's only copy.
        for path in sorted(local, key=lambda path: (mirror.checkpoints / path.name in mirror.summaries, -_step(path))):
            self._upload_checkpoint(path, newest, head)
        self._upload_export(self._folder.final, mirror.url / self._folder.final.name)
        if mirror.summaries.get(mirror.checkpoints / newest.name) == head:
            self._upload_history(newest, head)
            self._rotate()

    def _local_summary(self, path: Location) -> Summary | None:
        self._mirror.summaries.pop(path, None)  # After a rollback, another checkpoint has its name.
        return self._mirror.summary_of(path)

    def _complete(self) -> dict[RemotePath, Summary]:
        summaries = {path: self._mirror.summary_of(path) for path in step_folders(self._mirror.checkpoints)}
        return {path: summary for path, summary in summaries.items() if summary}

    def _upload_checkpoint(self, path: Path, newest: Location, head: Summary) -> None:
        mirror, began = self._mirror, time.perf_counter()
        target, there = mirror.checkpoints / path.name, mirror.summaries.get(mirror.checkpoints / path.name)
        if there and there == mirror.summaries.get(path):
            return
        if not (own := self._local_summary(path)) or own == there or own.checksum in self._damaged:
            return
        self.reading = path
        try:
            self._transfer(own.checksum, Transfer(path, target, list(Checkpoint.open(path).files)), MANIFEST)
            if self._upload_history(newest, head):
                (target / MANIFEST).replace_with(path / MANIFEST)
                mirror.summaries[target], seconds = own, time.perf_counter() - began
                self.latest = max(self.latest or Uploaded(-1, 0), Uploaded(_step(path), seconds))
                log.info(f"Mirrored step {_step(path)} to {target} in {seconds:.2f} s")
        except (CorruptCheckpointError, FileNotFoundError) as error:
            if exists(path):  # Otherwise a rollback or rotation has taken it.
                if isinstance(error, FileNotFoundError):
                    raise
                self._damaged.add(own.checksum)
                log.warning("%s. It is not mirrored.", error)
        finally:
            self.reading = None

    def _upload_export(self, folder: Path, target: RemotePath) -> None:
        if not (provenance := provenance_of(folder)) or self._sent.get(target) == provenance:
            return
        if provenance_of(target) != provenance:
            names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
            names.remove(PROVENANCE)
            self._transfer((target, str(provenance)), Transfer(folder, target, names), PROVENANCE)
            (target / PROVENANCE).replace_with(folder / PROVENANCE)
        self._sent[target] = provenance

    def _transfer(self, content: object, transfer: Transfer, marker: str) -> None:
        if content not in self._transfers:
            self._remove(transfer.target, marker)
            self._transfers[content] = transfer
        self._send(self._transfers[content])

    def _upload_history(self, newest: Location, head: Summary) -> bool:
        """The history must cover every checkpoint that counts, so it goes up before each manifest.

        A rollback deletes checkpoints before it cuts the history. A copy is therefore whole if `newest` outlasts it.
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
            if self._local_summary(newest) != head:
                return False
            for path in self._complete():
                if self._mirror.is_undone(path, head.state):
                    self._remove(path, MANIFEST)
            for target, copy in copies.items():
                with copy.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").digest()
                if self._sent.get(target) != digest:
                    target.replace_with(copy)
                    self._sent[target] = digest
        return True

    def _keep_earlier_final(self, state: State) -> None:
        """A run that is extended does in the mirror what it does on its disk, which may since have lost `final/`."""
        final = self._mirror.url / self._folder.final.name
        if (provenance := provenance_of(final)) and provenance["step"] < state.progress.step:
            kept = self._mirror.url / self._folder.exports.name / earlier_final_name(name_of(provenance["step"]))
            for file in sorted(entries(final), key=lambda file: file.name == PROVENANCE):
                file.copy_to(kept / file.name)
            self._remove(final, PROVENANCE)

    def _rotate(self) -> None:
        """Only complete checkpoints count towards `checkpoint.keep`. Damaged ones stay, as they do on the disk."""
        complete = list(self._complete())
        for path in step_folders(self._mirror.checkpoints):
            if path not in complete and not any(exists(path / name) for name in (MANIFEST, DAMAGED_MANIFEST)):
                self._remove(path, MANIFEST)
        for path in expendable(complete, self._mirror.config):
            self._remove(path, MANIFEST)

    def _remove(self, folder: RemotePath, marker: str) -> None:
        """The folder stops counting before it loses a file."""
        fence()
        self._mirror.summaries.pop(folder, None)
        self._sent.pop(folder, None)
        (folder / marker).remove()
        folder.remove()
        self._transfers = {key: each for key, each in self._transfers.items() if each.target != folder}


def _place(state: State) -> tuple[int, int]:
    """What orders a run's checkpoints in time."""
    return state.rollbacks, state.progress.step


def _step(path: Location) -> int:
    return step_of(path) or 0


def _log_name(train_log: Path) -> str:
    """Each disk that a run has had holds another part of its log, which is named for the time of its first line."""
    with train_log.open(encoding="utf-8", errors="replace") as file:
        return f"logs/train-{'-'.join(re.findall(r'[0-9]+', file.read(19)))}.log"
