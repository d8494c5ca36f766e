"""A ladder's runs: for each width a trunk at a constant learning rate, and a cooldown from it for each budget."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from framework.checkpoint.manifest import checkpoints_in, name_of, step_of
from framework.config import Config, load_config
from framework.config.values import Span
from framework.model.building.builder import ModelBuilder
from framework.model.building.width import width_step
from framework.model.tokenizer import build_tokenizer
from framework.optim.lr_schedule import LRSchedule
from framework.progress import StepRates, Timeline
from framework.system import limits
from framework.system.errors import UserError
from framework.system.logs import counted
from framework.tuning.trials import BaseConfig, Trial, as_override

log = logging.getLogger(__name__)

_WITHOUT_CYCLES = ("schedule.first_period=null", "schedule.period_multiplier=null")


@dataclass(frozen=True)
class Rung:
    """One width at one budget. Its run has the schedule `wsd`, and so equals a separate run with that schedule."""

    width: int
    parameters: int
    tokens_per_parameter: float
    steps: int
    last_constant_step: int
    base: BaseConfig
    """It has the width and the warmup."""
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
        rungs = [
            rung
            for width, model in zip(widths, models, strict=True)
            for rung in _rungs_of(base, config, width, model.num_parameters(), budgets)
        ]
        return cls(config, rungs, width_step(models[0].config))

    @property
    def trunks(self) -> list[Trial]:
        """A width whose runs all decay from their first step needs none."""
        return list({rung.width: rung.trunk for rung in self.rungs if rung.last_constant_step}.values())

    def refuse_changes(self) -> None:
        """What a run has ended before does not count, so a longer trunk may have more stages and skips."""
        for trial in (*self.trunks, *(rung.trial() for rung in self.rungs)):
            if stored := trial.stored_config():
                steps = int(stored.train.duration.amount) if trial in self.trunks else None
                trial.refuse_changes("run.init_from", as_compared=partial(_cut, steps))


def _check(config: Config) -> None:
    if not config.model.config:
        raise UserError("A ladder resizes a fresh transformers model, so it needs model.config")
    if config.run.init_from:
        raise UserError("A ladder's trunks start from fresh weights: set run.init_from to null")
    if config.train.stages:
        raise UserError("A ladder's runs keep one batch and one context: set train.stages to []")
    if any(stage.start.unit == "%" for stage in config.data.stages):
        raise UserError("A ladder's runs share a trunk, so data.stages cannot start in %. Give the starts in tokens.")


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
    base = BaseConfig(
        base.source, (*base.overrides, f"model.width={width}", f"schedule.warmup={warmup}", *_WITHOUT_CYCLES)
    )
    schedule = base.load("schedule.name=wsd").schedule
    holds = [LRSchedule.of(schedule, 1, timeline, steps, (0, 0)).hold for steps in lengths]
    length = int(max(1, *holds, stored.train.duration.amount if stored else 0))
    saved = [0, *map(step_of, checkpoints_in(base.trial(name, ()).folder.checkpoints))]
    wanted = {*holds, *config.checkpoint.keep_steps, *(stored or config).checkpoint.keep_steps} - {0}
    kept = sorted(step for step in wanted if saved[-1] < step <= length or step in saved)
    constant = ["schedule.name=constant", "schedule.decay=null", *_ending_at(length, config)]
    trunk = base.trial(name, [*constant, as_override("checkpoint.keep_steps", kept)])
    return [Rung(width, parameters, *each, base, trunk) for each in zip(budgets, lengths, holds, strict=True)]
