"""The report of a sweep or a ladder: its tables and plots, above the report of its first runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from matplotlib import ticker

from framework.report.charts import COLORS, new_axes, scale_y, svg_of
from framework.report.figures import Figure
from framework.report.history import History
from framework.report.page import render, write_page
from framework.system.files import exists
from framework.system.formatting import count
from framework.system.run_folder import RunFolder

_STYLES = {"dots": "o", "line": "-", "both": "o-", "above": "^"}
_LOGARITHMIC_FROM = 4
_MOST_TICKS, _TICK_LENGTH = 9, 14


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    left: set[int] = field(default_factory=set)
    """The columns that hold words."""


class Curve(NamedTuple):
    points: Sequence[tuple[float, float]]
    color: str
    style: Literal["dots", "line", "both", "above"]
    """`above` marks points that lie over the top edge."""


@dataclass(frozen=True)
class ComparisonReport:
    path: Path
    tables: list[Table]
    warnings: list[str]
    figures: list[Figure]
    runs: list[RunFolder]
    """The first of these are overlaid, as many as there are colors."""

    def write(self) -> None:
        begun = [run for run in self.runs if exists(run.config)][: len(COLORS)]
        histories = [History.read(run.path, run.path.name) for run in begun]
        write_page(self.path, lambda: render(histories, "comparison.html", comparison=self))


def plot(curves: Sequence[Curve], ticks: Mapping[float, str] | None = None) -> str:
    """An SVG chart. `ticks` may hold a user's text, which matplotlib escapes."""
    with new_axes() as axes:
        for points, color, style in curves:
            places, values = [x for x, _ in points], [1 if style == "above" else y for _, y in points]
            transform = axes.get_xaxis_transform() if style == "above" else axes.transData
            axes.plot(places, values, _STYLES[style], color=color, markersize=4, transform=transform, clip_on=False)
        scale_y(axes, [y for curve in curves if curve.style != "above" for _, y in curve.points], from_zero=False)
        places = sorted(ticks or {x for curve in curves for x, _ in curve.points})
        if 0 < _LOGARITHMIC_FROM * places[0] <= places[-1]:
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(ticker.NullLocator())
        if ticks:
            places = places[:: -(-len(places) // _MOST_TICKS)]
            axes.set_xticks(places, [_shortened(ticks[x]) for x in places], parse_math=False)
        else:
            if axes.get_xscale() == "log":
                axes.xaxis.set_major_locator(
                    ticker.LogLocator(subs=(1, 2, 5) if places[-1] < 300 * places[0] else (1,))
                )
            axes.xaxis.set_major_formatter(lambda x, _: count(x) if x < 1e12 else f"{x:.0e}".replace("+", ""))
        return svg_of(axes)


def _shortened(text: str) -> str:
    text = text if text.isprintable() else ascii(text)
    return text if len(text) <= _TICK_LENGTH else f"…{text[1 - _TICK_LENGTH :]}"
