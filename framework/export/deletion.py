"""The checkpoints that a run never deletes."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from framework.checkpoint.manifest import Checkpoint, CorruptCheckpointError, step_of
from framework.checkpoint.writer import delete_checkpoint as delete_checkpoint
from framework.checkpoint.writer import publish_checkpoint as publish_checkpoint
from framework.config import Config
from framework.system.files import (
    write_text,
)
from framework.system.run_folder import RunFolder, read_optional_json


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
