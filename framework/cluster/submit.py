"""Renders job scripts from `templates/`, writes them into a run's folder, and submits them to the scheduler."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import jinja2

from framework.cluster.schedulers import SCHEDULERS
from framework.cluster.status import JobRecord, status_of
from framework.config import Config
from framework.config.loading import self_contained
from framework.config.values import Span
from framework.system.errors import Failure, UserError
from framework.system.files import exists, write_chunks, write_text
from framework.system.redaction import redact, secrets_in_script, without_secrets
from framework.system.run_folder import RunFolder

log = logging.getLogger(__name__)

_CORES_PER_RANK = 4
_LEAD_SECONDS = 600
_DOCTOR_SECONDS = 900
_UNSET = "\0"  # No command-line argument can hold this character.


def quote(word: str) -> str:
    """Quote a word for bash, on one line. LSF reads any line that starts with #BSUB as a directive, even in quotes."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"\\'" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("framework.cluster"),
    undefined=jinja2.StrictUndefined,
    comment_start_string="{##",  # The default, {#, also appears in bash's ${#array[@]}.
    trim_blocks=True,
    finalize=lambda value: _UNSET if value is None else value,
)
TEMPLATES.filters |= {"quote": quote, "drop_unset_lines": lambda text: re.sub(f".*{_UNSET}.*\n", "", text)}


