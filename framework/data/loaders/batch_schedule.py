"""The steps at which a run's stages start, and the samples of step N. `SampleStream.locate` turns those into rows."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from framework import limits
from framework.config import Config
from framework.config.values import Span
from framework.distributed.parallel_dims import ParallelDims
from framework.errors import UserError
from framework.progress import StepRates, Timeline


@dataclass(frozen=True)
class BatchSchedule:
    """Steps are counted from 1. Samples are counted from 0, and apart for each context."""

    stages: tuple[Config, ...]
    """As `Config.by_stage` gives them."""
    timeline: Timeline
    total_steps: int
    starts: dict[str, int]
    """The number of steps before each of `train.stages` and `data.stages`, by `start_key`."""
    dims: ParallelDims

    @classmethod
    def of(
        cls,
        config: Config,
        rates_of: Callable[[int, int], StepRates],
        pinned: Mapping[str, int],
        dims: ParallelDims | None = None,
    ) -> Self:
        """`rates_of` takes a global batch size and a context. `pinned` are the starts that a checkpoint has fixed."""
        stages, duration = config.by_stage(), config.train.duration
        rates = [rates_of(stage.train.global_batch_size, stage.data.seq_len) for stage in stages]

        def start_of(section: str, start: Span, timeline: Timeline, total: int) -> int:
            return pinned.get(start_key(section, start), timeline.steps(start, f"{section}.stages", total))

        def timeline_for(total: int) -> Timeline:
            timeline = Timeline((rates[0],))
            for stage, own in zip(config.train.stages, rates[1:], strict=True):
                start = max(timeline.starts[-1], start_of("train", stage.start, timeline, total))
                timeline = Timeline((*timeline.rates, own), (*timeline.starts, start))
            return timeline

        def suffices(total: int) -> bool:
            return timeline_for(total).steps(duration, "train.duration") <= total

        # A start in % depends on the number of steps, which depends on the starts if the duration is in tokens.
        bounds = [Timeline((each,)).steps(duration, "train.duration") for each in rates]
        guess = min(bounds)
        if any(stage.start.unit == "%" for stage in config.train.stages):
            guess += bisect_left(range(guess, max(bounds)), True, key=suffices)
        timeline, starts = timeline_for(guess), dict[str, int]()
        total = timeline.steps(duration, "train.duration")
        for section, whole in (("train", guess), ("data", total)):
            spans = [stage.start for stage in getattr(config, section).stages]
            _check_order(section, steps := [start_of(section, span, timeline, whole) for span in spans])
            starts |= {start_key(section, span): step for span, step in zip(spans, steps, strict=True)}
        return cls(tuple(stages), timeline, total, starts, dims or ParallelDims())

    def at(self, step: int) -> Config:
        """The config of the step's stage."""
        return self.stages[self.timeline.stage_of(step)]

    def consumed(self, step: int, seq_len: int) -> int:
        """The number of samples of this length in the steps up to and including `step`."""
        stages = zip(self.timeline.lengths(step), self.stages, strict=True)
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
    """It names a stage in checkpoints, wherever the stage stands in its list."""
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
