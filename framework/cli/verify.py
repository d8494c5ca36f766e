"""`pretrain verify`."""

from pathlib import Path
from typing import Annotated

import typer

from framework.cli.output import say
from framework.errors import RunError


def verify(path: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run's folder, or one checkpoint.")]) -> None:
    """Check every checkpoint, and a run's tokens, against their checksums. Nothing is changed."""
    from framework.checkpoint.legacy import warn_if_scrambled
    from framework.checkpoint.manifest import Checkpoint, Damaged, checkpoints_at
    from framework.checkpoint.reading import Reader
    from framework.tools.verifying import verify_tokens

    paths = checkpoints_at(path)
    damaged, newest = 0, None
    for place in paths:
        try:
            Reader(newest := Checkpoint.open(place)).verify()
            say(f"{place} is whole")
            warn_if_scrambled(newest)
        except Damaged as damage:
            say(damage if place.exists() else f"{place} was rotated away by the running job")
            damaged += place.exists()
    problems = [f"Damaged checkpoints: {damaged} of {len(paths)}"] if damaged else []
    for name, intact, finding in verify_tokens(newest) if newest and paths != [path] else ():
        say(finding)
        problems += [] if intact else [f"The tokens of {name} are damaged"]
    if problems:
        raise RunError(". ".join(problems))
