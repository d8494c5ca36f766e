"""`pretrain sweep`: training a grid of trials, and ranking them."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from framework.config.values import NUMBER, parse_number
from framework.report.charts import COLORS
from framework.report.comparison import ComparisonReport, Curve, Table, plot
from framework.report.figures import Figure
from framework.tuning.grid import Grid, label, value_at
from framework.tuning.launchers import Launcher
from framework.tuning.trials import BaseConfig, TrialResult, choose_metric, troubles

_WITHOUT_A_BEST_VALUE = ("run.seed",)
_FAR_WORSE = 1.25
"""A loss of this many times the best is drawn at the chart's top edge, so that the others stay apart."""


def run_sweep(base: BaseConfig, varied: Sequence[str], launch: Launcher) -> "Ranking":
    grid = Grid.of(base, varied)
    trials = [*grid.wanted, *grid.earlier]
    for trial in trials:
        trial.refuse_changes()
    launch(grid.wanted, grid.create)
    for trial in trials:  # The config's file may have been edited meanwhile.
        trial.refuse_changes()
    return Ranking.of(grid, [TrialResult.of(trial) for trial in trials])


@dataclass(frozen=True)
class Ranking:
    report: Path
    metric: str
    results: list[TrialResult]
    """The best is first, and those without a loss are last."""
    values: dict[str, list[Any]]
    """For each varied key, its value in each of the results."""
    notes: list[str]

    @classmethod
    def of(cls, grid: Grid, results: list[TrialResult]) -> Self:
        metric, notes = choose_metric(results)
        results = sorted(results, key=lambda each: math.inf if (loss := each.loss(metric)) is None else loss)
        values = {key: [value_at(each.trial.config, key) for each in results] for key in grid.keys}
        return cls(grid.folder / "sweep.html", metric, results, values, notes)

    @property
    def warnings(self) -> list[str]:
        return [*troubles(self.results), *self.notes, *self._edges()]

    def _edges(self) -> Iterator[str]:
        """A value that diverged has been tried. One that is about to train has not, but may yet be the best."""
        if self.results[0].loss(self.metric) is None or any(each.is_active for each in self.results):
            return
        for key, values in self.values.items():
            numbers = _as_numbers([value for value, each in zip(values, self.results, strict=True) if each.is_over])
            if not numbers or len(set(numbers)) < 2 or key in _WITHOUT_A_BEST_VALUE:
                continue
            if side := {min(numbers): "lowest", max(numbers): "highest", 0: ""}.get(numbers[0]):
                yield (
                    f"The best {key}, {label(values[0])}, is the {side} that was tried, so a better one may lie beyond "
                    "it. Add values to --vary, and run the command again."
                )

    def to_json(self) -> dict[str, Any]:
        trials = [
            {"overrides": {key: values[index] for key, values in self.values.items()}} | result.to_json()
            for index, result in enumerate(self.results)
        ]
        return {"trials": trials, "metric": self.metric, "warnings": self.warnings, "report": str(self.report)}

    def tables(self) -> list[Table]:
        rows = []
        for index, result in enumerate(self.results):
            loss = result.loss(self.metric)
            rank, shown = ("", "") if loss is None else (str(index + 1), f"{loss:.4f}")
            values = [label(values[index]) for values in self.values.values()]
            rows.append([rank, *values, shown, result.shown_state, result.trial.name])
        header = ["rank", *self.values, self.metric, "state", "folder"]
        return [Table("Trials", header, rows, left={len(header) - 2, len(header) - 1})]

    def comparison(self) -> ComparisonReport:
        figures = [self._figure(key) for key in self.values] if self.results[0].loss(self.metric) is not None else []
        folders = [result.trial.folder for result in self.results]
        return ComparisonReport(self.report, self.tables(), self.warnings, figures, folders)

    def _figure(self, key: str) -> Figure:
        labels = [label(value) for value in self.values[key]]
        numbers, categories = _as_numbers(self.values[key]), sorted(set(labels))
        places = numbers or [categories.index(text) for text in labels]
        losses = [
            (x, math.inf if r.diverged else r.loss(self.metric)) for x, r in zip(places, self.results, strict=True)
        ]
        points = [(x, loss) for x, loss in losses if loss is not None]
        limit = _FAR_WORSE * points[0][1]
        shown = [(x, loss) for x, loss in points if loss <= limit]
        curves = [
            Curve(shown, COLORS[-1], "dots"),
            Curve(sorted(dict(reversed(shown)).items()), COLORS[0], "both" if numbers else "dots"),
            Curve([(x, loss) for x, loss in points if loss > limit], COLORS[1], "above"),
        ]
        names = ("a trial", "the best at each value", "far worse, or diverged")
        legend = [(name, curve.color) for name, curve in zip(names, curves, strict=True) if curve.points]
        return Figure(f"{self.metric} against {key}", plot(curves, dict(zip(places, labels, strict=True))), legend)


def _as_numbers(values: list[Any]) -> list[float] | None:
    """The values as numbers, if they all are numbers, or spans in one unit."""
    found = [re.fullmatch(rf"(?P<number>{NUMBER}) ?(?P<unit>[a-z%]*)", label(value)) for value in values]
    if not all(found) or len({match["unit"] for match in found if match}) > 1:
        return None
    return [parse_number(match["number"]) for match in found if match]
