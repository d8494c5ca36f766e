"""`pretrain submit`."""

import re
import shlex
from typing import Annotated, Literal

import typer

from framework.cli.arguments import ConfigArguments, config_from, split
from framework.cli.output import say
from framework.cluster.schedulers import SCHEDULERS
from framework.system.errors import UserError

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
    prepare_directive: Annotated[Lines, typer.Option(metavar="OPTION", help="A --directive for that job.")] = None,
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
    if prepare_directive and not prepare:
        raise UserError("--prepare-directive needs --prepare")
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
    requests = [training.preparation(tuple(prepare_directive or ()))] if prepare else []
    requests.append(training.doctor_job() if doctor else training)
    jobs = Submission(config, find_preset(name, "recipes", ".yaml").absolute(), scheduler, requests, dry_run)

    from framework.planning.host_memory import node_bytes
    from framework.planning.preflight import check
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
