"""`pretrain sweep` and `pretrain ladder`."""

import json
import logging
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from framework.cli.arguments import AsJson, ConfigArguments, split
from framework.cli.output import library_output_to_stderr, say
from framework.cli.ranks import Nproc
from framework.distributed.environment import read_launch
from framework.system.errors import RunError, UserError
from framework.system.formatting import table

if TYPE_CHECKING:
    from framework.tuning.ladder import Ladder
    from framework.tuning.launchers import Launcher
    from framework.tuning.sweep import Ranking
    from framework.tuning.trials import BaseConfig

log = logging.getLogger(__name__)

Vary = Annotated[list[str], typer.Option(metavar="'KEY=[A, B]'", help="A key and the values to try. Repeatable.")]
Submit = Annotated[
    str | None,
    typer.Option(metavar="'OPTIONS'", help="Queue each run, with these options of `pretrain submit`, and return."),
]
Widths = Annotated[str, typer.Option(metavar="N,N,...", help="The values of model.width.")]
Budgets = Annotated[str, typer.Option(metavar="N,N,...", help="The budgets at which each width is cooled down.")]
Flops = Annotated[
    str | None,
    typer.Option(
        metavar="N,N,...", help="Find the best size for each. By default 1, 10 and 100 times the largest run's."
    ),
]


def sweep(
    arguments: ConfigArguments = None,
    *,
    vary: Vary,
    nproc: Nproc = None,
    submit: Submit = None,
    as_json: AsJson = False,
) -> None:
    """Train a run for each combination of values, and rank them."""

    def work(base: "BaseConfig", launch: "Launcher") -> "Ranking":
        from framework.tuning.sweep import run_sweep

        return run_sweep(base, vary, launch)

    _tune(work, arguments, nproc, submit, as_json)


def ladder(
    arguments: ConfigArguments = None,
    *,
    widths: Widths,
    tokens_per_parameter: Budgets,
    flops: Flops = None,
    nproc: Nproc = None,
    submit: Submit = None,
    as_json: AsJson = False,
) -> None:
    """Train over widths and token budgets, and fit a scaling law."""
    from framework.config.values import Count, Positive

    sizes = _numbers("--widths", widths, Count)
    budgets = _numbers("--tokens-per-parameter", tokens_per_parameter, Positive)
    computes = [] if flops is None else _numbers("--flops", flops, Positive)

    def work(base: "BaseConfig", launch: "Launcher") -> "Ladder":
        from framework.tuning.ladder import run_ladder

        return run_ladder(base, sizes, budgets, computes, launch)

    _tune(work, arguments, nproc, submit, as_json)


def _numbers(flag: str, text: str, kind: Any) -> list[Any]:
    from pydantic import ConfigDict, TypeAdapter, ValidationError

    try:
        return TypeAdapter(list[kind], config=ConfigDict(allow_inf_nan=False)).validate_python(text.split(","))
    except ValidationError as error:
        raise UserError(f"{flag} is '{text}': write numbers with commas between. {error.errors()[0]['msg']}.") from None


def _tune(
    work: Callable[["BaseConfig", "Launcher"], "Ranking | Ladder"],
    arguments: list[str] | None,
    nproc: int | None,
    submit: str | None,
    as_json: bool,
) -> None:
    if nproc and submit is not None:
        raise UserError("--nproc starts ranks here. With --submit, put --gpus-per-node among its options.")
    if (launch := read_launch(Path())).size > 1:
        raise UserError(f"{launch.launcher} started this on several ranks. Start it once, with --nproc or --submit.")
    with library_output_to_stderr():
        from framework.tuning.launchers import Local, Submitting
        from framework.tuning.trials import BaseConfig

        source, overrides = split(arguments)
        local = Local(nproc or 1)
        launcher = local if submit is None else Submitting(_submitter(submit))
        outcome = work(BaseConfig(source, tuple(overrides)), launcher)
        (comparison := outcome.comparison()).write()
    if as_json:
        print(json.dumps(outcome.to_json()))
    else:
        say(*(f"{each.title}\n{table(each.header, each.rows, each.left)}\n" for each in comparison.tables))
        say(f"The report is {comparison.path}")
    for warning in comparison.warnings:
        log.warning("%s", warning)
    if local.crashed:
        raise RunError(f"These runs failed, and the same command tries them again: {', '.join(local.crashed)}")
    begun = [result for result in outcome.results if result.trial.has_begun or result.is_active]
    if begun and all(result.diverged for result in begun):
        raise RunError("Every run diverged")


def _submitter(options: str) -> Callable[[Sequence[str]], None]:
    from framework.cli.submit import submit

    app = typer.Typer(add_completion=False)
    app.command()(submit)
    command = typer.main.get_command(app)
    try:
        words = shlex.split(options)
    except ValueError as error:
        raise UserError(f"--submit: {error}") from None
    if command.make_context("submit", list(words)).params["arguments"]:
        raise UserError("--submit takes only options of `pretrain submit`, as in --submit '--nodes 2 --time 4h'")

    def queue(arguments: Sequence[str]) -> None:
        command.invoke(command.make_context("submit", [*words, "--", *arguments]))

    return queue
