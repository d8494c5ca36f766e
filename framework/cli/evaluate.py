"""`pretrain eval`."""

import json
import math
from typing import Annotated

import typer

from framework.cli.arguments import AsJson, Model, Overrides, refuse_bare_words
from framework.cli.output import library_output_to_stderr, say
from framework.system.errors import UserError
from framework.system.redaction import redact

Data = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="A source to score, in place of the run's validation text. May be repeated."),
]
Tasks = Annotated[
    str | None, typer.Option(metavar="A,B", help="Tasks of lm-evaluation-harness, by name or as YAML files.")
]


def evaluate(
    model: Model, overrides: Overrides = None, data: Data = None, tasks: Tasks = None, as_json: AsJson = False
) -> None:
    """Score a model on text or on tasks."""
    names = [name.strip() for name in (tasks or "").split(",") if name.strip()]
    if tasks is not None and not names:
        raise UserError("--tasks is empty: name some, such as hellaswag,lambada_openai")
    refuse_bare_words(overrides, "If it is text to score, put --data before each path.")

    from framework.inference.evaluate import score_model

    with library_output_to_stderr():
        scores = score_model(model, overrides or [], data or [], names)
    if as_json:
        finite = {redact(name): value if math.isfinite(value) else None for name, value in scores.items()}
        print(json.dumps(finite, indent=1))
        return
    for name, value in scores.items():
        say(f"{name:<{max(map(len, scores))}}  {value:,{'d' if isinstance(value, int) else '.4f'}}")
