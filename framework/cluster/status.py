"""A run's status, from the scheduler, job.json, the lease's heartbeat and status.json."""

import json
import logging
import os
from dataclasses import asdict, dataclass, field
from typing import Self

from framework.cluster.schedulers import SCHEDULERS, SchedulerState
from framework.system import lease
from framework.system.errors import RunError
from framework.system.files import changed_at, exists, is_copy, write_text
from framework.system.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobRecord:
    """A run's latest batch job, as stored in job.json."""

    scheduler: str
    id: str
    state: str = "queued"
    """Only a job that requeues itself updates this after it was submitted."""
    reason: str | None = None
    crashes: int = 0
    fruitless: int = 0
    """How many starts in a row have added no checkpoint."""
    folder: str | None = field(default=None, compare=False)
    """Where the record was written. A copy of the run's folder does not belong to the job."""

    @classmethod
    def read(cls, run: RunFolder) -> Self | None:
        try:
            record = cls(**json.loads(run.job_file.read_bytes())) if exists(run.job_file) else None
        except (ValueError, TypeError) as error:
            raise RunError(f"{run.job_file} is damaged ({error}). Remove it.") from None
        return None if record and is_copy(run.path, record.folder) else record

    def write(self, run: RunFolder) -> None:
        write_text(run.job_file, json.dumps(asdict(self) | {"folder": str(run.path.absolute())}, indent=1) + "\n")


@dataclass(frozen=True)
class RunStatus:
    """What `pretrain status` says of a run, and the id of the batch job that this comes from."""

    state: str | None
    """One of running, queued, stopped, failed and finished, or None if the folder has never had a job."""
    reason: str | None = None
    job: str | None = None


def status_of(folder: RunFolder) -> RunStatus:
    record, status = JobRecord.read(folder), folder.status()
    record_time, status_time = changed_at(folder.job_file), changed_at(folder.status_file)
    queried = _query(record) if record and record.state != "finished" else None
    if record and queried and queried.state in SCHEDULERS[record.scheduler].queued_states:
        reasons = record.reason and f"again because {record.reason}", queried.reason and f"waiting on {queried.reason}"
        return RunStatus("queued", "; ".join(filter(None, reasons)) or None, record.id)
    if record and queried and queried.state in SCHEDULERS[record.scheduler].running_states:
        return RunStatus("running", "starting or ending" if record_time > status_time else None, record.id)
    has_ended = record is not None and record.state in ("stopped", "failed", "finished")
    if lease.has_heartbeat(folder.lease, since=record_time if has_ended else 0):
        return RunStatus("running")
    # A job that trains on first moves final/. One with a mirror has yet to upload it.
    if status.state in (None, "running") and exists(folder.final) and not exists(folder.mirror_id):
        return RunStatus("finished")
    if record and record_time > status_time and status.state != "finished":
        return _from_job_record(record, queried)
    if status.state == "running":
        return RunStatus("failed", _why_unwritable(folder) or "it was killed, or lost its node")
    if status.state is None and exists(folder.config):
        return RunStatus("stopped", f"the reason is not known, since {folder.status_file.name} is damaged or gone")
    return RunStatus(status.state, status.reason)


def _why_unwritable(folder: RunFolder) -> str | None:
    """Why the run's disk takes no writes, if that is so. A job could not have recorded such a failure."""
    disk = os.statvfs(folder.path)
    if disk.f_flag & os.ST_RDONLY:
        return "its disk is read-only"
    return "its disk is full" if disk.f_blocks and disk.f_bavail * disk.f_frsize < 2**16 else None


def _query(record: JobRecord) -> SchedulerState | None:
    try:
        return SCHEDULERS[record.scheduler].query(record.id)
    except RunError as error:
        log.warning("The state of job %s may be out of date. %s", record.id, error)
        return None


def _from_job_record(record: JobRecord, queried: SchedulerState | None) -> RunStatus:
    """The status of a run whose ranks have not written status.json since job.json was written."""
    scheduler = SCHEDULERS[record.scheduler]
    if queried is None or record.state not in ("queued", "running"):
        return RunStatus(record.state, record.reason, record.id)
    if queried.state == scheduler.cancelled_state and queried.reason == scheduler.failed_dependency_reason:
        return RunStatus("failed", "tokenizing failed: its job's output, in the run's folder, says why", record.id)
    if queried.state == scheduler.cancelled_state:
        return RunStatus("stopped", "the job was cancelled", record.id)
    return RunStatus("failed", "the job ended before it trained: it was cancelled, or its output says why", record.id)
