"""Writes job scripts into a run's folder, and submits them to the scheduler."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from framework.cluster.schedulers import SCHEDULERS, JobRecord
from framework.cluster.scripts import Request, render
from framework.cluster.status import status_of
from framework.config import Config
from framework.config.loading import self_contained
from framework.system.errors import Failure, UserError
from framework.system.files import exists, read_bytes, write_text
from framework.system.redaction import redact, secrets_in_script, without_secrets
from framework.system.retry import retry
from framework.system.run_folder import RunFolder

log = logging.getLogger(__name__)


def job_requests(config: Config, scheduler: str, training: Request, preparation: Request | None) -> dict[str, Request]:
    """Each job by its script's file name, in the order in which the jobs run."""
    requests = {"prepare.sh": preparation} if preparation else {}
    if training.command == "doctor":
        requests["doctor.sh"] = training
    else:
        requests["job.sh"] = training if SCHEDULERS[scheduler].requeues else _with_time_limit(training, config)
    for request in requests.values():
        for kind in secrets_in_script("\n".join([*request.arguments, *request.directives, *request.setup])):
            raise _secret_error("The job script", kind)
    return requests


def refuse_secret_config(config: Config, source: Path) -> None:
    """The job's copy of the file at `source` cannot be redacted. Its comments may hold harmless URLs with queries."""
    for kind in secrets_in_script(self_contained(source)[0].decode(errors="replace"), queries=False):
        raise _secret_error(source, kind)
    mappings = {f"model.{key}": getattr(config.model, key) for key in ("config", "overrides", "factory_args")}
    mappings |= {"train.loss_args": config.train.loss_args, "optimizer.factory_args": config.optimizer.factory_args}
    mappings |= {f"callbacks.{index}.args": callback.args for index, callback in enumerate(config.callbacks)}
    for key, settings in mappings.items():
        if without_secrets(settings) != settings:
            raise _secret_error(source, f"in {key}")
    if any(redact(each.path) != each.path for each in (*config.data.sources, *config.data.validation_sources.values())):
        raise _secret_error(source, "perhaps, in a URL's query")


def _secret_error(place: str | Path, kind: str) -> UserError:
    return UserError(
        f"{place} holds a secret ({kind}), which would be stored in the run's folder. Keep it in your "
        "environment, or let the job read it from a file: --setup 'source ~/.secrets'."
    )


def config_copy(folder: RunFolder, source: Path, *, doctor: bool) -> Path:
    """A job reads its config at every start, so it gets a copy that later edits do not change."""
    return folder.path / f"{'doctor' if doctor else 'job'}-config{self_contained(source)[1]}"


def submit_jobs(folder: RunFolder, scheduler: str, requests: dict[str, Request], source: Path) -> list[str]:
    """Store the scripts and the config at `source`, and return the jobs' ids. Each job waits for the one before it."""
    doctor = any(request.command == "doctor" for request in requests.values())
    copy, (content, _) = config_copy(folder, source, doctor=doctor), self_contained(source)
    for name, request in requests.items():
        write_text(folder.path / name, render(scheduler, request))
    retry(lambda: copy.write_bytes(content), f"copy {source}")
    jobs: list[str] = []
    try:
        for name, request in requests.items():
            jobs.append(_submit(scheduler, folder.path / name, request, jobs[-1] if jobs else None))
    except Failure:
        for job in jobs:
            log.info("Cancelling job %s", job)
            SCHEDULERS[scheduler].cancel(job)
        raise
    if not doctor:
        JobRecord(scheduler, jobs[-1]).write(folder)
    return jobs


def _submit(scheduler: str, script: Path, request: Request, after: str | None) -> str:
    """The estimate of the memory is generous, and a cluster that does not count memory refuses any amount."""
    try:
        return SCHEDULERS[scheduler].submit(script, after)
    except UserError as error:
        refusal = SCHEDULERS[scheduler].memory_refusal
        if not (request.memory and refusal and refusal in str(error)):
            raise
    log.warning(
        "No node is known to have the %d GiB that the job may need, so it asks for all there is", request.memory
    )
    write_text(script, render(scheduler, replace(request, memory=0)))
    return SCHEDULERS[scheduler].submit(script, after)


def _with_time_limit(request: Request, config: Config) -> Request:
    """This scheduler gives no warning before its limit, so `run.time_limit` must stop the run in time."""
    configured = config.run.time_limit
    if request.seconds is None:
        if configured is None:
            log.warning("Without --time or run.time_limit, the queue's limit ends this job with no last save.")
        return request
    seconds = request.seconds // 60 * 60 - request.lead_seconds
    if configured and configured.seconds <= seconds:
        return request
    log.info("run.time_limit is set to %d s, so that the job saves before its limit", seconds)
    return replace(request, arguments=(*request.arguments, f"run.time_limit={seconds}s"))


def refuse_others_files(folder: RunFolder, scripts: Iterable[str], copy: Path) -> None:
    """A script of ours has its `set_up` function, and the copy of a config never comes without one."""
    folder.refuse_others_files()
    found = [path for name in scripts if exists(path := folder.path / name)]
    theirs = [path for path in found if b"\nset_up() {\n" not in read_bytes(path)]
    for path in theirs or ([copy] if exists(copy) and not found else []):
        raise UserError(f"run.dir: a job would replace {path}, which no job has made. Choose another folder.")


def refuse_second_job(folder: RunFolder) -> None:
    if (status := status_of(folder)).state in ("queued", "running"):
        job = f" as job {status.job}" if status.job else ""
        raise UserError(f"run.dir: {folder.path} is {status.state} already{job}. Stop that, or choose another folder.")
