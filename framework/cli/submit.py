"""`pretrain submit`."""

import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from framework.cli.arguments import ConfigArguments, config_from, split
from framework.cli.output import say
from framework.cluster.schedulers import Scheduler
from framework.errors import UserError
from framework.folder import RunFolder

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
    from framework.cluster.scripts import Request, parse_time
    from framework.cluster.secrets import refuse_secret_config
    from framework.cluster.submitting import config_copy, job_scripts, queue, refuse_second_job
    from framework.config.presets import find_preset

    if retries is not None and scheduler != Scheduler.SLURM:
        raise UserError("--retries: only a Slurm job requeues itself. Leave it out.")
    if prepare_directive and not prepare:
        raise UserError("--prepare-directive needs --prepare")
    config = config_from(arguments)
    name, overrides = split(arguments)
    source = find_preset(name, "recipes", ".yaml").absolute()
    folder = RunFolder(config.run.dir.absolute())
    training = Request(
        name=re.sub(r"^[^A-Za-z]*|[^\w.-]", "", folder.path.name, flags=re.ASCII)[:64] or "pretrain",
        arguments=(str(source if dry_run else config_copy(folder, source)), *overrides),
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
    preparation = training.preparation(tuple(prepare_directive or ())) if prepare else None
    scripts = job_scripts(config, scheduler, training, preparation)
    refuse_secret_config(config, source.read_text(encoding="utf-8", errors="replace"), str(source))
    if not dry_run:
        refuse_second_job(folder)

    from framework.checkpoint.origin import record_hub_commits
    from framework.tools.preflight import check

    check(config, nodes, training.ranks_per_node)
    if dry_run:
        print(*scripts.values(), sep="\n", end="")
        return
    folder.create()
    record_hub_commits(folder)  # So that the job that trains finds what the job that tokenizes has made.
    for job, script in zip(queue(folder, scheduler, scripts, source), scripts, strict=True):
        say(f"Queued job {job}: {folder.path / script}")
    say(f"Follow it with: pretrain status {shlex.quote(str(config.run.dir))}")
