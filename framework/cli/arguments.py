"""Arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from framework.system.errors import UserError
from framework.system.files import local_path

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
