"""`pretrain ladder`: training runs over widths and budgets, and the scaling law that they give."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from framework.report.charts import color_of
from framework.report.comparison import ComparisonReport, Curve, Table, plot
from framework.report.figures import Figure
from framework.system.formatting import count
from framework.system.run_folder import RunFolder
from framework.tuning.launchers import Launcher
from framework.tuning.rungs import LadderPlan, Rung
from framework.tuning.scaling_law import (
    CONFIDENCE,
    EXPONENTS,
    FLOPS_PER_PARAMETER_AND_TOKEN,
    Fit,
    IntervalEstimate,
    Law,
    fit_law,
)
from framework.tuning.trials import BaseConfig, TrialResult, choose_metric, troubles

_LEAST_WIDTHS, _LEAST_RUNS = 3, 7
"""A law has five constants. One more run gives the noise, and one is held out."""
_COMPUTE_MULTIPLES = (1, 10, 100)


def run_ladder(
    base: BaseConfig, widths: Sequence[int], budgets: Sequence[float], flops: Sequence[float], launch: Launcher
) -> "Ladder":
    plan = LadderPlan.of(base, widths, budgets)
    plan.refuse_changes()
    launch(plan.trunks, RunFolder(plan.config.run.dir).create)
    launch([rung.trial() for rung in plan.rungs if rung.branch_step() is not None])
    plan.refuse_changes()  # The config's file may have been edited meanwhile.
    return Ladder.of(plan, flops)


class Point(NamedTuple):
    """A run that has finished."""

    rung: Rung
    result: TrialResult
    tokens: int
    loss: float

    @property
    def flops(self) -> int:
        return FLOPS_PER_PARAMETER_AND_TOKEN * self.rung.parameters * self.tokens


class BestSize(NamedTuple):
    flops: float
    width: int
    parameters: IntervalEstimate
    tokens: IntervalEstimate
    loss: IntervalEstimate


@dataclass(frozen=True)
class Ladder:
    plan: LadderPlan
    trunks: list[TrialResult]
    runs: list[TrialResult]
    """One for each of the plan's rungs."""
    metric: str
    notes: list[str]
    flops: Sequence[float]

    @classmethod
    def of(cls, plan: LadderPlan, flops: Sequence[float]) -> Self:
        runs = [TrialResult.of(rung.trial()) for rung in plan.rungs]
        return cls(plan, [TrialResult.of(trunk) for trunk in plan.trunks], runs, *choose_metric(runs), flops)

    @property
    def results(self) -> list[TrialResult]:
        return [*self.trunks, *self.runs]

    @property
    def report(self) -> Path:
        return self.plan.config.run.dir / "ladder.html"

    @cached_property
    def points(self) -> list[Point]:
        """The largest is last."""
        losses = ((rung, run, run.loss(self.metric)) for rung, run in zip(self.plan.rungs, self.runs, strict=True))
        found = [Point(rung, run, run.metrics["train/tokens"], loss) for rung, run, loss in losses if loss]
        return sorted(found, key=attrgetter("flops"))

    @cached_property
    def fit(self) -> Fit | None:
        if len(self.points) < _LEAST_RUNS or len({point.rung.width for point in self.points}) < _LEAST_WIDTHS:
            return None
        budgets = {point.rung.tokens_per_parameter for point in self.points}
        return Fit.of(*_columns(self.points)) if len(budgets) > 1 else None

    def held_out(self) -> dict[str, Any]:
        """How well the other runs predict the largest."""
        *others, last = self.points
        predicted = fit_law(*_columns(others)).loss(last.rung.parameters, last.tokens)
        folder = str(last.result.trial.folder.path)
        return {"dir": folder, "loss": last.loss, "predicted": predicted, "error": predicted / last.loss - 1}

    def best_sizes(self, fit: Fit) -> Iterator[BestSize]:
        for flops in self.flops or [float(times * self.points[-1].flops) for times in _COMPUTE_MULTIPLES]:
            size, tokens, loss = (
                fit.estimate(methodcaller(f"best_{n}", flops)) for n in ("parameters", "tokens", "loss")
            )
            yield BestSize(flops, self._width_for(size.value), size, tokens, loss)

    def _width_for(self, parameters: float) -> int:
        """At one depth, the number of parameters is a quadratic in the width."""
        sizes, step = {rung.width: rung.parameters for rung in self.plan.rungs}, self.plan.width_step
        excess = np.polynomial.Polynomial.fit(list(sizes), list(sizes.values()), 2) - parameters
        return max(1, round(excess.roots().real.max() / step)) * step

    @property
    def compute_share(self) -> float:
        """The ladder's compute, as a share of what its runs would take if each started from step 0."""
        rungs = self.plan.rungs
        starts = [rung.last_constant_step if (step := rung.branch_step()) is None else step for rung in rungs]
        trunks = {rung.width: rung.parameters * rung.last_constant_step for rung in rungs}
        branches = (rung.parameters * (rung.steps - start) for rung, start in zip(rungs, starts, strict=True))
        return (sum(trunks.values()) + sum(branches)) / sum(rung.parameters * rung.steps for rung in rungs)

    @property
    def warnings(self) -> list[str]:
        found = [*troubles(self.results), *self.notes]
        if not self.plan.config.model.base_width:
            found.append("Without model.base_width every width has one learning rate, which suits only some of them.")
        rows = (point.result.metrics for point in self.points)
        epochs = [value for row in rows for key, value in row.items() if key.endswith("/epoch")]
        if max(epochs, default=0) > 1:
            found.append(f"A run reads its data {max(epochs):.1f} times, and the law takes all tokens to be new.")
        if any(result.is_active for result in self.results):
            found.append("Some runs are not over. Run the command again when they are, to start those that follow.")
        if not self.fit:
            return [
                *found,
                f"A fit needs {_LEAST_RUNS} finished runs, of {_LEAST_WIDTHS} widths and 2 budgets or more.",
            ]
        for name in ("alpha", "beta"):
            if np.isclose(getattr(self.fit.law, name), EXPONENTS, atol=0.005).any():
                found.append(f"{name} is at its bound, so the runs do not follow the law. Do not trust the best sizes.")
        return found

    def to_json(self) -> dict[str, Any]:
        fit, shown = self.fit, ("width", "parameters", "tokens_per_parameter")
        runs = zip(self.plan.rungs, self.runs, strict=True)
        return {
            "trunks": [trunk.to_json() for trunk in self.trunks],
            "trials": [{key: getattr(rung, key) for key in shown} | run.to_json() for rung, run in runs],
            "metric": self.metric,
            "fit": fit and {name: fit.estimate(attrgetter(name))._asdict() for name in Law._fields},
            "held_out": fit and self.held_out(),
            "best_sizes": [_as_json(best) for best in self.best_sizes(fit)] if fit else [],
            "compute_share": self.compute_share,
            "warnings": self.warnings,
            "report": str(self.report),
        }

    def tables(self) -> list[Table]:
        title = f"Runs, for {self.compute_share:.0%} of the compute of separate ones"
        header = ["width", "parameters", "per parameter", "tokens", self.metric, "law", "state", "folder"]
        runs = Table(title, header, list(map(self._row, self.plan.rungs, self.runs)), left={6, 7})
        if not (fit := self.fit):
            return [runs]
        held, interval = self.held_out(), f"{CONFIDENCE:.0%} interval"
        constants = [[name, *_shown(fit.estimate(attrgetter(name)), "{:.4g}".format)] for name in Law._fields]
        prediction = [[f"{held['loss']:.4f}", f"{held['predicted']:.4f}", f"{held['error']:+.2%}"]]
        sizes = [
            [
                *(f"{best.flops:.2g}", str(best.width), *_shown(best.parameters, count)),
                *(count(best.tokens.value), *_shown(best.loss, "{:.3f}".format)),
            ]
            for best in self.best_sizes(fit)
        ]
        return [
            runs,
            Table("loss = E + A / parameters^alpha + B / tokens^beta", ["", "fit", interval], constants, left={0}),
            Table("The largest run, predicted from the others", [self.metric, "predicted", "error"], prediction),
            Table(
                "The best size for a compute",
                ["FLOPs", "width", "parameters", interval, "tokens", "loss", interval],
                sizes,
            ),
        ]

    def _row(self, rung: Rung, run: TrialResult) -> list[str]:
        loss, tokens = run.loss(self.metric), run.metrics.get("train/tokens", 0)
        law = f"{self.fit.law.loss(rung.parameters, tokens):.4f}" if self.fit and loss else ""
        sizes = [str(rung.width), count(rung.parameters), f"{rung.tokens_per_parameter:g}", count(tokens)]
        return [*sizes, f"{loss:.4f}" if loss else "", law, run.shown_state, run.trial.name]

    def comparison(self) -> ComparisonReport:
        figures = [self._figure("tokens"), self._figure("flops")] if self.points else []
        folders = [trunk.trial.folder for trunk in self.trunks]
        return ComparisonReport(self.report, self.tables(), self.warnings, figures, folders)

    def _figure(self, axis: str) -> Figure:
        """The runs are dots, and the law is a line for each width."""
        curves, legend = [], []
        for index, width in enumerate(sorted({rung.width for rung in self.plan.rungs})):
            if not (own := [point for point in self.points if point.rung.width == width]):
                continue
            curves.append(Curve([(getattr(point, axis), point.loss) for point in own], color_of(index), "dots"))
            legend.append((f"width {width}", color_of(index)))
            if self.fit:
                between = [own[0]._replace(tokens=tokens) for tokens in np.geomspace(own[0].tokens, own[-1].tokens)]
                line = [(getattr(each, axis), self.fit.law.loss(each.rung.parameters, each.tokens)) for each in between]
                curves.append(Curve(line, color_of(index), "line"))
        return Figure(f"{self.metric} against {'FLOPs' if axis == 'flops' else axis}", plot(curves), legend)


def _columns(points: Sequence[Point]) -> Any:
    return np.array([(point.rung.parameters, point.tokens, point.loss) for point in points]).T


def _shown(estimate: IntervalEstimate, form: Callable[[float], str]) -> list[str]:
    return [form(estimate.value), f"{form(estimate.low)} to {form(estimate.high)}"]


def _as_json(best: BestSize) -> dict[str, Any]:
    return {
        key: value._asdict() if isinstance(value, IntervalEstimate) else value for key, value in best._asdict().items()
    }
