"""Arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from framework.config import Config

ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG] [key=value ...]", help="A YAML or JSON file or a recipe's name, then overrides."),
]


def config_from(arguments: list[str] | None) -> "Config":
    from framework.config import load_config

    words = arguments or []
    if words and ("=" not in words[0] or Path(words[0]).is_file()):
        return load_config(words[0], words[1:])
    return load_config(None, words)
