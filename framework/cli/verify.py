"""`pretrain verify`."""

from pathlib import Path
from typing import Annotated

import typer

from framework.errors import RunError, UserError


def verify(path: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run's folder, or one checkpoint.")]) -> None:
    """Check every checkpoint against its checksums. Nothing is changed."""
    from framework.checkpoint.manifest import MANIFEST, Checkpoint, Damaged, checkpoints_in, step_of
    from framework.checkpoint.reading import Reader
    from framework.folder import RunFolder

    is_checkpoint = (path / MANIFEST).exists() or (path.is_dir() and step_of(path) is not None)
    paths = [path] if is_checkpoint else checkpoints_in(RunFolder(path).checkpoints)
    if not paths:
        raise UserError(f"{path} is neither a checkpoint nor a run that has one")
    damaged = 0
    for checkpoint in paths:
        try:
            Reader(Checkpoint.open(checkpoint)).verify()
            print(f"{checkpoint} is whole")
        except Damaged as damage:
            print(damage if checkpoint.exists() else f"{checkpoint} was rotated away by the running job")
            damaged += checkpoint.exists()
    if damaged:
        raise RunError(f"{damaged} of {len(paths)} checkpoints are damaged")
