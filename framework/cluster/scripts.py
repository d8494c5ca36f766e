"""Job scripts. `python -m framework.cluster.scripts launch` writes the examples from the same templates."""

import os
import re
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import jinja2

from framework.errors import UserError

_CORES_PER_RANK = 4
_LEAD_SECONDS = 600


def quote(word: str) -> str:
    """One word of bash, on one line. LSF takes any line that starts with #BSUB for a directive, in quotes too."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"\\'" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("framework.cluster"),
    undefined=jinja2.StrictUndefined,
    comment_start_string="{##",  # The usual one is also bash's length of an array.
    trim_blocks=True,
    keep_trailing_newline=True,
)
_templates.filters["quote"] = quote


@dataclass(frozen=True)
class Request:
    """What a job asks of the scheduler, and what it runs."""

    name: str
    arguments: tuple[str, ...]
    nodes: int
    gpus: int = 0
    """This and `cpus` are for each node."""
    cpus: int | None = None
    seconds: int | None = None
    partition: str | None = None
    account: str | None = None
    directives: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    retries: int = 10
    directory: str | None = None
    """This and `python` are None in an example, which finds them when it runs."""
    python: str | None = None
    prepares: bool = False
    """Whether it tokenizes instead of training."""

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
        """The job that tokenizes for this one. What asks for GPU nodes would not suit it."""
        on_cpu = replace(self, nodes=1, gpus=0, cpus=self.cores, partition=None, directives=directives)
        return replace(on_cpu, name=f"{self.name}-prepare", prepares=True)

    @property
    def ranks_per_node(self) -> int:
        return self.gpus or 1

    @property
    def cores(self) -> int:
        return self.cpus or _CORES_PER_RANK * self.ranks_per_node

    @property
    def lead_seconds(self) -> int:
        """How long before its limit the job starts to save."""
        return min(_LEAD_SECONDS, self.seconds // 4) if self.seconds else _LEAD_SECONDS

    @property
    def clock(self) -> str:
        minutes, seconds = divmod(self.seconds or 0, 60)
        return f"{minutes // 60:02d}:{minutes % 60:02d}:{seconds:02d}"


def render(kind: str, request: Request) -> str:
    """`kind` is a scheduler, or `hostfile`."""
    return _templates.get_template(f"{kind}.sh.jinja").render(job=request)


def parse_time(text: str) -> int:
    """The seconds of a time limit. `12:00` is refused, since Slurm reads minutes into it and LSF hours."""
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        seconds = sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
    elif match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(min|h)", text):
        seconds = round(float(match[1]) * (3600 if match[2] == "h" else 60))
    else:
        raise UserError(f"--time is '{text}': write 24h, 90min, or [days-]hours:minutes:seconds")
    if seconds < 60:
        raise UserError(f"--time is '{text}', but a job needs at least a minute")
    return seconds


def examples() -> dict[str, str]:
    """The scripts in `launch/`, by file name."""
    request = Request("pretrain", ("demo",), nodes=2, gpus=8, seconds=24 * 3600)
    timed = replace(request, arguments=("demo", "run.time_limit=23.8h"))
    requests = {"hostfile": request, "slurm": request, "pbs": timed, "lsf": timed}
    return {f"{kind}.sh": render(kind, request) for kind, request in requests.items()}


if __name__ == "__main__":
    for name, script in examples().items():
        (path := Path(sys.argv[1], name)).write_text(script, encoding="utf-8")
        path.chmod(0o755)
