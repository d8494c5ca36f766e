"""`pretrain verify`."""

from pathlib import Path
from typing import Annotated

import typer

from framework.cli.output import say


def verify(path: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run's folder, or one checkpoint.")]) -> None:
    """Check every checkpoint, and a run's tokens, against their checksums. Nothing is changed."""
    from framework.checkpoint.verify import verify_run

    verify_run(path, say)
