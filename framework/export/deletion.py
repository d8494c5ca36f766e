"""The only place where a run's checkpoints and exports are deleted. It takes only our own files, and logs it."""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.checkpoint.manifest import MANIFEST, Checkpoint, CorruptCheckpointError, step_of
from framework.config import Config
from framework.export.provenance import PROVENANCE, provenance_of
from framework.system.files import entries, exists, publish, remove_folder, rename, unused_name, write_text
from framework.system.run_folder import RunFolder, read_optional_json

log = logging.getLogger(__name__)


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


def is_of_checkpoint(name: str) -> bool:
    """Whether a checkpoint's folder has such a file, on a disk or in a mirror."""
    return bool(re.fullmatch(r"rank-\d+\.safetensors|\.?(damaged-)?manifest\.json(\.tmp)?", name))


def is_of_export(provenance: Mapping[str, Any], name: str) -> bool:
    """Whether an export with this training.json has a file or a folder of that name."""
    return name == PROVENANCE or any(name == each.partition("/")[0] for each in provenance.get("files", ()))


def publish_checkpoint(draft: Path, path: Path) -> None:
    _spare_others(path, is_of_checkpoint)
    publish(draft, path, replace=True)


def delete_checkpoint(path: Path, reason: str) -> None:
    """A folder without a manifest may be the user's, and stays."""
    if exists(path / MANIFEST):
        _spare_others(path, is_of_checkpoint)
        log.info("Deleting %s, because %s", path, reason)
        remove_folder(path)


def delete_export(path: Path, reason: str) -> None:
    spare_users_files(path)
    log.info("Deleting %s, because %s", path, reason)
    remove_folder(path)


def spare_users_files(export: Path) -> None:
    """Call this before an export is replaced. Where no list says which files are ours, all are spared."""
    provenance = provenance_of(export)
    _spare_others(export, lambda name: "files" in provenance and is_of_export(provenance, name))


def _spare_others(folder: Path, is_ours: Callable[[str], bool]) -> None:
    if others := [path for path in entries(folder) if not is_ours(path.name)]:
        (place := unused_name(folder.with_name(f"files-from-{folder.name}"))).mkdir()
        for path in others:
            rename(path, place / path.name)
        log.warning("%s held files that may be yours, such as %s. They are now in %s", folder, others[0].name, place)
