"""`pretrain run`."""

import gc
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from framework.cli.arguments import ConfigArguments, config_from
from framework.distributed.environment import rank_of_process, read_launch
from framework.distributed.spawn import spawn
from framework.errors import UserError


def run(
    arguments: ConfigArguments = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Start this many ranks on this machine.")] = None,
    local_rank: Annotated[int | None, typer.Option("--local_rank", "--local-rank", hidden=True)] = None,
) -> None:
    """Train, or resume training. With no CONFIG, run the demo."""
    del local_rank  # `deepspeed` passes it, and also sets LOCAL_RANK.
    arguments = arguments or []
    if rank_of_process() and arguments and arguments[0].startswith("/") and not Path(arguments[0]).exists():
        raise UserError(
            f"{socket.gethostname()} does not see {arguments[0]}. "
            "Put the config and run.dir on a file system that all nodes share."
        )
    config = config_from(arguments)
    if nproc and nproc > 1:
        command = [sys.executable, "-m", "framework", "run", *arguments]
        raise typer.Exit(spawn(command, nproc, read_launch(config.run.dir)))
    from framework.training.trainer import Trainer

    if not gc.get_freeze_count():  # Each full collection would otherwise scan the libraries' objects, for 0.2 s.
        gc.freeze()
    Trainer(config).train()
