"""`pretrain import`."""

from typing import Annotated

import typer

from framework.cli.arguments import config_from, split
from framework.cli.output import library_output_to_stderr, say
from framework.system.errors import UserError
from framework.system.files import local_path

Folder = Annotated[
    str, typer.Argument(metavar="CHECKPOINT_DIR", help="One that the Trainer, Accelerate or DeepSpeed has saved.")
]
Arguments = Annotated[
    list[str], typer.Argument(metavar="CONFIG [key=value ...]", help="The config with which the run is to go on.")
]


def import_checkpoint(folder: Folder, arguments: Arguments) -> None:
    """Turn another trainer's checkpoint into step N of a run."""
    if split(arguments)[1] == arguments:
        raise UserError("Name the config after the checkpoint's folder. It must describe the checkpoint's model.")
    source, config = local_path(folder, "CHECKPOINT_DIR"), config_from(arguments)
    with library_output_to_stderr():
        from framework.importing import command

        path = command.import_checkpoint(source, config)
    say(path)
