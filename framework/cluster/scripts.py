"""Renders job scripts from `templates/`."""

import os
import re
import shlex
import sys
from dataclasses import dataclass, replace
from typing import Literal, Self

import jinja2

from framework.system.errors import UserError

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

    def __post_init__(self) -> None:
        for flag, word in {"--partition": self.partition, "--account": self.account}.items():
            if word is not None and not re.fullmatch(r"[\w.,@:+/-]+", word):
                raise UserError(f"{flag}: {word!r} is not a name")
        for directive in self.directives:
            if not (re.fullmatch(r"-.+", directive) and directive.isprintable()):
                raise UserError(f"{directive!r} is not a directive: write one option, such as --directive=--qos=high")
        if any(re.search(r"(?m)^\s*#(SBATCH|PBS|BSUB)", line) for line in self.setup):
            raise UserError("--setup holds a line for the scheduler. Give that with --directive.")

    def preparation(self, directives: tuple[str, ...]) -> Self:
        """The job that tokenizes for this one. It needs no GPU, so it takes no partition or directive from this."""
        on_cpu = replace(self, nodes=1, gpus=0, cpus=self.cores, partition=None, directives=directives)
        return replace(on_cpu, name=f"{self.name}-prepare", command="prepare")

    def doctor_job(self) -> Self:
        """The job that runs the doctor on nodes like this one's. A short job gets through the queue sooner."""
        seconds = min(self.seconds or _DOCTOR_SECONDS, _DOCTOR_SECONDS)
        return replace(self, name=f"{self.name}-doctor", command="doctor", seconds=seconds)

    def with_memory(self, needed: int) -> Self:
        """It asks for that many bytes on each node, unless it only tokenizes or a directive names an amount."""
        is_stated = any(re.search(r"--mem(-per-\w+)?[= ]|\b[pv]?mem=|^-M", each) for each in self.directives)
        return self if is_stated or self.command == "prepare" else replace(self, memory=-(-needed // 2**30))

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
