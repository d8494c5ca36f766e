"""How many steps a run will take and how much of each source it will read, estimated without tokenizing."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from framework.config import Config
from framework.data.loader import open_corpora
from framework.data.order import share_seen_twice
from framework.data.sample import BYTES_PER_TOKEN, Estimate, estimate_tokens
from framework.data.schedule import BatchSchedule, Past, start_key
from framework.progress import StepRates, UncountedUnitError
from framework.system.errors import Failure, UserError

log = logging.getLogger(__name__)

Rows = dict[str, float | None]
"""The number of rows of each source, if it is known."""


@dataclass(frozen=True)
class SourceBudget:
    """A field is None if the source cannot be read from here."""

    tokens: int | None
    """The tokens that it has to train on."""
    share: float | None = None
    """The source's share of the run's samples."""
    epochs: float | None = None
    seen_twice: float | None = None
    """The expected share of its tokens that the run reads more than once."""


@dataclass(frozen=True)
class StageBudget:
    first_step: int
    steps: int
    global_batch_size: int
    seq_len: int
    tokens: int


@dataclass(frozen=True)
class DataBudget:
    steps: int | None
    tokens: int | None
    sources: dict[str, SourceBudget]
    counted: bool
    """Whether the sources' sizes come from their token stores, and not from an estimate."""
    stages: list[StageBudget] = field(default_factory=list)
    """The stages that take at least one step."""

    @property
    def has_several_contexts(self) -> bool:
        return len({stage.seq_len for stage in self.stages}) > 1


def plan_data_budget(
    config: Config, tokenizer: Any, isolated: bool, past: Past, notes: list[str]
) -> tuple[DataBudget, BatchSchedule | None]:
    """The budget, and the schedule if the run's length can be told. What cannot be told goes into `notes`."""
    data = config.data
    estimates = {name: _estimate(name, config, tokenizer, notes) for name in data.training_sources}
    rows: dict[int, Rows]
    exact = tokenizer is not None and all(estimate.exact for estimate in estimates.values() if estimate)
    if corpora := exact and estimates and _prepared(config, tokenizer, isolated):
        rows = {size: {name: len(each) for name, each in corpus.training.items()} for size, corpus in corpora.items()}
        widths = {name: layout.tokens_per_row for name, layout in corpora[data.seq_len].training.items()}
    else:
        kept = 1 - ((data.validation and data.validation.fraction) or 0)
        rows = {
            size: {name: each and kept * each.tokens / size for name, each in estimates.items()}
            for size in config.contexts
        }
        widths = dict.fromkeys(estimates, data.seq_len)
        if not data.packing or any(source.has_examples for source in data.sources):
            notes.append("Rows are taken to be full, although padding leaves fewer tokens in a step.")

    def rates_of(batch_size: int, seq_len: int, weights: Mapping[str, float] | None) -> StepRates:
        if corpora:
            return corpora[seq_len].rates(batch_size, weights)
        all_rows = sum(filter(None, rows[seq_len].values())) if all(rows[seq_len].values()) else 0
        return StepRates(batch_size * seq_len, None, batch_size / all_rows if all_rows else None)

    sources = {
        name: SourceBudget(None if n is None else round(n * widths[name])) for name, n in rows[data.seq_len].items()
    }
    try:
        schedule = BatchSchedule.of(config, rates_of, past)
    except UncountedUnitError:
        if corpora:
            raise
        notes.append("The number of steps depends on a count of words or epochs that `pretrain prepare` will give.")
        return DataBudget(None, None, sources, counted=False), None
    steps, tokens = schedule.total_steps, schedule.timeline.planned(schedule.total_steps).tokens
    return DataBudget(
        steps, tokens, _with_use(sources, schedule, rows), bool(corpora), list(_stages(schedule))
    ), schedule


def _with_use(
    sources: dict[str, SourceBudget], schedule: BatchSchedule, rows: dict[int, Rows]
) -> dict[str, SourceBudget]:
    """Add how much of each source the run reads, where that can be told. `rows` are by context."""
    drawn = {seq_len: _samples(schedule, seq_len, rows[seq_len]) for seq_len in rows}
    if not all(drawn.values()):
        return sources
    total, used = sum(schedule.consumed(schedule.total_steps, seq_len) for seq_len in rows), {}
    for name, source in sources.items():
        used[name] = replace(source, share=sum(each[name] for each in drawn.values()) / total)
        if epochs := [drawn[seq_len][name] / count for seq_len in rows if (count := rows[seq_len][name])]:
            used[name] = replace(used[name], epochs=sum(epochs), seen_twice=share_seen_twice(epochs))
    return used


def _stages(schedule: BatchSchedule) -> Iterator[StageBudget]:
    timeline = schedule.timeline
    lengths = timeline.stage_lengths(schedule.total_steps)
    for own, start, steps in zip(schedule.stages, timeline.stage_starts, lengths, strict=True):
        if steps:
            tokens = timeline.planned(start + steps).tokens - timeline.planned(start).tokens
            yield StageBudget(start + 1, steps, own.train.global_batch_size, own.data.seq_len, tokens)


def _estimate(name: str, config: Config, tokenizer: Any, notes: list[str]) -> Estimate | None:
    """One source at a time, so that one out of reach does not hide the others."""
    try:
        estimate = estimate_tokens(config.data.training_sources[name], config.data, tokenizer)
    except (Failure, OSError) as error:
        notes.append(f"Source {name} cannot be read from here: {error}")
        return None
    if tokenizer is None and config.tokenizer.train and config.tokenizer.train.kind == "char":
        return Estimate(round(estimate.tokens * BYTES_PER_TOKEN), False)
    return estimate


def _prepared(config: Config, tokenizer: Any, isolated: bool) -> Any:
    try:
        return open_corpora(config, config.data, tokenizer, isolated)
    except UserError as error:  # The plan then says that its sizes are estimates.
        log.debug("The corpus is not prepared: %s", error)
        return None


def _samples(schedule: BatchSchedule, seq_len: int, rows: Rows) -> dict[str, float]:
    """How many samples of this length each source gives, over all stages of the mixture. Empty if unknown."""
    data, steps = schedule.stages[0].data, schedule.total_steps
    first = {name: rows[name] if s.weight is None else s.weight for name, s in data.training_sources.items()}
    known = {name: weight for name, weight in first.items() if weight is not None}
    if len(first) == 1:
        return dict.fromkeys(first, schedule.consumed(steps, seq_len))
    if len(known) < len(first) or not any(known.values()):
        return {}
    starts = [min(steps, schedule.starts[start_key("data", stage.start)]) for stage in data.stages]
    edges = [schedule.consumed(step, seq_len) for step in (0, *starts, steps)]
    phases = list(zip([known, *(stage.weights for stage in data.stages)], pairwise(edges), strict=True))
    return {
        name: sum((stop - start) * w.get(name, 0) / sum(w.values()) for w, (start, stop) in phases) for name in first
    }
