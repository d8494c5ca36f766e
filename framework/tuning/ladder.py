"""`pretrain ladder`: for each width a trunk with a cooldown for each budget, and the scaling law that they give."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from framework.checkpoint.manifest import checkpoints_in, name_of, step_of
from framework.config import Config, load_config
from framework.config.values import Span
from framework.data.demand import drawn_rows
from framework.data.schedule import Past
from framework.model.building.architecture import width_step
from framework.model.building.builder import ModelBuilder
from framework.model.tokenizer import build_tokenizer
from framework.optim.schedules import LRSchedule
from framework.progress import StepRates, Timeline
from framework.report.charts import Curve, Figure, color_of, plot
from framework.report.page import ComparisonReport, Table
from framework.system import limits
from framework.system.errors import UserError
from framework.system.formatting import count
from framework.system.logs import counted
from framework.system.run_folder import RunFolder
from framework.tuning.launchers import Launcher
from framework.tuning.scaling_law import CONFIDENCE, EXPONENTS, Fit, IntervalEstimate, Law, fit_law, training_flops
from framework.tuning.trials import BaseConfig, Trial, TrialResult, as_override, choose_metric, troubles

log = logging.getLogger(__name__)


_WITHOUT_CYCLES = ("schedule.first_period=null", "schedule.period_multiplier=null")
_LEAST_WIDTHS, _LEAST_RUNS = 3, 7
"""A law has five constants. One more run gives the noise, and one is held out."""
_SAMPLE_MARGIN = 1.05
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


@dataclass(frozen=True)
class Rung:
    """One width at one budget. Its run has the schedule `wsd`, and so equals a separate run with that schedule."""

    width: int
    parameters: int
    tokens_per_parameter: float
    steps: int
    last_constant_step: int
    base: BaseConfig
    """The ladder's config, with this width and its warmup."""
    trunk: Trial

    def branch_step(self) -> int | None:
        """The step at which it leaves the trunk, or None while the trunk has not come that far.

        A budget that was added after the trunk had passed it takes an earlier checkpoint, or starts at step 0.
        """
        saved = [0, *(step_of(path) for path in checkpoints_in(self.trunk.folder.checkpoints))]
        kept = {0, *self.trunk.config.checkpoint.keep_steps}.intersection(saved)
        last = self.last_constant_step
        return max(step for step in kept if step <= last) if saved[-1] >= last else None

    def trial(self) -> Trial:
        config = self.base.load()
        overrides = ["schedule.name=wsd", *_ending_at(self.steps, config)]
        if step := self.branch_step():
            if kept := config.checkpoint.keep_steps:  # The earlier ones are the trunk's.
                overrides.append(as_override("checkpoint.keep_steps", [at for at in kept if step < at <= self.steps]))
            overrides.append(as_override("run.init_from", str(self.trunk.folder.checkpoints / name_of(step))))
        return self.base.trial(f"width-{self.width}_tokens-per-parameter-{self.tokens_per_parameter:g}", overrides)


