"""Talking to Slurm, PBS and LSF, and the note of its job that a run keeps."""

import json
import re
import shutil
import subprocess
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Self

from framework.errors import RunError, UserError
from framework.files import exists, is_copy, read_bytes, write_text

_ANSWER_SECONDS = 60
_FORGOTTEN = re.compile("Invalid job id|Unknown Job Id|Job has finished|is not found")
_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "SUSPENDED", "STOPPED"}  # Slurm
_WAITING |= {"Q", "H", "W", "T", "S", "PEND", "PSUSP", "USUSP", "SSUSP", "WAIT", "PROV"}  # PBS and LSF
_RUNNING = {"RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "R", "E", "RUN"}


class Scheduler(StrEnum):
    SLURM = "slurm"
    PBS = "pbs"
    LSF = "lsf"


@dataclass(frozen=True)
class Standing:
    """What a scheduler says of a job, in its own words. All is empty for one that it has forgotten."""

    state: str = ""
    reason: str = ""
    preempted: bool = False

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_running(self) -> bool:
        return self.state in _RUNNING


@dataclass(frozen=True)
class Ticket:
    """A run's latest batch job."""

    scheduler: str
    id: str
    state: str = "queued"
    """As last noted. Only a Slurm job notes more than this."""
    reason: str | None = None
    crashes: int = 0
    fruitless: int = 0
    """Starts in a row that added no checkpoint."""
    folder: str | None = field(default=None, compare=False)
    """Where it was written. A copy of the run's folder has no part in the job."""

    @staticmethod
    def path(run_dir: Path) -> Path:
        return run_dir / "job.json"

    @classmethod
    def read(cls, run_dir: Path) -> Self | None:
        path = cls.path(run_dir)
        try:
            ticket = cls(**json.loads(read_bytes(path))) if exists(path) else None
        except (ValueError, TypeError) as error:
            raise RunError(f"{path} is damaged ({error}). Remove it.") from None
        return None if ticket and is_copy(run_dir, ticket.folder) else ticket

    def write(self, run_dir: Path) -> None:
        write_text(self.path(run_dir), json.dumps(asdict(self) | {"folder": str(run_dir.absolute())}, indent=1) + "\n")

    def standing(self) -> Standing:
        query = {
            "slurm": ["squeue", "-h", "--states=all", "--Format=State:30,PreemptTime:30,Reason:200", "-j"],
            "pbs": ["qstat", "-f"],
            "lsf": ["bjobs", "-noheader", "-o", "stat"],
        }
        try:
            answer = call(*query[self.scheduler], self.id)
        except RunError as error:
            if _FORGOTTEN.search(str(error)):
                return Standing()
            raise
        if self.scheduler == Scheduler.PBS:
            return Standing(*re.findall(r"job_state = (\w)", answer)[:1])
        if self.scheduler == Scheduler.LSF or not answer:
            return Standing(answer)
        state, preempted_at, *reason = answer.split()
        return Standing(state, " ".join(reason).removeprefix("None"), preempted_at[0].isdigit())


def enqueue(scheduler: Scheduler, script: Path, after: str | None = None) -> str:
    """Submit a script from its own folder, where its output then goes. Returns the job's id."""
    command, dependency, id_pattern = {
        "slurm": (["sbatch", "--parsable"], [f"--dependency=afterok:{after}", "--kill-on-invalid-dep=yes"], r"^(\d+)"),
        "pbs": (["qsub"], ["-W", f"depend=afterok:{after}"], r"^(\d+\S*)$"),
        "lsf": (["bsub"], ["-w", f"done({after})", "-ti"], r"Job <(\d+)>"),
    }[scheduler]
    if not shutil.which(command[0]):
        raise UserError(f"--scheduler: {command[0]} is not on PATH here. Submit from a login node, or use --dry-run.")
    try:
        # bsub reads directives only from its input. The others do so there too.
        answer = call(*command, *(dependency if after else []), text=script.read_text("utf-8"), folder=script.parent)
    except RunError as error:
        raise UserError(f"{script} was not queued. {error}") from None
    if not (found := re.search(id_pattern, answer, re.MULTILINE)):
        raise RunError(f"{command[0]} named no job, so look whether {script} was queued. It said: {answer}")
    return found[1]


def cancel(scheduler: Scheduler, job: str) -> None:
    call({"slurm": "scancel", "pbs": "qdel", "lsf": "bkill"}[scheduler], job)


def call(*command: str, text: str = "", folder: Path | None = None) -> str:
    try:
        done = subprocess.run(command, input=text, cwd=folder, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{command[0]} gave no answer: {error}") from None
    if done.returncode:
        raise RunError(f"{command[0]} said: {(done.stderr + done.stdout).strip()}")
    return done.stdout.strip()
