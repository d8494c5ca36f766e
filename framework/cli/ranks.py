"""What the commands that run on every rank share."""

import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from framework.cli.arguments import config_from
from framework.distributed.environment import rank_of_process, read_launch, spawn
from framework.system.errors import UserError

if TYPE_CHECKING:
    from framework.config import Config

Nproc = Annotated[int | None, typer.Option(min=1, help="Start this many ranks on this machine.")]
LocalRank = Annotated[int | None, typer.Option("--local_rank", "--local-rank", hidden=True)]
"""`deepspeed` passes it, and also sets LOCAL_RANK."""


def config_of_rank(command: list[str], arguments: list[str], nproc: int | None) -> "Config":
    """If `nproc` asks for several ranks, this starts them with the same command, and exits when they have."""
    if rank_of_process() and arguments and arguments[0].startswith("/") and not Path(arguments[0]).exists():
        raise UserError(
            f"{socket.gethostname()} does not see {arguments[0]}. "
            "Put the config and run.dir on a file system that all nodes share."
        )
    config = config_from(arguments)
    spawn_ranks([*command, *arguments], nproc, config.run.dir)
    return config


def spawn_ranks(arguments: list[str], nproc: int | None, folder: Path) -> None:
    if nproc and nproc > 1:
        raise typer.Exit(spawn([sys.executable, "-m", "framework", *arguments], nproc, read_launch(folder)))
