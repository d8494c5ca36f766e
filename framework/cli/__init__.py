"""The `pretrain` command. Each subcommand imports its heavy parts when it runs, so that --help is fast."""

import os
import sys
import time
import traceback
from typing import Annotated

import typer

from framework.distributed.environment import rank_of_process
from framework.system import hub
from framework.system.logs import log_to_console, printable
from framework.system.retry import failure_of

from . import data, models, runs, training

_RANK0_HEAD_START_SECONDS = 5

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(training.run)
app.command()(training.submit)
app.command(hidden=True)(training.keep_alive)
app.command()(training.sweep)
app.command()(training.ladder)
app.command()(runs.status)
app.command()(runs.verify)
app.command()(data.prepare)
app.command()(data.inspect)
app.command()(data.cache)
app.command()(training.plan)
app.command()(training.doctor)
app.command()(runs.report)
app.command()(runs.replay)
app.command("eval")(models.evaluate)
app.command()(models.generate)
app.command()(models.export)
app.command("import")(models.import_checkpoint)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"pretrain-framework {metadata.version('pretrain-framework')}")
        raise typer.Exit


@app.callback()
def _pretrain(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Pretrain language models, in runs that are a function of their config."""


def main(arguments: list[str] | None = None) -> None:
    log_to_console()
    rank = rank_of_process()
    if rank or not sys.stderr.isatty():  # transformers would draw its bars into a batch log, once for each rank.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with hub.pinning():
            app(arguments, prog_name="pretrain")
    except Exception as error:  # noqa: BLE001 - A traceback must be redacted and escaped too.
        failure = failure_of(error)
        if failure is None:
            sys.exit(printable(traceback.format_exc().rstrip()))
        if rank:  # Rank 0 most likely reports the same error, and the launcher then ends the others.
            time.sleep(_RANK0_HEAD_START_SECONDS)
        print(printable(f"error{f' on rank {rank}' if rank else ''}: {failure}"), file=sys.stderr)
        sys.exit(failure.exit_status)
