"""`pretrain report`."""

from pathlib import Path
from typing import Annotated

import typer

from framework.cli.arguments import output_path
from framework.cli.output import say
from framework.system.remote import locate

Runs = Annotated[list[str], typer.Argument(metavar="RUN_DIR...", help="Folders or mirrors. Several runs are overlaid.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="FILE", parser=output_path, help="By default report.html in the first run's folder."),
]


def report(runs: Runs, out: Out = None) -> None:
    """Write an HTML report on one or more runs. They may still be training."""
    from framework.report.page import write_report

    say(write_report([locate(run) for run in runs], out))
