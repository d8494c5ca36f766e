"""The HTML page of `pretrain report`, and that of a sweep or a ladder."""

import json
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import jinja2
import numpy as np

from framework.report.charts import COLORS, NOT_FINITE, RATIOS, SHADES, Figure, color_of, heat_maps, sections_of
from framework.report.history import History, spikes_of
from framework.system.errors import UserError
from framework.system.files import exists, write_text
from framework.system.formatting import count, duration, size
from framework.system.jsonl import Row
from framework.system.logs import counted
from framework.system.remote import Location, RemotePath
from framework.system.retry import io_failure
from framework.system.run_folder import RunFolder

T = TypeVar("T")

_SIGNATURE = '<meta name="generator" content="pretrain report">'
_SAMPLES_IN_VIEW, _SAMPLES, _EVENTS = 4, 40, 100
"""The most samples that are shown per prompt, folded and unfolded, and the most events per run."""


def write_report(paths: Sequence[Location], out: Path | None) -> Path:
    """Write the report on some runs, and return its path. That on a mirror goes to the working directory."""
    distinct = {Path("/", path.url) if isinstance(path, RemotePath) else path.resolve(): path for path in paths}
    named = list(zip(distinct.values(), _names(list(distinct)), strict=True))
    for path in paths:
        RunFolder.check(path)
    out = out or (paths[0] if isinstance(paths[0], Path) else Path()) / "report.html"
    _write_page(out, lambda: _render([History.read(*each) for each in named]), "Name another file with --out.")
    return out


def _write_page(out: Path, make: Callable[[], str], advice: str = "Move it away.") -> None:
    try:
        if out.exists() and not _is_a_report(out):
            raise UserError(f"{out} exists and is not a report, so it is left as it is. {advice}")
        page = make()
        out.parent.mkdir(parents=True, exist_ok=True)
        write_text(out, page)
    except OSError as error:
        raise io_failure(error) or UserError(f"Cannot write {out}: {error}. {advice}") from None


def _render(runs: Sequence[History], comparison: "ComparisonReport | None" = None) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.get_template("page.html").render(
        comparison=comparison,
        signature=_SIGNATURE,
        written=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        runs=[_view(run, color_of(index)) for index, run in enumerate(runs)],
        sections=sections_of(runs),
        shades=list(zip(SHADES, RATIOS, strict=True)),
        not_finite=NOT_FINITE,
        differences=_differences(runs),
    )
    return page.encode(errors="backslashreplace").decode()  # JSON may hold half of a surrogate pair.


def _is_a_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNATURE.encode() in file.read(1000)


def _names(paths: Sequence[Path]) -> list[str]:
    """Each run's path below the folder that all of them share."""
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _view(run: History, color: str) -> dict[str, Any]:
    prompts: dict[str, list[Row]] = {}
    for sample in run.events["sample"]:
        prompts.setdefault(sample["prompt"], []).append(sample)
    events = sorted((row for kind in run.events if kind != "sample" for row in run.events[kind]), key=_event_order)
    notable = events if len(events) <= _EVENTS else [row for row in events if row["event"] != "checkpoint"]
    return {
        "name": run.name,
        "color": color,
        "state": run.status.state or "not started",
        "reason": run.status.reason,
        "figures": _figures(run),
        "spikes": [
            (spike, f"pretrain replay {shlex.quote(str(run.path))} --step {spike.step}") for spike in spikes_of(run)
        ],
        "heat_maps": heat_maps(run),
        "samples": [(_spread(rows, _SAMPLES_IN_VIEW), _spread(rows, _SAMPLES), len(rows)) for rows in prompts.values()],
        "events": [(row["step"], row["event"], _details(row)) for row in notable[-_EVENTS:]],
        "event_count": len(events),
        "config": run.config_text,
    }


def _figures(run: History) -> dict[str, str]:
    def shown(key: str, form: Any) -> str:
        return "" if key not in run.latest else "not finite" if run.latest[key] is None else form(run.latest[key])

    step = max(run.latest.get("step", 0), run.status_json.step or 0)
    total = run.status_json.total_steps
    throughput = run.series.get("perf/tokens_per_second")
    return {
        "Step": f"{step:,} of {total:,}" if total else f"{step:,}",
        "Tokens": shown("train/tokens", count),
        "Loss": shown("train/loss", "{:.4f}".format),
        "Validation": shown("eval/loss", "{:.4f}".format),
        "Bits per byte": shown("eval/bits_per_byte", "{:.4f}".format),
        "Median tokens/s": count(np.nanmedian(throughput.values)) if throughput else "",
        "Time": shown("perf/elapsed_seconds", duration),
    }


def _event_order(event: Row) -> tuple[int, bool, bool]:
    """A key to sort events by. At one step a job saves, then stops, and the next job resumes."""
    return event["step"], event["event"] in ("resume", "rollback"), event["event"] == "stop"


def _details(event: Row) -> str:
    match event["event"]:
        case "start" | "resume":
            return f"{counted(event['ranks'], 'rank')}: {event['layout']}"
        case "checkpoint":
            return f"{size(event['bytes'])} in {duration(event['write_seconds'])}"
        case "import":
            return f"from {event['source']}"
        case "stage":
            return event["changes"]
        case "rollback":
            return "after a spike at step {:,}; steps {:,} to {:,} are skipped".format(event["spike"], *event["skips"])
    return event.get("reason", "")


def _spread(items: list[T], most: int) -> list[T]:
    """At most `most` items, evenly spaced from the first to the last."""
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(most, len(items)))]


def _differences(runs: Sequence[History]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.config if key != "run.dir")
    values = {key: [_as_text(run.config.get(key)) for run in runs] for key in keys}
    return {key: texts for key, texts in values.items() if len(set(texts)) > 1}


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    left: set[int] = field(default_factory=set)
    """The columns that hold words."""


@dataclass(frozen=True)
class ComparisonReport:
    """The report of a sweep or a ladder: its tables and plots, above the report of its first runs."""

    path: Path
    tables: list[Table]
    warnings: list[str]
    figures: list[Figure]
    runs: list[RunFolder]
    """The first of these are overlaid, as many as there are colors."""

    def write(self) -> None:
        begun = [run for run in self.runs if exists(run.config)][: len(COLORS)]
        histories = [History.read(run.path, run.path.name) for run in begun]
        _write_page(self.path, lambda: _render(histories, self))