@dataclass(frozen=True)
class Request:
    """What a job asks of the scheduler, and what it runs."""

    name: str
    arguments: tuple[str, ...]
    nodes: int
    gpus: int = 0
    """This and `cpus` are per node."""
    cpus: int | None = None
    seconds: int | None = None
    partition: str | None = None
    account: str | None = None
    directives: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    retries: int = 10
    command: Literal["run", "prepare", "doctor"] = "run"
    memory: int | None = None
    """GiB of host memory on each node."""
    jobs: int = 1
    """The size of the array, for a request that tokenizes."""

    def __post_init__(self) -> None:
        for flag, word in {"--partition": self.partition, "--account": self.account}.items():
            if word is not None and not re.fullmatch(r"[\w.,@:+/-]+", word):
                raise UserError(f"{flag}: {word!r} is not a name")
        for directive in self.directives:
            if not (re.fullmatch(r"-.+", directive) and directive.isprintable()):
                raise UserError(f"{directive!r} is not a directive: write one option, such as --directive=--qos=high")
        if any(re.search(r"(?m)^\s*#(SBATCH|PBS|BSUB)", line) for line in self.setup):
            raise UserError("--setup holds a line for the scheduler. Give that with --directive.")

    def preparation(self, directives: tuple[str, ...], jobs: int = 1) -> Self:
        """The jobs that tokenize for this one. They need no GPU, so they take no partition or directive from this."""
        on_cpu = replace(self, nodes=1, gpus=0, cpus=self.cores, partition=None, directives=directives)
        return replace(on_cpu, name=f"{self.name}-prepare", command="prepare", jobs=jobs)

    def doctor_job(self) -> Self:
        """The job that runs the doctor on nodes like this one's. A short job gets through the queue sooner."""
        seconds = min(self.seconds or _DOCTOR_SECONDS, _DOCTOR_SECONDS)
        return replace(self, name=f"{self.name}-doctor", command="doctor", seconds=seconds)

    def with_memory(self, needed: int) -> Self:
        """This request for `needed` bytes on each node, unless it only tokenizes or a directive names an amount."""
        is_stated = any(re.search(r"--mem(-per-\w+)?[= ]|\b[pv]?mem=|^-M", each) for each in self.directives)
        return self if is_stated or self.command == "prepare" else replace(self, memory=-(-needed // 2**30))

    def stopping_in_time(self, configured: Span | None) -> Self:
        """This request with a `run.time_limit` that saves in time, for a scheduler that gives no warning."""
        if self.seconds is None:
            if configured is None:
                log.warning("Without --time or run.time_limit, the queue's limit ends this job with no last save.")
            return self
        seconds = self.seconds // 60 * 60 - self.lead_seconds
        if configured and configured.seconds <= seconds:
            return self
        log.info("run.time_limit is set to %d s, so that the job saves before its limit", seconds)
        return replace(self, arguments=(*self.arguments, f"run.time_limit={seconds}s"))

    @property
    def script_name(self) -> str:
        return "job.sh" if self.command == "run" else f"{self.command}.sh"

    @property
    def array(self) -> str | None:
        """LSF's arrays cannot start at 0."""
        return f"1-{self.jobs}" if self.jobs > 1 else None

    @property
    def ranks_per_node(self) -> int:
        return self.gpus or 1

    @property
    def cores(self) -> int:
        return self.cpus or _CORES_PER_RANK * self.ranks_per_node

    @property
    def lead_seconds(self) -> int:
        """How long before its time limit the job starts to save."""
        return min(_LEAD_SECONDS, self.seconds // 4) if self.seconds else _LEAD_SECONDS

    @property
    def walltime(self) -> str | None:
        minutes, seconds = divmod(self.seconds or 0, 60)
        return f"{minutes // 60:02d}:{minutes % 60:02d}:{seconds:02d}" if self.seconds else None


def render(scheduler: str, request: Request) -> str:
    template = TEMPLATES.get_template(f"{scheduler}.sh.jinja")
    return template.render(job=request, directory=os.getcwd(), python=sys.executable)


def parse_time(text: str) -> int:
    """A time limit in seconds. `12:00` is refused, since it means 12 minutes to Slurm and 12 hours to LSF."""
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        seconds = sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
    elif match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(min|h)", text):
        seconds = round(float(match[1]) * (3600 if match[2] == "h" else 60))
    else:
        raise UserError(f"--time is '{text}': write 24h, 90min, or [days-]hours:minutes:seconds")
    if seconds < 60:
        raise UserError(f"--time is '{text}', but a job needs at least a minute")
    return seconds


class Submission:
    """The jobs of one `pretrain submit`, each of which waits for the one before it. Making it checks them."""

    def __init__(
        self, config: Config, source: Path, scheduler: str, requests: Sequence[Request], dry_run: bool
    ) -> None:
        """`source` is the config's file, and the requests' `arguments` are the overrides."""
        self.folder, self._scheduler = RunFolder(config.run.dir.absolute()), scheduler
        self._trains = requests[-1].command == "run"
        # A job reads its config at every start, so it gets a copy that later edits do not change.
        self._content, suffix = self_contained(source)
        self._copy = self.folder.path / f"{'job' if self._trains else 'doctor'}-config{suffix}"
        named = str(source if dry_run else self._copy)
        self._requests = [replace(each, arguments=(named, *each.arguments)) for each in requests]
        if self._trains and not SCHEDULERS[scheduler].requeues:
            self._requests[-1] = self._requests[-1].stopping_in_time(config.run.time_limit)
        self._refuse_secrets(config, source)
        self._refuse_others_files()
        if self._trains and not dry_run and (status := status_of(self.folder)).state in ("queued", "running"):
            job = f" as job {status.job}" if status.job else ""
            raise UserError(
                f"run.dir: {self.folder.path} is {status.state} already{job}. Stop that, or choose another folder."
            )

    def scripts(self, memory: int) -> list[str]:
        """The jobs' scripts, if a node needs `memory` bytes."""
        return [render(self._scheduler, request.with_memory(memory)) for request in self._requests]

    def queue(self, memory: int) -> dict[Path, str]:
        """Store the config and the scripts, submit them, and return each script's job. A failure leaves none queued."""
        requests = {self.folder.path / each.script_name: each.with_memory(memory) for each in self._requests}
        for script, request in requests.items():
            write_text(script, render(self._scheduler, request))
        write_chunks(self._copy, lambda: [self._content])
        jobs: dict[Path, str] = {}
        job = None
        try:
            for script, request in requests.items():
                job = jobs[script] = self._submit(script, request, after=job)
        except Failure:
            for job in jobs.values():
                log.info("Cancelling job %s", job)
                SCHEDULERS[self._scheduler].cancel(job)
            raise
        if self._trains:
            JobRecord(self._scheduler, str(job)).write(self.folder)
        return jobs

    def _submit(self, script: Path, request: Request, after: str | None) -> str:
        scheduler = SCHEDULERS[self._scheduler]
        try:
            return scheduler.submit(script, after)
        except UserError as error:
            if not (request.memory and scheduler.memory_refusal and scheduler.memory_refusal in str(error)):
                raise
        # The estimate is generous, and a cluster that does not count memory refuses any amount.
        log.warning("No node is known to have the %d GiB that the job may need, so it asks for all", request.memory)
        write_text(script, render(self._scheduler, replace(request, memory=0)))
        return scheduler.submit(script, after)

    def _refuse_secrets(self, config: Config, source: Path) -> None:
        """Neither a script nor the config's copy can be redacted. The config's comments may hold harmless queries."""
        for request in self._requests:
            for kind in secrets_in_script("\n".join([*request.arguments, *request.directives, *request.setup])):
                raise _secret_error("The job script", kind)
        for kind in secrets_in_script(self._content.decode(errors="replace"), queries=False):
            raise _secret_error(source, kind)
        mappings = {f"model.{key}": getattr(config.model, key) for key in ("config", "overrides", "factory_args")}
        mappings |= {"train.loss_args": config.train.loss_args, "optimizer.factory_args": config.optimizer.factory_args}
        mappings |= {f"callbacks.{index}.args": callback.args for index, callback in enumerate(config.callbacks)}
        for key, settings in mappings.items():
            if without_secrets(settings) != settings:
                raise _secret_error(source, f"in {key}")
        for each in (*config.data.sources, *config.data.validation_sources.values(), *config.data.benchmark_sources):
            if redact(each.path) != each.path:
                raise _secret_error(source, "perhaps, in a URL's query")

    def _refuse_others_files(self) -> None:
        """A script of ours has its `set_up` function, and the copy of a config never comes without one."""
        self.folder.refuse_others_files()
        found = [path for each in self._requests if exists(path := self.folder.path / each.script_name)]
        theirs = [path for path in found if b"\nset_up() {\n" not in path.read_bytes()]
        for path in theirs or ([self._copy] if exists(self._copy) and not found else []):
            raise UserError(f"run.dir: a job would replace {path}, which no job has made. Choose another folder.")


def _secret_error(place: str | Path, kind: str) -> UserError:
    return UserError(
        f"{place} holds a secret ({kind}), which would be stored in the run's folder. Keep it in your "
        "environment, or let the job read it from a file: --setup 'source ~/.secrets'."
    )
