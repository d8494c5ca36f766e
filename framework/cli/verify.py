"""`pretrain verify`."""

from pathlib import Path
from typing import Annotated

import typer

from framework.errors import RunError


def verify(path: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run's folder, or one checkpoint.")]) -> None:
    """Check every checkpoint against its checksums. Nothing is changed."""
    from framework.checkpoint.manifest import Checkpoint, Damaged, checkpoints_at
    from framework.checkpoint.reading import Reader

    paths = checkpoints_at(path)
    damaged = 0
    for checkpoint in paths:
        try:
            Reader(Checkpoint.open(checkpoint)).verify()
            print(f"{checkpoint} is whole")
        except Damaged as damage:
            print(damage if checkpoint.exists() else f"{checkpoint} was rotated away by the running job")
            damaged += checkpoint.exists()
    if damaged:
        raise RunError(f"Damaged checkpoints: {damaged} of {len(paths)}")
