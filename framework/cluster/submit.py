"""From requests to job scripts in a run's folder, and from there to the scheduler."""

import logging
from dataclasses import replace
from pathlib import Path

from framework.cluster.condition import condition_of
from framework.cluster.schedulers import Scheduler, Ticket, cancel, enqueue
from framework.cluster.scripts import Request, render
from framework.cluster.secrets import refuse_secrets
from framework.config import Config
from framework.errors import Failure, UserError
from framework.files import write_text
from framework.folder import RunFolder
from framework.retry import retry

log = logging.getLogger(__name__)


def job_scripts(config: Config, scheduler: Scheduler, training: Request, preparation: Request | None) -> dict[str, str]:
    """By file name, in the order in which they run."""
    requests = {"prepare.sh": preparation} if preparation else {}
    requests["job.sh"] = training if scheduler == Scheduler.SLURM else _stopping_in_time(training, config)
    scripts = {name: render(scheduler, request) for name, request in requests.items()}
    for request in requests.values():
        refuse_secrets("\n".join([*request.arguments, *request.directives, *request.setup]), "The job script")
    return scripts


def config_copy(folder: RunFolder, source: Path) -> Path:
    """A job reads its config at every start, so it gets a copy that later edits do not reach."""
    return folder.path / ("job-config.json" if source.suffix.lower() == ".json" else "job-config.yaml")


def queue(folder: RunFolder, scheduler: Scheduler, scripts: dict[str, str], source: Path) -> list[str]:
    """Store the scripts and the config at `source`, and return the id of each script's job."""
    retry(lambda: config_copy(folder, source).write_bytes(source.read_bytes()), f"copy {source}")
    for name, script in scripts.items():
        write_text(folder.path / name, script)
    jobs = _enqueue_in_turn(scheduler, [folder.path / name for name in scripts])
    Ticket(scheduler, jobs[-1]).write(folder.path)
    return jobs


def _stopping_in_time(request: Request, config: Config) -> Request:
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


def refuse_second_job(folder: RunFolder) -> None:
    if (condition := condition_of(folder)).state in ("queued", "running"):
        job = f" as job {condition.job}" if condition.job else ""
        raise UserError(
            f"run.dir: {folder.path} is {condition.state} already{job}. Stop that, or choose another folder."
        )


def _enqueue_in_turn(scheduler: Scheduler, scripts: list[Path]) -> list[str]:
    """Each job waits for the one before."""
    jobs: list[str] = []
    for script in scripts:
        try:
            jobs.append(enqueue(scheduler, script, after=jobs[-1] if jobs else None))
        except Failure:
            for job in jobs:
                log.info("Cancelling job %s", job)
                cancel(scheduler, job)
            raise
    return jobs
