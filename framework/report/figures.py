"""Which charts a report has, under which headings, and which lines each of them shows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from framework.report.charts import COLORS, Line, chart, color_of
from framework.report.history import History

_TITLES = {
    "train/loss": "Training loss",
    "eval/loss": "Validation loss",
    "eval/bits_per_byte": "Validation bits per byte",
    "train/lr": "Learning rate",
    "train/grad_norm": "Gradient norm",
    "perf/tokens_per_second": "Tokens per second",
    "train/router_loss": "Router's balancing loss",
    "train/loss_scale": "Loss scale",
}
_PARTS = {
    r"train/loss/(.+)": "Term of the loss",
    r"train/(.+)/loss": "Training loss of source",
    r"eval/(.+)/loss": "Validation loss of source",
}
"""Metrics that share a chart, in a report of one run."""
_SHOWN_ELSEWHERE = r"layers/.*|train/max_loss(_step)?"
_FROM_ZERO = ("train/lr", "perf/tokens_per_second")
_MOST_CHARTS = 48
"""Under each heading."""


@dataclass(frozen=True)
class Figure:
    title: str
    svg: str
    legend: list[tuple[str, str]]
    """The name and the color of each line, if the lines are not the runs."""


@dataclass(frozen=True)
class Section:
    heading: str
    figures: list[Figure]
    left_out: int


def sections_of(runs: Sequence[History]) -> list[Section]:
    logged = dict.fromkeys(key for run in runs for key in run.series)
    present = [key for key in logged if not re.fullmatch(_SHOWN_ELSEWHERE, key)]
    parts = {
        title: {key: found[1] for key in present if (found := re.fullmatch(pattern, key))}
        for pattern, title in _PARTS.items()
    }
    others = [key for key in present if key not in _TITLES and not any(key in keys for keys in parts.values())]
    charts = {
        "": [(title, {key: ""}) for key, title in _TITLES.items() if key in present],
        "Sources and terms": [each for title, keys in parts.items() for each in _shared(title, keys, len(runs))],
        "Tasks": [(key.removeprefix("tasks/"), {key: ""}) for key in others if key.startswith("tasks/")],
        "Logged by callbacks": [(key, {key: ""}) for key in others if not key.startswith("tasks/")],
    }
    return [
        Section(heading, [_figure(runs, *each) for each in own[:_MOST_CHARTS]], max(0, len(own) - _MOST_CHARTS))
        for heading, own in charts.items()
        if own
    ]


def _shared(title: str, names: dict[str, str], runs: int) -> Iterator[tuple[str, dict[str, str]]]:
    """Colors tell either the runs apart, or the parts of one run."""
    keys = sorted(names)
    if runs > 1:
        yield from ((f"{title} {names[key]}", {key: ""}) for key in keys)
        return
    for start in range(0, len(keys), len(COLORS)):
        yield title, {key: names[key] for key in keys[start : start + len(COLORS)]}


def _figure(runs: Sequence[History], title: str, names: dict[str, str]) -> Figure:
    lines = [
        Line(
            run.series[key], color_of(index + place), run.series.get("train/max_loss") if key == "train/loss" else None
        )
        for index, run in enumerate(runs)
        for place, key in enumerate(names)
        if key in run.series
    ]
    legend = [(name, color_of(place)) for place, name in enumerate(names.values()) if name]
    return Figure(title, chart(runs, lines, from_zero=any(key in _FROM_ZERO for key in names)), legend)
