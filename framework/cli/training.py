"""The commands that take a config to train: run, plan, doctor, submit, keep-alive, sweep and ladder."""

import gc
import json
import logging
import math
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from framework.cli.arguments import (
    AsJson,
    ConfigArguments,
    LocalRank,
    Nproc,
    config_from,
    config_of_rank,
    library_output_to_stderr,
    say,
    split,
)
from framework.cluster.schedulers import SCHEDULERS
from framework.distributed.environment import rank_of_process, read_launch
from framework.system.errors import RunError, UserError
from framework.system.formatting import table
from framework.system.run_folder import RunFolder

if TYPE_CHECKING:
    from framework.tuning.ladder import Ladder
    from framework.tuning.launchers import Launcher
    from framework.tuning.sweep import Ranking
    from framework.tuning.trials import BaseConfig

log = logging.getLogger(__name__)


def run(arguments: ConfigArguments = None, nproc: Nproc = None, local_rank: LocalRank = None) -> None:
    """Train, or resume training. With no CONFIG, run the demo."""
    del local_rank
    config = config_of_rank(["run"], arguments or [], nproc)

    from framework.data.listing import listing_ahead

    with listing_ahead(() if rank_of_process() else config.data.sources):
        from framework.training.trainer import Trainer

        if not gc.get_freeze_count():  # Each full collection would otherwise scan the libraries' objects, for 0.2 s.
            gc.freeze()
        Trainer(config).train()


Gpus = Annotated[int | None, typer.Option(min=1, metavar="N", help="The ranks over all nodes.")]
GpuType = Annotated[str | None, typer.Option(metavar="T", help="Such as H100 or A100-80GB. By default this machine.")]
Mfu = Annotated[float | None, typer.Option(metavar="SHARE", help="The share of the peak FLOP/s, if you know it.")]
Bandwidth = Annotated[float, typer.Option(metavar="GB/S", help="What each GPU can send to other nodes.")]
PlanAsJson = Annotated[bool, typer.Option("--json", help="Print the figures as JSON, with sizes in bytes.")]


def plan(
    arguments: ConfigArguments = None,
    gpus: Gpus = None,
    gpu_type: GpuType = None,
    mfu: Mfu = None,
    bandwidth: Bandwidth = 50,
    as_json: PlanAsJson = False,
) -> None:
    """Tell whether a run fits, how long it takes and what it sees."""
    if mfu is not None and not 0 < mfu <= 1:
        raise UserError(f"--mfu is {mfu:g}: give a share above 0 and up to 1, such as 0.4")
    if not 0 < bandwidth < math.inf:
        raise UserError(f"--bandwidth is {bandwidth:g}: give GB/s above 0, such as 50 for a card of 400 Gbit/s")
    config = config_from(arguments)

    from framework.engine.hardware import Hardware
    from framework.planning.forecast import forecast
    from framework.planning.render import as_json_text, as_text

    with library_output_to_stderr():
        hardware = Hardware.of_this_machine(gpus) if gpu_type is None else Hardware.of_gpu_type(gpu_type, gpus or 1)
        made = forecast(config, hardware, mfu, bandwidth * 1e9)
    say(as_json_text(made) if as_json else as_text(made, config))


def doctor(
    arguments: ConfigArguments = None, nproc: Nproc = None, as_json: AsJson = False, local_rank: LocalRank = None
) -> None:
    """Tell whether a job would work on these nodes. It starts no run."""
    del local_rank
    config = config_of_rank(["doctor", "--json"] if as_json else ["doctor"], arguments or [], nproc)

    from framework.doctor.examine import examine
    from framework.doctor.findings import as_json_text, as_text
    from framework.engine.config import with_launchers_layout

    with library_output_to_stderr():
        diagnosis = examine(with_launchers_layout(config))
    if diagnosis.world.is_rank0:  # A launcher would end this rank as soon as another one failed.
        say(as_json_text(diagnosis) if as_json else as_text(diagnosis))
        raise typer.Exit(0 if diagnosis.ok else 1)


Lines = list[str] | None
SchedulerName = Literal[*SCHEDULERS]  # type: ignore[valid-type]
Retries = Annotated[int | None, typer.Option(min=0, metavar="N", help="Requeues after crashes (Slurm). By default 10.")]


