"""`pretrain verify`."""

from typing import Annotated

import typer

from framework.cli.output import say
from framework.system.remote import locate

RunDir = Annotated[
    str, typer.Argument(metavar="RUN_DIR", help="A run's folder or mirror, or one checkpoint or export.")
]


def verify(path: RunDir) -> None:
    """Check a run's checkpoints, exports and tokens. Nothing is changed."""
    from framework.run.verify import verify_run

    verify_run(locate(path), say)
