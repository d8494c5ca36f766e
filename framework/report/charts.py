"""The report's charts: lines over the steps, plots that compare runs, and heat maps of the layers."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.typing import LineStyleType
from numpy.typing import ArrayLike

from framework.report.history import History, Series
from framework.system import limits
from framework.system.formatting import count

COLORS = ("#2a6fdb", "#e8710a", "#1e9e6a", "#a347ba", "#00a3b5", "#b08900", "#d94f8c", "#6b7785")
_INK, _GRID, _ALARM = "#5b6573", "#e6e9ee", "#d62f2f"
_POINTS = 500
"""About a chart's width in pixels. However long the run, no line or row of marks has more."""
_DOTS_UP_TO = 40
_LOG_Y_FROM, _LOG_X_FROM = 30, 4
"""An axis is logarithmic if its largest value is this many times its smallest."""
_NO_METADATA = dict.fromkeys(("Date", "Creator", "Format", "Type"))
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.edgecolor": _GRID,
    "axes.labelcolor": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "xtick.major.pad": 6,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **{f"{axis}tick.{kind}.size": 0 for axis in "xy" for kind in ("major", "minor")},
}
_CURVES = {"dots": "o", "line": "-", "both": "o-", "above": "^"}
_MOST_TICKS, _TICK_LENGTH = 9, 14

_TITLES = {
    "train/loss": "Training loss",
    "eval/loss": "Validation loss",
    "eval/bits_per_byte": "Validation bits per byte",
    "train/lr": "Learning rate",
    "train/grad_norm": "Gradient norm",
    "perf/tokens_per_second": "Tokens per second",
    "train/router_loss": "Router's balancing loss",
    "train/expert_imbalance": "Experts' imbalance in the worst layer",
    "train/mtp_loss": "Loss of multi-token prediction",
    "train/loss_scale": "Loss scale",
}
_PARTS = {
    r"train/loss/(.+)": "Term of the loss",
    r"train/(.+)/loss": "Training loss of source",
    r"eval/(.+)/loss": "Validation loss of source",
}
"""Metrics that share a chart, in a report of one run."""
_SHOWN_ELSEWHERE = r"layers/.*|train/max_loss(_step)?"
_HIGHS = {"train/loss": "train/max_loss"}
_FROM_ZERO = ("train/lr", "perf/tokens_per_second")
_MOST_CHARTS = 48
"""The most charts under one heading."""

_LAYER_TITLES = {
    "grad_norm": "Gradient norm",
    "update_norm": "Update norm",
    "weight_norm": "Weight norm",
    "activation_rms": "Activations, root mean square",
    "activation_max": "Activations, largest",
    "expert_imbalance": "Experts' imbalance",
    "expert_load_max": "Load of the busiest expert",
    "expert_load_min": "Load of the idlest expert",
}
SHADES = ("#2166ac", "#4393c3", "#92c5de", "#d1e5f0", "#f4f4f2", "#fddbc7", "#f4a582", "#d6604d", "#b2182b")
RATIOS = ("1/4", "1/2", "0.7", "0.9", "1", "1.1", "1.4", "2", "4")
"""Each shade starts at this ratio to the median, counted from the middle."""
NOT_FINITE = "#1c232d"
_EDGES = (1 / 4, 1 / 2, 0.7, 0.9, 1.1, 1.4, 2, 4)
_COLUMNS = 120


class _Line(NamedTuple):
    series: Series
    color: str
    highs: Series | None = None
    """The highest value among the steps of each row."""


def color_of(index: int) -> str:
    return COLORS[index % len(COLORS)]


