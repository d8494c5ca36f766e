"""How many steps a run will take and how much of each source it will read, estimated without tokenizing."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from framework.config import Config
from framework.data.catalog import hash_inputs
from framework.data.corpus import Corpus, Stocks, recall_stocks
from framework.data.demand import Demand, stock_key
from framework.data.encoder import Encoder
from framework.data.loader import open_corpora
from framework.data.order import share_seen_twice
from framework.data.parts import source_files
from framework.data.sample import BYTES_PER_TOKEN, Estimate, estimate_tokens
from framework.data.schedule import BatchSchedule, start_key
from framework.progress import StepRates, UncountedUnitError
from framework.run.resume_point import ResumePoint
from framework.system.errors import Failure, UserError

log = logging.getLogger(__name__)

_TOKENS_A_CORE_SECOND = 600_000
"""The low end of what benchmarks/prepare.py measures with GPT-2's tokenizer."""
_STORE_OVERHEAD = 1.05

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
    store_bytes: int | None = None
    """The size of the training sources' tokens in the store."""
    prepare_core_hours: float | None = None
    """How long one core would take to tokenize them, or 0 if that is done."""

    @property
    def has_several_contexts(self) -> bool:
        return len({stage.seq_len for stage in self.stages}) > 1


def plan_data_budget(
    config: Config, tokenizer: Any, isolated: bool, point: ResumePoint, notes: list[str]
) -> tuple[DataBudget, BatchSchedule | None]:
    """The budget, and the schedule if the run's length can be told. What cannot be told goes into `notes`."""
    data, demand, past = config.data, point.demand(config), point.past(config)
    rows: dict[int, Rows]
    stored: list[float | None]
    if corpora := _prepared(config, tokenizer, isolated, demand):
        rows = {size: {name: len(each) for name, each in corpus.training.items()} for size, corpus in corpora.items()}
        training = corpora[data.seq_len].training
        widths = {name: portions.tokens_per_row for name, portions in training.items()}
        stored = [lot.tokens for each in training.values() if not each.store.in_place for lot in each.stock.lots]
    else:
        estimates = {name: _estimate(name, config, tokenizer, demand, notes) for name in data.training_sources}
        kept = 1 - ((data.validation and data.validation.fraction) or 0)
        rows = {
            size: {name: each and kept * each.tokens / size for name, each in estimates.items()}
            for size in config.contexts
        }
        stored = [each and each.tokens for each in estimates.values() if not (each and each.in_place)]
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
    budget = DataBudget(None, None, sources, counted=False)
    if data.sources and None not in stored:
        tokens, width = sum(filter(None, stored)), 2 if tokenizer is None or len(tokenizer) <= 1 << 16 else 4
        hours = 0 if corpora else tokens / _TOKENS_A_CORE_SECOND / 3600
        budget = replace(budget, store_bytes=round(_STORE_OVERHEAD * width * tokens), prepare_core_hours=hours)
    try:
        schedule = BatchSchedule.of(config, rates_of, past)
    except UncountedUnitError:
        if corpora:
            raise
        notes.append("The number of steps depends on a count of words or epochs that `pretrain prepare` will give.")
        return budget, None
    steps, tokens = schedule.total_steps, schedule.timeline.planned(schedule.total_steps).tokens
    budget = replace(budget, steps=steps, tokens=tokens, counted=bool(corpora), stages=list(_stages(schedule)))
    return replace(budget, sources=_with_use(sources, schedule, rows)), schedule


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
            is_divided = schedule.stages[0].data.training_sources[name].max_tokens == "auto"  # Among the contexts.
            twice = share_seen_twice([sum(epochs)] if is_divided else epochs)
            used[name] = replace(used[name], epochs=sum(epochs), seen_twice=twice)
    return used


def _stages(schedule: BatchSchedule) -> Iterator[StageBudget]:
    timeline = schedule.timeline
    lengths = timeline.stage_lengths(schedule.total_steps)
    for own, start, steps in zip(schedule.stages, timeline.stage_starts, lengths, strict=True):
        if steps:
            tokens = timeline.planned(start + steps).tokens - timeline.planned(start).tokens
            yield StageBudget(start + 1, steps, own.train.global_batch_size, own.data.seq_len, tokens)


def _estimate(name: str, config: Config, tokenizer: Any, demand: Demand, notes: list[str]) -> Estimate | None:
    """One source at a time, so that one out of reach does not hide the others. Its `max_tokens` holds even then."""
    source, validation = config.data.training_sources[name], config.data.validation
    drawn = sum(seq_len * rows for seq_len, rows in demand.rows.get(name, {}).items())
    most = drawn if source.max_tokens == "auto" else source.max_tokens
    most = most and round(most / (1 - ((validation and validation.fraction) or 0)))
    try:
        estimate = estimate_tokens(source, tokenizer)
    except (Failure, OSError) as error:
        notes.append(f"Source {name} cannot be read from here: {error}")
        return Estimate(most, False) if most else None
    if tokenizer is None and config.tokenizer.train and config.tokenizer.train.kind == "char":
        estimate = Estimate(round(estimate.tokens * BYTES_PER_TOKEN), False)
    return estimate._replace(tokens=min(estimate.tokens, most)) if most else estimate


def _prepared(config: Config, tokenizer: Any, isolated: bool, demand: Demand) -> dict[int, Corpus]:
    """Empty unless the store has the sources as their files are now. The plan then says that it has estimates."""
    if tokenizer is None or not (data := config.data).sources:
        return {}
    stocks, encoder = Stocks(), Encoder(tokenizer)
    for seq_len in config.contexts:
        stocks |= recall_stocks(data.at_context(seq_len), encoder, demand)
    for name, source in data.training_sources.items():
        with suppress(Failure, OSError):
            stock = stocks.get(stock_key(name, source, data.seq_len))
            if stock and stock.inputs != hash_inputs(source_files(source), source):
                return {}
    try:
        return open_corpora(config, data, tokenizer, isolated, stocks, demand.order) if stocks else {}
    except UserError as error:
        log.debug("The corpus is not prepared: %s", error)
        return {}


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
