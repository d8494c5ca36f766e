"""The steps at which a run's stages start, and the samples of step N. `SampleStream.locate` turns those into rows."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Self

from framework.config import Config
from framework.config.values import Span
from framework.distributed.parallel_dims import ParallelDims
from framework.progress import StepRates, Timeline
from framework.system import limits
from framework.system.errors import UserError

RatesOf = Callable[[int, int, Mapping[str, float] | None], StepRates]
"""Gives a step's rates from a global batch size, a context, and a stage's weights or None for the sources' own."""


@dataclass(frozen=True)
class Past:
    """What the steps up to a checkpoint have fixed, although the duration or the data may since have changed."""

    starts: Mapping[str, int] = field(default_factory=dict)
    """The number of steps before each stage that has begun, by `start_key`."""
    step: int = 0
    rates: Sequence[tuple[int, StepRates]] = ()
    """Pairs of a step and the rates that held after it. There are none if `step` is 0."""

    def then(self, rates: StepRates) -> Timeline:
        """The past, continued at `rates`. A unit that the earlier data did not count takes its rate from the later."""
        timeline = Timeline((rates,))
        for start, old in self.rates:
            timeline = timeline.then(start, StepRates(old.tokens, old.words or rates.words, old.epochs or rates.epochs))
        return timeline.then(self.step, rates)


@dataclass(frozen=True)
class BatchSchedule:
    """The stage and the samples of each step. Steps count from 1, and samples from 0, apart for each context."""

    stages: tuple[Config, ...]
    """The config of each stage."""
    timeline: Timeline
    total_steps: int
    starts: dict[str, int]
    """The number of steps before each of `train.stages` and `data.stages`, by `start_key`."""
    dims: ParallelDims

    @classmethod
    def of(cls, config: Config, rates_of: RatesOf, past: Past | None = None, dims: ParallelDims | None = None) -> Self:
        stages, duration, past = config.by_stage(), config.train.duration, past or Past()
        mixtures = [None, *(stage.weights for stage in config.data.stages)]
        spans = {
            "train": [each.start for each in config.train.stages],
            "data": [each.start for each in config.data.stages],
        }

        @cache
        def rates(stage: int, mixture: int) -> StepRates:
            return rates_of(stages[stage].train.global_batch_size, stages[stage].data.seq_len, mixtures[mixture])

        def lay_out(total: int) -> tuple[Timeline, dict[str, list[int]]]:
            """The timeline, and the starts of each section's stages. Each start may depend on those before it."""
            timeline, starts = past.then(rates(0, 0)), dict[str, list[int]](train=[], data=[])

            def next_start(section: str) -> float:
                if not (coming := spans[section][len(starts[section]) :]):
                    return math.inf
                return past.starts.get(
                    start_key(section, coming[0]), timeline.steps(coming[0], f"{section}.stages", total)
                )

            for _ in spans["train"] + spans["data"]:
                starts[section := min(starts, key=next_start)].append(int(next_start(section)))
                latest = max(past.step, *starts["train"], *starts["data"])
                timeline = timeline.then(latest, rates(len(starts["train"]), len(starts["data"])))
            return replace(timeline, stage_starts=(0, *accumulate(starts["train"], max))), starts

        def steps_if(total: int) -> int:
            return lay_out(total)[0].steps(duration, "train.duration")

        # A start in % depends on the number of steps, which depends on the starts if the duration is in tokens.
        guess = 1
        if any(span.unit == "%" for span in spans["train"] + spans["data"]):
            while steps_if(guess) > guess:
                guess *= 2
            guess = bisect_left(range(guess + 1), True, 1, key=lambda total: steps_if(total) <= total)
        timeline, starts = lay_out(guess)
        by_key: dict[str, int] = {}
        for section, steps in starts.items():
            _check_order(section, steps)
            by_key |= {start_key(section, span): step for span, step in zip(spans[section], steps, strict=True)}
        return cls(tuple(stages), timeline, steps_if(guess), by_key, dims or ParallelDims())

    def at(self, step: int) -> Config:
        """The config of the step's stage."""
        return self.stages[self.timeline.stage_of(step)]

    def consumed(self, step: int, seq_len: int) -> int:
        """The number of samples of this length in the steps up to and including `step`."""
        stages = zip(self.timeline.stage_lengths(step), self.stages, strict=True)
        return sum(steps * stage.train.global_batch_size for steps, stage in stages if stage.data.seq_len == seq_len)

    def all_samples(self, step: int) -> range:
        stage = self.at(step)
        first = self.consumed(step - 1, stage.data.seq_len)
        return range(first, first + stage.train.global_batch_size)

    def samples(self, step: int) -> range:
        """This rank's samples of `step`."""
        rows = rows_per_rank(self.at(step), self.dims)
        return self.all_samples(step)[self.dims.dp_rank * rows :][:rows]


def start_key(section: str, start: Span) -> str:
    """A stage's name in checkpoints, which does not depend on its place in the list."""
    return f"{section} {start}"


def _check_order(section: str, starts: Sequence[int]) -> None:
    for index, (earlier, start) in enumerate(pairwise(starts), 1):
        if start < earlier:
            raise UserError(f"{section}.stages.{index} starts at step {start:,}, before the stage above it: swap them.")


def rows_per_rank(config: Config, dims: ParallelDims) -> int:
    size, ranks = config.train.global_batch_size, dims.dp_size
    rows, rest = divmod(size, ranks)
    if rest:
        sharers = f"{ranks} ranks" if ranks == dims.ranks else f"{ranks} groups of {dims.ranks // ranks} ranks"
        raise UserError(
            f"train.global_batch_size is {size}, which {sharers} cannot share evenly. "
            f"Make it a multiple, such as {(rows + 1) * ranks}, or start another number of ranks."
        )
    if rows * config.data.seq_len > limits.TOKENS_A_RANK:
        raise UserError(
            f"train.global_batch_size and data.seq_len give each of {ranks} ranks {rows * config.data.seq_len:,} "
            f"tokens a step, which is past the limit of {limits.TOKENS_A_RANK:,}. The batch size counts sequences."
        )
    return rows
