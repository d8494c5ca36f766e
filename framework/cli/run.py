"""`pretrain run`."""

import sys
from typing import Annotated

import typer

from framework.cli.arguments import ConfigArguments, config_from


def run(
    arguments: ConfigArguments = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Start this many ranks on this machine.")] = None,
    local_rank: Annotated[int | None, typer.Option("--local_rank", "--local-rank", hidden=True)] = None,
) -> None:
    """Train, or go on training. With no CONFIG, run the demo."""
    del local_rank  # `deepspeed` passes it, and also sets LOCAL_RANK.
    config = config_from(arguments)
    if nproc and nproc > 1:
        from framework.cluster.spawn import spawn

        raise typer.Exit(spawn([sys.executable, "-m", "framework", "run", *(arguments or [])], nproc))
    from framework.trainer import Trainer

    Trainer(config).train()
