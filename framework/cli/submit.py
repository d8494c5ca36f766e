"""`pretrain submit`."""

import re
import shlex
from typing import Annotated, Literal

import typer

from framework.cli.arguments import ConfigArguments, config_from, split
from framework.cli.output import say
from framework.cluster.schedulers import SCHEDULERS
from framework.system.errors import UserError
from framework.system.run_folder import RunFolder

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
    from framework.cluster import submit as jobs
    from framework.cluster.scripts import Request, parse_time, render
    from framework.config.presets import find_preset

    if retries is not None and not SCHEDULERS[scheduler].requeues:
        raise UserError("--retries: only a Slurm job requeues itself. Leave it out.")
    if prepare_directive and not prepare:
        raise UserError("--prepare-directive needs --prepare")
    config = config_from(arguments)
    name, overrides = split(arguments)
    source = find_preset(name, "recipes", ".yaml").absolute()
    folder = RunFolder(config.run.dir.absolute())
    training = Request(
        name=re.sub(r"^[^A-Za-z]*|[^\w.-]", "", folder.path.name, flags=re.ASCII)[:64] or "pretrain",
        arguments=(str(source if dry_run else jobs.config_copy(folder, source, doctor=doctor)), *overrides),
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
    preparation = training.preparation(tuple(prepare_directive or ())) if prepare else None
    requests = jobs.job_requests(config, scheduler, training.doctor_job() if doctor else training, preparation)
    jobs.refuse_secret_config(config, source)
    jobs.refuse_others_files(folder, requests, jobs.config_copy(folder, source, doctor=doctor))
    if not (dry_run or doctor):
        jobs.refuse_second_job(folder)

    from framework.planning.host_memory import node_bytes
    from framework.planning.preflight import check
    from framework.run.resume_point import record_hub_commits

    spec = check(config, nodes, training.ranks_per_node)
    memory = node_bytes(spec, training.ranks_per_node, "cuda" if gpus_per_node else "cpu")
    requests = {name: request.with_memory(memory) for name, request in requests.items()}
    if dry_run:
        print(*(render(scheduler, request) for request in requests.values()), sep="\n", end="")
        return
    folder.create()
    if prepare or not doctor:
        record_hub_commits(folder)  # The training job must use the same hub commits as the tokenizing job.
    for job, script in zip(jobs.submit_jobs(folder, scheduler, requests, source), requests, strict=True):
        say(f"Queued job {job}: {folder.path / script}")
    if doctor:
        say("The diagnosis will be in that job's output.")
    else:
        say(f"Follow it with: pretrain status {shlex.quote(str(config.run.dir))}")
