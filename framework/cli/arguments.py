"""What the commands share: their arguments, their output, and starting their ranks."""

import socket
import sys
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from framework.distributed.environment import rank_of_process, read_launch
from framework.distributed.spawn import spawn
from framework.system.errors import UserError
from framework.system.files import local_path
from framework.system.logs import printable

if TYPE_CHECKING:
    from framework.config import Config

ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG] [key=value ...]", help="A YAML or JSON file or a recipe's name, then overrides."),
]
Model = Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run, a checkpoint, a model's folder or a hub id.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", help="Changes to the run's config.")]
Step = Annotated[int, typer.Option(min=1, metavar="N", help="The optimizer step, counted from 1.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def output_path(text: str) -> Path:
    return local_path(text, "--out")


def run_path(text: str) -> Path:
    return local_path(text, "RUN_DIR")


def config_from(arguments: list[str] | None) -> "Config":
    from framework.config import load_config

    return load_config(*split(arguments))


def split(arguments: list[str] | None) -> tuple[str, list[str]]:
    """The config's name, and the overrides."""
    words = arguments or []
    named = bool(words) and ("=" not in words[0] or Path(words[0]).is_file())
    return (words[0], words[1:]) if named else ("demo", words)


def refuse_bare_words(overrides: list[str] | None, advice: str) -> None:
    """A word without `=` is most likely the value of a flag that was left out."""
    if word := next((word for word in overrides or [] if "=" not in word), None):
        raise UserError(f"'{word}' is not an override. {advice}")


def say(*lines: object) -> None:
    """Print a result, with secrets redacted and control characters escaped."""
    print(printable("\n".join(map(str, lines))))


def library_output_to_stderr() -> AbstractContextManager[object]:
    """In this context, prints go to standard error. DeepSpeed prints even when transformers only imports it."""
    return redirect_stdout(sys.stderr)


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
