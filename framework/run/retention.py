"""Saved checkpoints: exporting milestones, protecting or deleting old ones, and clearing up after a kill."""

import json
import logging
import re
import shutil
from collections.abc import Callable, Collection, Container, Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from framework.checkpoint.manifest import MANIFEST, Checkpoint, CorruptCheckpointError, checkpoints_in, name_of, step_of
from framework.checkpoint.writer import delete_checkpoint
from framework.config import Config
from framework.distributed.world import World
from framework.export.folder import SHARD_BYTES, ExportWeights, WrittenShard, export, saves_itself
from framework.export.provenance import delete_export, provenance_of
from framework.model.building.lora import beyond_an_adapter
from framework.system.errors import RunError
from framework.system.files import (
    L,
    entries,
    exists,
    fence,
    is_draft,
    recover,
    remove_draft,
    rename,
    unused_name,
    write_text,
)
from framework.system.remote import Location
from framework.system.retry import retry
from framework.system.run_folder import RunFolder, read_optional_json

log = logging.getLogger(__name__)

_MILESTONE = re.compile(r"step-\d+|chck_.*")


class Retention:
    def __init__(self, config: Config, meta_model: nn.Module, dtype: torch.dtype) -> None:
        self._folder, self._meta_model, self._dtype = RunFolder(config.run.dir), meta_model, dtype
        self._config = config
        self._merge = bool(config.model.lora and config.model.lora.merge)
        self._merges_milestones = bool(config.model.lora and beyond_an_adapter(config, meta_model.config))
        self._is_in_shards = not (config.model.lora or saves_itself(meta_model))
        self.exported_through = -1
        """The step up to which every checkpoint's milestones are known to be exported. Each manifest records it."""
        self.may_overlap_training = not saves_itself(meta_model)
        """A user's `save_pretrained` may draw from the generator that dropout uses."""

    def export_and_rotate(self, changed_at: int, in_use: Callable[[], Container[Location]] = tuple) -> None:
        """Export the milestones that manifests list as due, and only then delete old checkpoints."""
        paths = checkpoints_in(self._folder.checkpoints)
        protected, claimed, done = protect_by(self._config, paths), set[str](), self.exported_through
        for path in reversed(paths):
            if step_of(path) > done:
                done = max(done, self._export_milestones(path, claimed))
        self.exported_through = max((step_of(path) for path in paths), default=-1)
        for path in expendable(paths, self._config, protected, changed_at):
            if path not in in_use() and not is_protected(self._folder, path):
                delete_checkpoint(path, f"checkpoint.keep is {self._config.checkpoint.keep}")

    def _export_milestones(self, path: Path, claimed: set[str]) -> int:
        """Export a checkpoint's milestones. It returns `exported_through`, before which no manifest need be read.

        A run that is extended may reach a milestone that its last step had stood in for. The newer one counts.
        """
        try:
            checkpoint = Checkpoint.open(path)
        except CorruptCheckpointError as error:
            log.warning("%s. Whether a milestone is still due from it cannot be told.", error)
            return -1
        names = [name for name in checkpoint.manifest.exports if name not in claimed]
        claimed.update(names)
        for folder in (self._folder.exports / name for name in names):
            if provenance_of(folder).get("checkpoints") == [checkpoint.manifest.checksum]:
                continue
            try:
                export([checkpoint], folder, self._meta_model, self._dtype, merge=self._merges_milestones)
            except CorruptCheckpointError as error:
                raise RunError(
                    f"Cannot export {folder}: {error}. If that is the newest checkpoint, the next start takes its "
                    "steps again. Otherwise restore it, or delete it to go on without this milestone."
                ) from None
            log.info("Exported step %d to %s", checkpoint.step, folder)
        return checkpoint.manifest.exported_through

    def delete_after(self, step: int) -> None:
        delete_after(self._folder, step)
        self.exported_through = -1

    def export_final(self, path: Location, world: World, lease_id: str) -> None:
        """Write `final/`, in a collective call. All GPUs wait for it, so each node writes some of its shards."""
        checkpoint = world.run_on_rank0(lambda: Checkpoint.open(path))
        nodes, staging = len(set(world.hosts)), self._folder.path / f".shards.{lease_id}.tmp"

        def write_share() -> list[WrittenShard]:
            weights = ExportWeights.of([checkpoint], self._dtype, self._meta_model)
            shards = list(weights.shards(SHARD_BYTES).items())
            fence()
            staging.mkdir(exist_ok=True)
            return [weights.write_shard(staging / file, names) for file, names in shards[world.node :: nodes]]

        takes_part = nodes > 1 and world.is_first_on_host and self._is_in_shards
        own = world.run_on_all(lambda: retry(write_share, f"write in {staging}") if takes_part else [])
        ready = [shard for share in world.gather_to_rank0(own) for shard in share]

        def finish() -> None:
            final, model = self._folder.final, self._meta_model
            export([checkpoint], final, model, self._dtype, merge=self._merge, shard_bytes=SHARD_BYTES, ready=ready)
            shutil.rmtree(staging, ignore_errors=True)

        world.run_on_rank0(finish)


