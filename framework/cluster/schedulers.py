"""What differs between Slurm, PBS and LSF: the commands that submit, cancel and query a job."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from framework.system.errors import RunError, UserError

_TIMEOUT_SECONDS = 60
_INHERITED = re.compile(r"SLURM_(?!CONF|CLUSTERS$|JWT$)|SQUEUE_|SCANCEL_")
"""Variables that describe the job whose shell this is, or that filter the jobs that Slurm's commands see."""
_SBATCH_OPTIONS = {
    "PARTITION": "partition",
    "ACCOUNT": "account",
    "TIMELIMIT": "time",
    "JOB_NAME": "job-name",
    "GPUS_PER_NODE": "gpus-per-node",
    "SIGNAL": "signal",
    "OPEN_MODE": "open-mode",
    **dict.fromkeys(("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"), "mem"),
}
"""sbatch lets each of these variables outrank the script's own option."""


@dataclass(frozen=True)
class SchedulerState:
    """A job's state and its reason, in the scheduler's own words. Both are empty for a job that it no longer knows."""

    state: str = ""
    reason: str = ""
    preempted: bool = False


@dataclass(frozen=True, kw_only=True)
class Scheduler:
    """A scheduler's commands, and the patterns that read their output."""

    submit_command: str
    dependency_options: str
    """The options with which a job waits until the job `{job}` has succeeded."""
    job_id_pattern: str
    cancel_command: str
    query_command: str
    state_pattern: str
    """Finds the group `state` in the query's output, and `reason` and `preempted` if the scheduler reports them."""
    unknown_job_pattern: str
    queued_states: set[str]
    running_states: set[str]
    cancelled_state: str | None = None
    failed_dependency_reason: str | None = None
    memory_refusal: str | None = None
    """The answer to a request that no node can meet. A request for 0 then stands for all of a node's memory."""
    requeues: bool = False
    """Whether the job script catches a warning before the time limit, and requeues the job."""

    def submit(self, script: Path, after: str | None = None) -> str:
        """Submit a script from its own folder, where its output then goes, and return the job's id."""
        program, *options = self.submit_command.split()
        if not shutil.which(program):
            raise UserError(f"--scheduler: {program} is not on PATH here. Submit from a login node, or use --dry-run.")
        options += self.dependency_options.format(job=after).split() if after else []
        try:  # bsub reads directives only from standard input, and the other schedulers accept a script there too.
            output = run_command(program, *options, stdin=script.read_text("utf-8"), cwd=script.parent)
        except RunError as error:
            raise UserError(f"{script} was not queued. {error}") from None
        if not (found := re.search(self.job_id_pattern, output, re.MULTILINE)):
            raise RunError(f"{program} printed no job id, so check whether {script} was queued. It printed: {output}")
        return found[1]

    def cancel(self, job: str) -> None:
        run_command(*self.cancel_command.split(), job)

    def query(self, job: str) -> SchedulerState:
        try:
            found = re.search(self.state_pattern, run_command(*self.query_command.split(), job))
        except RunError as error:
            if re.search(self.unknown_job_pattern, str(error)):
                return SchedulerState()
            raise
        fields = found.groupdict() if found else {}
        return SchedulerState(fields.get("state", ""), fields.get("reason", ""), bool(fields.get("preempted")))


SCHEDULERS = {
    "slurm": Scheduler(
        submit_command="sbatch --parsable",
        dependency_options="--dependency=afterok:{job} --kill-on-invalid-dep=yes",
        job_id_pattern=r"^(\d+)",
        cancel_command="scancel",
        query_command="squeue -h --states=all --Format=State:30,PreemptTime:30,Reason:200 -j",
        state_pattern=r"(?P<state>\S+) +(?P<preempted>\d)?\S* *(None)?(?P<reason>.*)",  # Such as "RUNNING N/A None".
        unknown_job_pattern="Invalid job id",
        queued_states={"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "SUSPENDED", "STOPPED"},
        running_states={"RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT"},
        cancelled_state="CANCELLED",
        failed_dependency_reason="DependencyNeverSatisfied",
        memory_refusal="Memory specification can not be satisfied",
        requeues=True,
    ),
    "pbs": Scheduler(
        submit_command="qsub",
        dependency_options="-W depend=afterok:{job}",
        job_id_pattern=r"^(\d+\S*)$",
        cancel_command="qdel",
        query_command="qstat -f",
        state_pattern=r"job_state = (?P<state>\w)",
        unknown_job_pattern="Unknown Job Id|Job has finished",
        queued_states={"Q", "H", "W", "T", "S"},
        running_states={"R", "E"},
    ),
    "lsf": Scheduler(
        submit_command="bsub",
        dependency_options="-w done({job}) -ti",
        job_id_pattern=r"Job <(\d+)>",
        cancel_command="bkill",
        query_command="bjobs -noheader -o stat",
        state_pattern=r"(?P<state>\S+)",
        unknown_job_pattern="is not found",
        queued_states={"PEND", "PSUSP", "USUSP", "SSUSP", "WAIT", "PROV"},
        running_states={"RUN"},
    ),
}


def run_command(*command: str, stdin: str = "", cwd: Path | None = None) -> str:
    """The output of a scheduler's command, run without the variables that would redirect it."""
    outranked = {f"SBATCH_{name}" for name, option in _SBATCH_OPTIONS.items() if f"\n#SBATCH --{option}=" in stdin}
    environment = {name: text for name, text in os.environ.items() if not (_INHERITED.match(name) or name in outranked)}
    try:
        done = subprocess.run(
            command, input=stdin, cwd=cwd, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{command[0]} gave no answer: {error}") from None
    if done.returncode:
        raise RunError(f"{command[0]} failed: {(done.stderr + done.stdout).strip()}")
    return done.stdout.strip()