def submit(
    arguments: ConfigArguments = None,
    *,
    scheduler: Annotated[SchedulerName, typer.Option(help="The cluster's scheduler.")] = "slurm",
    nodes: Annotated[int, typer.Option(min=1, metavar="N", help="The number of nodes.")] = 1,
    gpus_per_node: Annotated[int, typer.Option(min=0, metavar="N", help="One rank per GPU. 0 trains on CPU.")] = 0,
    cpus_per_node: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default 4 per rank.")] = None,
    time: Annotated[str | None, typer.Option(metavar="LIMIT", help="Time limit: 24h, 90min or 1-12:00:00.")] = None,
    partition: Annotated[str | None, typer.Option(metavar="NAME", help="The partition, or queue.")] = None,
    account: Annotated[str | None, typer.Option(metavar="NAME", help="The account, or project.")] = None,
    directive: Annotated[Lines, typer.Option(metavar="OPTION", help="A scheduler option. Repeatable.")] = None,
    setup: Annotated[Lines, typer.Option(metavar="LINE", help="A line of bash to run first. Repeatable.")] = None,
    retries: Retries = None,
    prepare: Annotated[bool, typer.Option("--prepare", help="Tokenize first, in a job on one CPU node.")] = False,
    prepare_jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Tokenize first, in an array of N such jobs.")
    ] = None,
    prepare_directive: Annotated[Lines, typer.Option(metavar="OPTION", help="A --directive for those jobs.")] = None,
    doctor: Annotated[
        bool, typer.Option("--doctor", help="Run `pretrain doctor` on the nodes, and no training.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the job script, and queue nothing.")] = False,
) -> None:
    """Check the config, and queue a job that trains it."""
    from framework.cluster.submit import Request, Submission, parse_time
    from framework.config.presets import find_preset

    if retries is not None and not SCHEDULERS[scheduler].requeues:
        raise UserError("--retries: only a Slurm job requeues itself. Leave it out.")
    prepare = prepare or bool(prepare_jobs)
    if prepare_directive and not prepare:
        raise UserError("--prepare-directive needs --prepare or --prepare-jobs")
    config = config_from(arguments)
    name, overrides = split(arguments)
    training = Request(
        name=re.sub(r"^[^A-Za-z]*|[^\w.-]", "", config.run.dir.absolute().name, flags=re.ASCII)[:64] or "pretrain",
        arguments=tuple(overrides),
        nodes=nodes,
        gpus=gpus_per_node,
        cpus=cpus_per_node,
        seconds=None if time is None else parse_time(time),
        partition=partition,
        account=account,
        directives=tuple(directive or ()),
        setup=tuple(setup or ()),
        retries=Request.retries if retries is None else retries,
    )
    requests = [training.preparation(tuple(prepare_directive or ()), prepare_jobs or 1)] if prepare else []
    requests.append(training.doctor_job() if doctor else training)
    jobs = Submission(config, find_preset(name, "recipes", ".yaml").absolute(), scheduler, requests, dry_run)

    from framework.planning.preflight import check, node_bytes
    from framework.run.resume_point import record_hub_commits

    spec = check(config, nodes, training.ranks_per_node)
    memory = node_bytes(spec, training.ranks_per_node, "cuda" if gpus_per_node else "cpu")
    if dry_run:
        print(*jobs.scripts(memory), sep="\n", end="")
        return
    jobs.folder.create()
    if prepare or not doctor:
        record_hub_commits(jobs.folder)  # The training job must use the same hub commits as the tokenizing job.
    for script, job in jobs.queue(memory).items():
        say(f"Queued job {job}: {script}")
    if doctor:
        say("The diagnosis will be in that job's output.")
    else:
        say(f"Follow it with: pretrain status {shlex.quote(str(config.run.dir))}")


def keep_alive(arguments: ConfigArguments = None, launcher: str = "srun", nproc: int = 1, retries: int = 0) -> None:
    """Start `pretrain run` on each node of this Slurm job, and requeue the job if the run should resume."""
    from framework.checkpoint.manifest import checkpoints_in, step_of
    from framework.cluster import requeue

    folder = RunFolder(config_from(arguments).run.dir)
    command = [*shlex.split(launcher), sys.executable, "-m", "framework", "run", *(arguments or []), f"--nproc={nproc}"]

    def saved_step() -> int:
        return max((step_of(path) for path in checkpoints_in(folder.checkpoints)), default=0)

    raise typer.Exit(requeue.keep_alive(command, folder, retries, saved_step))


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
