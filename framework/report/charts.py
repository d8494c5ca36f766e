"""The report's charts, as SVG. The page includes them as they are."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import LineStyleType
from numpy.typing import ArrayLike

from framework.report.history import History, Series
from framework.system.formatting import count

COLORS = ("#2a6fdb", "#e8710a", "#1e9e6a", "#a347ba", "#00a3b5", "#b08900", "#d94f8c", "#6b7785")
_INK, _GRID, _ALARM = "#5b6573", "#e6e9ee", "#d62f2f"
_POINTS = 500
"""About a chart's width in pixels. However long the run, no line or row of marks has more."""
_DOTS_UP_TO = 40
_LOGARITHMIC_FROM = 30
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


class Line(NamedTuple):
    series: Series
    color: str
    highs: Series | None = None
    """The highest value among the steps of each row."""


def color_of(index: int) -> str:
    return COLORS[index % len(COLORS)]


@contextmanager
def new_axes() -> Iterator[Axes]:
    """The report's style holds within this."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield Figure(figsize=(4.4, 2.3), layout="constrained").subplots()


def svg_of(axes: Axes) -> str:
    svg = io.StringIO()
    axes.figure.savefig(svg, format="svg", transparent=True, metadata=_NO_METADATA)  # type: ignore[union-attr]
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def chart(runs: Sequence[History], lines: Sequence[Line], *, from_zero: bool) -> str:
    with new_axes() as axes:
        for line in lines:
            _draw(axes, line)
        heights = [series.values for line in lines for series in (line.series, line.highs) if series]
        scale_y(axes, np.concatenate(heights), from_zero)
        last = max(1, *(run.latest.get("step", 0) for run in runs))
        for index, run in enumerate(runs):
            _mark(axes, run, color_of(index), last)
        axes.set_xlim(-0.015 * last, 1.015 * last)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(lambda step, _: count(step))
        axes.set_xlabel("step", loc="right", labelpad=1)
        return svg_of(axes)


def _draw(axes: Axes, line: Line) -> None:
    series, color, _ = line
    if line.highs:
        steps, _, _, highs = line.highs.downsampled(_POINTS)
        axes.plot(steps, highs, color=color, linewidth=0.7, alpha=0.45)
    steps, means, lows, highs = series.downsampled(_POINTS)
    dots = "o" if len(steps) <= _DOTS_UP_TO else None
    axes.plot(steps, means, color=color, linewidth=1.5, marker=dots, markersize=3)
    if len(steps) < len(series.steps):
        axes.fill_between(steps, lows, highs, color=color, alpha=0.25, linewidth=1)  # The edge shows a lone spike.


def scale_y(axes: Axes, heights: ArrayLike, from_zero: bool) -> None:
    values = np.asarray(heights)[np.isfinite(heights)]
    if from_zero:
        axes.set_ylim(0, 1.08 * values.max(initial=0) or 1)
    elif len(values) and 0 < _LOGARITHMIC_FROM * values.min() < values.max():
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