@dataclass(frozen=True)
class LadderPlan:
    config: Config
    rungs: list[Rung]
    """By width, and then by budget."""
    width_step: int

    @classmethod
    def of(cls, base: BaseConfig, widths: Sequence[int], budgets: Sequence[float]) -> Self:
        widths, budgets, config = sorted(set(widths)), sorted(set(budgets)), base.load()
        if len(widths) * len(budgets) > limits.TRIALS:
            raise UserError(f"The ladder is past the limit of {limits.TRIALS:,} runs")
        _check(config)
        if config.schedule.name != "wsd":
            log.info("A ladder uses the schedule wsd, in place of %s", config.schedule.name)
        configs = [base.load(f"model.width={width}") for width in widths]
        tokenizer = build_tokenizer(config)
        models = [ModelBuilder(each, tokenizer).meta_model for each in configs]
        base = _on_one_sample(base, widths, budgets[-1] * max(model.num_parameters() for model in models))
        rungs = [
            rung
            for width, model in zip(widths, models, strict=True)
            for rung in _rungs_of(base, config, width, model.num_parameters(), budgets)
        ]
        return cls(config, rungs, width_step(models[0].config))

    @property
    def trunks(self) -> list[Trial]:
        """One trunk for each width, unless all of that width's runs decay from their first step."""
        return list({rung.width: rung.trunk for rung in self.rungs if rung.last_constant_step}.values())

    def refuse_changes(self) -> None:
        """Refuse settings that differ within the steps that a run has trained. A longer trunk may add later ones."""
        for trial in (*self.trunks, *(rung.trial() for rung in self.rungs)):
            if stored := trial.stored_config():
                steps = int(stored.train.duration.amount) if trial in self.trunks else None
                grown = (
                    f"data.sources.{at}.max_tokens"
                    for at, each in enumerate(self.config.data.sources)
                    if each.max_tokens == "auto"
                )
                trial.refuse_changes("run.init_from", *grown, as_compared=partial(_cut, steps))


def _check(config: Config) -> None:
    if not config.model.config:
        raise UserError("A ladder resizes a fresh transformers model, so it needs model.config")
    if config.run.init_from:
        raise UserError("A ladder's trunks start from fresh weights: set run.init_from to null")
    if config.train.stages:
        raise UserError("A ladder's runs keep one batch and one context: set train.stages to []")
    if any(stage.start.unit == "%" for stage in config.data.stages):
        raise UserError("A ladder's runs share a trunk, so data.stages cannot start in %. Give the starts in tokens.")


def _on_one_sample(base: BaseConfig, widths: Sequence[int], tokens: float) -> BaseConfig:
    """Under `max_tokens: auto` each run would hold out other text. All get the sample that the longest needs."""
    longest, overrides = base.load(f"train.duration={math.ceil(tokens)} tokens"), []
    rows = drawn_rows(longest, Past())
    begun = [stored for width in widths if (stored := base.trial(f"width-{width}_trunk", ()).stored_config())]
    for at, name in enumerate(longest.data.training_sources):
        if name in rows:
            sizes: list[Any] = [each.max_tokens for stored in begun for each in stored.data.sources[at : at + 1]]
            sizes.append(math.ceil(_SAMPLE_MARGIN * longest.data.seq_len * max(1, *rows[name].values())))
            overrides.append(as_override(f"data.sources.{at}.max_tokens", None if None in sizes else max(sizes)))
    return BaseConfig(base.source, (*base.overrides, *overrides))


def _timeline_of(config: Config) -> Timeline:
    return Timeline((StepRates(config.train.global_batch_size * config.data.seq_len, None, None),))


def _ending_at(steps: int, config: Config) -> list[str]:
    """The overrides for a run of this length. They leave out what the config asks of later steps."""

    def step_of_span(span: Span) -> int:
        return _timeline_of(config).steps(span, "") if span.unit in ("steps", "tokens") else 0

    saving, tree = config.checkpoint, config.model_dump(mode="json")
    milestones = () if saving.milestones == "babylm" else saving.milestones or ()
    last_steps = {
        "data.stages": [step_of_span(stage.start) + 1 for stage in config.data.stages],
        "train.skip_steps": [first for first, _ in config.train.skip_steps],
        "checkpoint.milestones": list(map(step_of_span, milestones)),
        "checkpoint.keep_steps": saving.keep_steps,
        "log.profile": config.log.profile,
    }
    overrides = [f"train.duration={steps}"]
    for key, lasts in last_steps.items():
        if max(lasts, default=0) > steps:
            items = zip(tree[key.partition(".")[0]][key.partition(".")[2]], lasts, strict=True)
            overrides.append(as_override(key, [item for item, last in items if last <= steps]))
    return overrides