@contextmanager
def _new_axes() -> Iterator[Axes]:
    """Empty axes, and a context in which the report's style holds."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield Canvas(figsize=(4.4, 2.3), layout="constrained").subplots()


def _svg_of(axes: Axes) -> str:
    svg = io.StringIO()
    axes.figure.savefig(svg, format="svg", transparent=True, metadata=_NO_METADATA)  # type: ignore[union-attr]
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _chart(runs: Sequence[History], lines: Sequence[_Line], *, from_zero: bool) -> str:
    with _new_axes() as axes:
        for line in lines:
            _draw(axes, line)
        heights = [series.values for line in lines for series in (line.series, line.highs) if series]
        _scale_y(axes, np.concatenate(heights), from_zero)
        last = max(1, *(run.latest.get("step", 0) for run in runs))
        for index, run in enumerate(runs):
            _mark(axes, run, color_of(index), last)
        axes.set_xlim(-0.015 * last, 1.015 * last)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(lambda step, _: count(step))
        axes.set_xlabel("step", loc="right", labelpad=1)
        return _svg_of(axes)


def _draw(axes: Axes, line: _Line) -> None:
    series, color, _ = line
    if line.highs:
        steps, _, _, highs = line.highs.downsampled(_POINTS)
        axes.plot(steps, highs, color=color, linewidth=0.7, alpha=0.45)
    steps, means, lows, highs = series.downsampled(_POINTS)
    dots = "o" if len(steps) <= _DOTS_UP_TO else None
    axes.plot(steps, means, color=color, linewidth=1.5, marker=dots, markersize=3)
    if len(steps) < len(series.steps):
        axes.fill_between(steps, lows, highs, color=color, alpha=0.25, linewidth=1)  # The edge shows a lone spike.


def _scale_y(axes: Axes, heights: ArrayLike, from_zero: bool) -> None:
    values = np.asarray(heights)[np.isfinite(heights)]
    if from_zero:
        axes.set_ylim(0, 1.08 * values.max(initial=0) or 1)
    elif len(values) and 0 < _LOG_Y_FROM * values.min() < values.max():
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.yaxis.set_major_formatter(lambda value, _: count(value) if abs(value) >= 1e4 else f"{value:.5g}")
    axes.grid(axis="y", color=_GRID)
    axes.set_axisbelow(True)
    axes.spines["bottom"].set_zorder(0)


def _mark(axes: Axes, run: History, color: str, last: int) -> None:
    def steps(event: str, key: str = "step") -> list[int]:
        return list({row[key] * _POINTS // last: row[key] for row in run.events[event]}.values())

    transform = axes.get_xaxis_transform()  # x is in steps, and y is a fraction of the height.
    verticals: tuple[tuple[str, str, str, LineStyleType], ...] = (
        ("stage", "step", _INK, "solid"),
        ("resume", "step", color, (0, (4, 2))),
        ("rollback", "spike", _ALARM, (0, (1, 1.5))),
    )
    for name, key, ink, style in verticals:
        if places := steps(name, key):
            axes.vlines(places, 0, 1, ink, style, transform=transform, linewidth=1, alpha=0.7, gid=f"{name}-marks")
    for name, height, ink, marker in (("checkpoint", 0, color, "^"), ("skip", 1, _ALARM, "x")):
        if places := steps(name):
            heights = [height] * len(places)
            axes.plot(places, heights, marker, color=ink, transform=transform, ms=5, clip_on=False, gid=f"{name}-marks")


class Curve(NamedTuple):
    points: Sequence[tuple[float, float]]
    color: str
    style: Literal["dots", "line", "both", "above"]
    """`above` marks points that lie over the top edge."""


def plot(curves: Sequence[Curve], ticks: Mapping[float, str] | None = None) -> str:
    """An SVG chart that compares runs. `ticks` may hold a user's text, which matplotlib escapes."""
    with _new_axes() as axes:
        for points, color, style in curves:
            places, values = [x for x, _ in points], [1 if style == "above" else y for _, y in points]
            transform = axes.get_xaxis_transform() if style == "above" else axes.transData
            axes.plot(places, values, _CURVES[style], color=color, markersize=4, transform=transform, clip_on=False)
        _scale_y(axes, [y for curve in curves if curve.style != "above" for _, y in curve.points], from_zero=False)
        places = sorted(ticks or {x for curve in curves for x, _ in curve.points})
        if 0 < _LOG_X_FROM * places[0] <= places[-1]:
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(ticker.NullLocator())
        if ticks:
            places = places[:: -(-len(places) // _MOST_TICKS)]
            axes.set_xticks(places, [_shortened(ticks[x]) for x in places], parse_math=False)
        else:
            if axes.get_xscale() == "log":
                multiples = (1, 2, 5) if places[-1] < 300 * places[0] else (1,)
                axes.xaxis.set_major_locator(ticker.LogLocator(subs=multiples))
            axes.xaxis.set_major_formatter(lambda x, _: count(x) if x < 1e12 else f"{x:.0e}".replace("+", ""))
        return _svg_of(axes)


def _shortened(text: str) -> str:
    text = text if text.isprintable() else ascii(text)
    return text if len(text) <= _TICK_LENGTH else f"…{text[1 - _TICK_LENGTH :]}"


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
    """The titles and lines of the charts for related metrics. Colors tell apart the runs, or else the metrics."""
    keys = sorted(names)
    if runs > 1:
        yield from ((f"{title} {names[key]}", {key: ""}) for key in keys)
        return
    for start in range(0, len(keys), len(COLORS)):
        yield title, {key: names[key] for key in keys[start : start + len(COLORS)]}


def _figure(runs: Sequence[History], title: str, names: dict[str, str]) -> Figure:
    lines = [
        _Line(run.series[key], color_of(index + place), run.series.get(_HIGHS.get(key, "")))
        for index, run in enumerate(runs)
        for place, key in enumerate(names)
        if key in run.series
    ]
    legend = [(name, color_of(place)) for place, name in enumerate(names.values()) if name]
    return Figure(title, _chart(runs, lines, from_zero=any(key in _FROM_ZERO for key in names)), legend)


@dataclass(frozen=True)
class HeatMap:
    """A metric of all layers over time. Each layer is compared with its own median, since their sizes differ widely."""

    title: str
    layers: list[tuple[str, float]]
    """Each layer's name and median, from the top row to the bottom one."""
    ends: tuple[str, str]
    """What the first and the last column stand for."""
    columns: int
    paths: dict[str, str]
    """The outline of the cells of each color, in units of cells."""
    stages: list[float]
    """Where the stages begin, in columns."""


def heat_maps(run: History) -> list[HeatMap]:
    by_metric: dict[str, dict[str, Series]] = defaultdict(dict)
    for key, series in run.series.items():
        if key.startswith("layers/"):
            layer, _, metric = key.removeprefix("layers/").rpartition("/")
            by_metric[metric][layer] = series
    stages = [event["step"] for event in run.events["stage"]]
    titles = _LAYER_TITLES | {metric: metric for metric in by_metric if metric not in _LAYER_TITLES}
    maps = [_heat_map(title, by_metric[metric], stages) for metric, title in titles.items() if metric in by_metric]
    step, loads = run.expert_loads or (0, {})
    if by_expert := {
        name: Series(np.arange(len(each), dtype=float), np.array(each, float)) for name, each in loads.items()
    }:
        maps.append(_heat_map(f"Tokens of each expert in step {step:,}", by_expert, [], "expert", limits.EXPERTS))
    return maps


def _heat_map(
    title: str, layers: dict[str, Series], stages: list[int], unit: str = "step", most: int = _COLUMNS
) -> HeatMap:
    steps = np.unique(np.concatenate([series.steps for series in layers.values()]))
    columns = min(len(steps), most)
    medians, paths = [], defaultdict[str, str](str)
    for row, series in enumerate(layers.values()):
        finite = np.isfinite(series.values)
        medians.append(median := float(np.median(series.values[finite])) if finite.any() else 0.0)
        ratios = series.values / median if median else np.where(series.values > 0, np.inf, 1)
        # A cell that covers several rows shows the one that is furthest out, so that a spike stays visible.
        distances = np.where(finite, np.digitize(ratios, _EDGES) - len(SHADES) // 2, len(SHADES))
        cells, order = np.zeros(columns, int), np.argsort(abs(distances + 0.1), kind="stable")
        cells[np.searchsorted(steps, series.steps[order]) * columns // len(steps)] = distances[order]
        for distance, alike in groupby(enumerate(cells.tolist()), lambda cell: cell[1]):
            (first, _), *rest = alike
            color = NOT_FINITE if distance == len(SHADES) else SHADES[distance + len(SHADES) // 2]
            paths[color] += f"M{first} {row}h{len(rest) + 1}v1H{first}z"
    first, last = int(steps[0]), int(steps[-1])
    places = [float(np.searchsorted(steps, step)) * columns / len(steps) for step in stages if first < step <= last]
    return HeatMap(
        title, list(zip(layers, medians, strict=True)), (f"{unit} {first:,}", f"{last:,}"), columns, dict(paths), places
    )
