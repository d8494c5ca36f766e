"""The only place where a run's checkpoints and exports are deleted. It takes only our own files, and logs it."""

import json
import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.checkpoint.manifest import Checkpoint, CorruptCheckpointError, step_of
from framework.checkpoint.writer import delete_checkpoint as delete_checkpoint
from framework.checkpoint.writer import publish_checkpoint as publish_checkpoint
from framework.config import Config
from framework.export.provenance import PROVENANCE, provenance_of
from framework.system.files import (
    remove_folder,
    spare_others,
    write_text,
)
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


def is_of_export(provenance: Mapping[str, Any], name: str) -> bool:
    """Whether an export with this training.json has a file or a folder of that name."""
    return name == PROVENANCE or any(name == each.partition("/")[0] for each in provenance.get("files", ()))


def delete_export(path: Path, reason: str) -> None:
    spare_users_files(path)
    log.info("Deleting %s, because %s", path, reason)
    remove_folder(path)


def spare_users_files(export: Path) -> None:
    """Call this before an export is replaced. Where no list says which files are ours, all are spared."""
    provenance = provenance_of(export)
    spare_others(export, lambda name: "files" in provenance and is_of_export(provenance, name))
