"""`pretrain eval`."""

import json
import math
from typing import Annotated

import typer

from framework.cli.arguments import Model, Overrides, refuse_bare_words
from framework.cli.output import libraries_aside, say
from framework.errors import UserError
from framework.redaction import redact

Data = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="A source to score, in place of the run's validation text. May be repeated."),
]
Tasks = Annotated[
    str | None, typer.Option(metavar="A,B", help="Tasks of lm-evaluation-harness, by name or as YAML files.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]


def evaluate(
    model: Model, overrides: Overrides = None, data: Data = None, tasks: Tasks = None, as_json: AsJson = False
) -> None:
    """Give a model's loss and bits per byte, or its scores on tasks."""
    names = [name.strip() for name in (tasks or "").split(",") if name.strip()]
    if tasks is not None and not names:
        raise UserError("--tasks is empty: name some, such as hellaswag,lambada_openai")
    refuse_bare_words(overrides, "If it is text to score, put --data before each path.")

    from framework.tools.scoring import score_model

    with libraries_aside():
        figures = score_model(model, overrides or [], data or [], names)
    if as_json:
        print(
            json.dumps(
                {redact(name): value if math.isfinite(value) else None for name, value in figures.items()}, indent=1
            )
        )
        return
    for name, value in figures.items():
        say(f"{name:<{max(map(len, figures))}}  {value:,{'d' if isinstance(value, int) else '.4f'}}")