def protected_steps(folder: RunFolder) -> set[int]:
    """The steps whose checkpoints some job of the run was told to keep."""
    return set(read_optional_json(folder.kept).get("steps", ()))


def protect(folder: RunFolder, steps: Collection[int]) -> set[int]:
    """Record that these checkpoints stay, whatever a later config says. It returns all such steps."""
    if not (known := protected_steps(folder)).issuperset(steps):
        write_text(folder.kept, json.dumps({"steps": sorted(known := known.union(steps))}) + "\n")
    return known


def protect_by(config: Config, paths: Iterable[Path]) -> set[int]:
    return protect(RunFolder(config.run.dir), list(filter(config.checkpoint.protects, map(step_of, paths))))


def is_protected(folder: RunFolder, path: Path) -> bool:
    """A checkpoint's own manifest also tells, so protection outlasts a kill, and goes with a copy."""
    with suppress(CorruptCheckpointError):
        if Checkpoint.open(path).is_kept:
            protect(folder, [step_of(path)])
    return step_of(path) in protected_steps(folder)


def delete_after(folder: RunFolder, step: int) -> None:
    """Remove the milestones and the checkpoints of steps that will be taken again.

    After a kill in between, a checkpoint that is left still lists the milestones that are due from it.
    """
    for path in milestones_in(folder.exports):
        if provenance_of(path).get("step", 0) > step:
            delete_export(path, "its step is undone")
    for path in reversed([path for path in checkpoints_in(folder.checkpoints) if step_of(path) > step]):
        if is_protected(folder, path) or not exists(path / MANIFEST):
            aside = rename(path, unused_name(path.with_name(undone_name(path))))
            log.info("Step %d is undone. Its checkpoint was to be kept, and is now %s", step_of(path), aside)
        else:
            delete_checkpoint(path, "its step is undone")


def undone_name(path: Location) -> str:
    return f"undone-{path.name}"


def expendable(
    paths: list[L], config: Config, protected: Container[int], changed_at: int, keep: int | None = None
) -> list[L]:
    """The checkpoints that rotation deletes, on the disk or in the mirror. `keep` replaces the config's."""
    keep, rollback = keep or config.checkpoint.keep, config.stability.rollback
    old = [path for path in paths[:-keep] if step_of(path) not in protected] if keep else []
    if rollback and old:  # The next step may be a spike.
        needed = rollback_target(paths, step_of(paths[-1]) + 1 - rollback.skip_before, changed_at)
        old = [path for path in old if path != needed]
    return old


def milestones_in(exports: L) -> list[L]:
    return [path for path in entries(exports) if _MILESTONE.fullmatch(path.name)]


def earlier_final_name(checkpoint_name: str) -> str:
    return f"final-{checkpoint_name}"


def rollback_target(paths: list[L], first_skipped: int, changed_at: int) -> L:
    """The newest checkpoint before a step, or else the oldest. The steps up to `changed_at` had other settings."""
    paths = [path for path in paths if step_of(path) >= changed_at] or paths[-1:]
    return next((path for path in reversed(paths) if step_of(path) < first_skipped), paths[0])


def recover_folder(folder: RunFolder) -> None:
    """Put back what a killed job was about to replace."""
    for parent in (folder.path, folder.checkpoints, folder.exports):
        recover(parent)


def clear_drafts(folder: RunFolder) -> None:
    """Remove what a killed job left half written."""
    for parent in (folder.path, folder.checkpoints, folder.exports):
        for draft in filter(is_draft, entries(parent)):
            remove_draft(draft)


def keep_earlier_final(folder: RunFolder) -> None:
    """Move `final/` into `exports/`, for a run that is extended and so no longer finished."""
    if exists(folder.final):
        name = earlier_final_name(name_of(provenance_of(folder.final).get("step", 0)))
        folder.exports.mkdir(exist_ok=True)
        fence()
        shutil.move(folder.final, kept := unused_name(folder.exports / name))  # `exports/` may be on another disk.
        log.info("The run is extended, so its earlier final model is now %s", kept)
