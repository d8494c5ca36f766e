"""`pretrain report`."""

from pathlib import Path
from typing import Annotated

import typer

from framework.cli.arguments import output_path
from framework.cli.output import say

Runs = Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="Several runs are overlaid.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="FILE", parser=output_path, help="By default report.html in the first run's folder."),
]


def report(runs: Runs, out: Out = None) -> None:
    """Write an HTML report on one or more runs, which may still be training."""
    from framework.report.page import write_report

    say(write_report(runs, out))
