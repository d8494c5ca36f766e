"""`pretrain submit`, and the hidden command with which a Slurm job keeps itself going."""

import logging
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from framework.cli.arguments import ConfigArguments, config_from, split
from framework.cluster.schedulers import Scheduler, Ticket, cancel, enqueue
from framework.errors import Failure, UserError
from framework.files import write_text
from framework.folder import RunFolder

if TYPE_CHECKING:
    from framework.cluster.scripts import Request
    from framework.config import Config

log = logging.getLogger(__name__)

Lines = list[str] | None


def submit(
    arguments: ConfigArguments = None,
    *,
    scheduler: Annotated[Scheduler, typer.Option(help="The cluster's scheduler.")] = Scheduler.SLURM,
    nodes: Annotated[int, typer.Option(min=1, metavar="N", help="How many nodes.")] = 1,
    gpus_per_node: Annotated[int, typer.Option(min=0, metavar="N", help="A rank for each. 0 is one on CPU.")] = 0,
    cpus_per_node: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default 4 for each rank.")] = None,
    time: Annotated[str | None, typer.Option(metavar="LIMIT", help="Of one start: 24h, 90min or 1-12:00:00.")] = None,
    partition: Annotated[str | None, typer.Option(metavar="NAME", help="The partition, or queue.")] = None,
    account: Annotated[str | None, typer.Option(metavar="NAME", help="The account, or project.")] = None,
    directive: Annotated[Lines, typer.Option(metavar="OPTION", help="One for the scheduler. Repeatable.")] = None,
    setup: Annotated[Lines, typer.Option(metavar="LINE", help="Bash to run first. Repeatable.")] = None,
    retries: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="After crashes, on Slurm. Default 10.")
    ] = None,
    prepare: Annotated[bool, typer.Option("--prepare", help="Tokenize first, in a job on one CPU node.")] = False,
    prepare_directive: Annotated[Lines, typer.Option(metavar="OPTION", help="One for that job. Repeatable.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, and print the script instead.")] = False,
) -> None:
    """Check the config, and queue a job that trains it."""
    from framework.cluster.scripts import Request, parse_time, refuse_secrets, render
    from framework.config.presets import find_preset

    if retries is not None and scheduler != Scheduler.SLURM:
        raise UserError("--retries: only a Slurm job requeues itself. Leave it out.")
    if prepare_directive and not prepare:
        raise UserError("--prepare-directive needs --prepare")
    config = config_from(arguments)
    name, overrides = split(arguments)
    source = find_preset(name, "recipes", ".yaml").absolute()
    run_dir = config.run.dir.absolute()
    # The job reads its config at every start, so it gets a copy that later edits do not reach.
    copy = (
        source if dry_run else run_dir / ("job-config.json" if source.suffix.lower() == ".json" else "job-config.yaml")
    )
    training = Request(
        name=re.sub(r"^[^A-Za-z]*|[^\w.-]", "", run_dir.name, flags=re.ASCII)[:64] or "pretrain",
        arguments=(str(copy), *overrides),
        nodes=nodes,
        gpus=gpus_per_node,
        cpus=cpus_per_node,
        seconds=None if time is None else parse_time(time),
        partition=partition,
        account=account,
        directives=tuple(directive or ()),
        setup=tuple(setup or ()),
        retries=Request.retries if retries is None else retries,
        directory=str(Path.cwd()),
        python=sys.executable,
    )
    requests = {"job.sh": training if scheduler == Scheduler.SLURM else _stopping_in_time(training, config)}
    if prepare:
        requests = {"prepare.sh": training.preparation(tuple(prepare_directive or ()))} | requests
    scripts = {run_dir / name: render(scheduler, request) for name, request in requests.items()}
    refuse_secrets("".join(scripts.values()), "The job script")
    refuse_secrets(source.read_text(encoding="utf-8", errors="replace"), str(source))
    if not dry_run:
        _refuse_second_job(RunFolder(run_dir))

    from framework.tools.preflight import check

    check(config, nodes, training.ranks_per_node)
    if dry_run:
        print(*scripts.values(), sep="\n", end="")
        return
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source.read_bytes())
        for path, script in scripts.items():
            write_text(path, script)
    except OSError as error:
        raise UserError(f"run.dir: cannot write in {run_dir}: {error.strerror}") from None
    Ticket(scheduler, _enqueue_in_turn(scheduler, list(scripts))).write(run_dir)
    print(f"Follow it with: pretrain status {shlex.quote(str(config.run.dir))}")


def keep_alive(arguments: ConfigArguments = None, launcher: str = "srun", nproc: int = 1, retries: int = 0) -> None:
    """Start `pretrain run` on each node of this Slurm job, and requeue the job while the run should go on."""
    from framework.checkpoint.manifest import checkpoints_in, step_of
    from framework.cluster import keeper

    folder = RunFolder(config_from(arguments).run.dir)
    command = [*shlex.split(launcher), sys.executable, "-m", "framework", "run", *(arguments or []), f"--nproc={nproc}"]

    def saved_step() -> int:
        return max((step_of(path) or 0 for path in checkpoints_in(folder.checkpoints)), default=0)

    raise typer.Exit(keeper.keep_alive(command, folder, retries, saved_step))


def _stopping_in_time(request: "Request", config: "Config") -> "Request":
    """PBS and LSF give no warning, so the run watches the clock."""
    own = config.run.time_limit
    if request.seconds is None:
        if own is None:
            log.warning("Without --time or run.time_limit, the queue's limit ends this job with no last save.")
        return request
    seconds = request.seconds // 60 * 60 - request.lead_seconds
    if own and own.seconds <= seconds:
        return request
    log.info("run.time_limit is set to %d s, so that the job saves before its limit", seconds)
    return replace(request, arguments=(*request.arguments, f"run.time_limit={seconds}s"))


def _refuse_second_job(folder: RunFolder) -> None:
    from framework.cluster.condition import condition_of

    if (condition := condition_of(folder)).state in ("queued", "running"):
        job = f" as job {condition.job}" if condition.job else ""
        raise UserError(
            f"run.dir: {folder.path} is {condition.state} already{job}. Stop that, or choose another folder."
        )


def _enqueue_in_turn(scheduler: Scheduler, scripts: list[Path]) -> str:
    """Each job waits for the one before. Returns the id of the last."""
    jobs: list[str] = []
    for script in scripts:
        try:
            jobs.append(enqueue(scheduler, script, after=jobs[-1] if jobs else None))
        except Failure:
            for job in jobs:
                log.info("Cancelling job %s", job)
                cancel(scheduler, job)
            raise
        print(f"Queued job {jobs[-1]}: {script}")
    return jobs[-1]