def _cut(steps: int | None, config: Config) -> Config:
    """The config without what it asks of the steps after these, or else after its own last."""
    return load_config(config.model_dump(mode="json"), _ending_at(steps or int(config.train.duration.amount), config))


def _rungs_of(base: BaseConfig, config: Config, width: int, parameters: int, budgets: Sequence[float]) -> list[Rung]:
    timeline = _timeline_of(config)
    lengths = [timeline.steps(Span(budget * parameters, "tokens"), "--tokens-per-parameter") for budget in budgets]
    name = f"width-{width}_trunk"
    stored = base.trial(name, ()).stored_config()
    # The runs share their warmup. One in % is of the shortest budget that the trunk began with.
    warmups = [timeline.steps(config.schedule.warmup, "schedule.warmup", length) for length in lengths]
    warmup = next((each for each in warmups if stored and each == stored.schedule.warmup.amount), warmups[0])
    if warmup >= lengths[0]:
        raise UserError(
            f"At width {width}, {budgets[0]:g} tokens per parameter are {counted(lengths[0], 'step')}, which leaves "
            f"none after the {warmup:,} of schedule.warmup. Shorten that, or raise --tokens-per-parameter."
        )
    shared = (f"model.width={width}", f"schedule.warmup={warmup}", *_WITHOUT_CYCLES)
    base = BaseConfig(base.source, (*base.overrides, *shared))
    schedule = base.load("schedule.name=wsd").schedule
    holds = [LRSchedule.of(schedule, 1, timeline, steps, (0, 0)).hold for steps in lengths]
    length = int(max(1, *holds, stored.train.duration.amount if stored else 0))
    saved = [0, *map(step_of, checkpoints_in(base.trial(name, ()).folder.checkpoints))]
    wanted = {*holds, *config.checkpoint.keep_steps, *(stored or config).checkpoint.keep_steps} - {0}
    kept = sorted(step for step in wanted if saved[-1] < step <= length or step in saved)
    constant = ["schedule.name=constant", "schedule.decay=null", *_ending_at(length, config)]
    trunk = base.trial(name, [*constant, as_override("checkpoint.keep_steps", kept)])
    return [Rung(width, parameters, *each, base, trunk) for each in zip(budgets, lengths, holds, strict=True)]


class Point(NamedTuple):
    """A run that has finished."""

    rung: Rung
    result: TrialResult
    tokens: int
    loss: float

    @property
    def flops(self) -> int:
        return training_flops(self.rung.parameters, self.tokens)


class BestSize(NamedTuple):
    flops: float
    width: int
    parameters: IntervalEstimate
    tokens: IntervalEstimate
    loss: IntervalEstimate

    def row(self) -> list[str]:
        size, loss = _shown(self.parameters, count), _shown(self.loss, "{:.3f}".format)
        return [f"{self.flops:.2g}", str(self.width), *size, count(self.tokens.value), *loss]

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {key: getattr(self, key)._asdict() for key in ("parameters", "tokens", "loss")}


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
        """The finished runs, in the order of their compute."""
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
            size = fit.estimate(partial(Law.best_parameters, flops=flops))
            tokens = fit.estimate(partial(Law.best_tokens, flops=flops))
            loss = fit.estimate(partial(Law.best_loss, flops=flops))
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
            found.append(f"A fit needs {_LEAST_RUNS} finished runs, of {_LEAST_WIDTHS} widths and 2 budgets or more.")
            return found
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
            "best_sizes": [best.to_json() for best in self.best_sizes(fit)] if fit else [],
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
        header = ["FLOPs", "width", "parameters", interval, "tokens", "loss", interval]
        return [
            runs,
            Table("loss = E + A / parameters^alpha + B / tokens^beta", ["", "fit", interval], constants, left={0}),
            Table("The largest run, predicted from the others", [self.metric, "predicted", "error"], prediction),
            Table("The best size for a compute", header, [best.row() for best in self.best_sizes(fit)]),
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
