"""How many steps a run will take and how much of each source it will read, estimated without tokenizing."""

import logging
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from framework.config import Config
from framework.config.data import DataConfig
from framework.data.prepare.estimate import BYTES_PER_TOKEN, Estimate, estimate_tokens
from framework.data.sampling.corpus import open_corpus
from framework.errors import Failure, UserError
from framework.progress import StepRates

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceBudget:
    """A field is None if the source cannot be read from here."""

    tokens: int | None
    """The tokens that it has to train on."""
    share: float | None = None
    """Its share of the run's samples."""
    epochs: float | None = None


@dataclass(frozen=True)
class DataBudget:
    steps: int | None
    tokens: int | None
    sources: dict[str, SourceBudget]
    counted: bool
    """Whether the sources' sizes come from their token stores, and not from an estimate."""


def plan_data_budget(config: Config, tokenizer: Any, isolated: bool, notes: list[str]) -> DataBudget:
    """What cannot be told goes into `notes`."""
    data, batch_size = config.data, config.train.global_batch_size
    estimates = {name: _estimate(name, config, tokenizer, notes) for name in data.training_sources}
    rows: dict[str, float | None]
    exact = tokenizer is not None and all(estimate.exact for estimate in estimates.values() if estimate)
    if corpus := exact and estimates and _prepared(config, tokenizer, isolated):
        rows = {name: len(layout) for name, layout in corpus.training.items()}
        widths = {name: layout.tokens_per_row for name, layout in corpus.training.items()}
        rates = corpus.rates(batch_size)
    else:
        kept = 1 - ((data.validation and data.validation.fraction) or 0)
        rows = {name: None if size is None else kept * size.tokens / data.seq_len for name, size in estimates.items()}
        widths = dict.fromkeys(rows, data.seq_len)
        all_rows = sum(filter(None, rows.values())) if all(rows.values()) else 0
        rates = StepRates(batch_size * data.seq_len, None, batch_size / all_rows if all_rows else None)
        if not data.packing or any(source.has_examples for source in data.sources):
            notes.append("Rows are taken to be full, although padding leaves fewer tokens in a step.")
    sources = {name: SourceBudget(None if n is None else round(n * widths[name])) for name, n in rows.items()}
    try:
        steps = rates.steps(config.train.duration, "train.duration")
        starts = [min(steps, rates.steps(stage.start, "data.stages", steps)) for stage in data.stages]
    except UserError:
        if corpus:
            raise
        notes.append("The number of steps depends on a count of words or epochs that `pretrain prepare` will give.")
        return DataBudget(None, None, sources, counted=False)
    for name, share in _shares(data, rows, [0, *starts, steps]).items():
        epochs = share * steps * batch_size / count if (count := rows[name]) else None
        sources[name] = replace(sources[name], share=share, epochs=epochs)
    return DataBudget(steps, round(steps * rates.tokens), sources, counted=bool(corpus))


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
        return open_corpus(config.data, tokenizer, seed=0, isolated=isolated)
    except UserError as error:  # The plan then says that its sizes are estimates.
        log.debug("The corpus is not prepared: %s", error)
        return None


def _shares(data: DataConfig, rows: dict[str, float | None], edges: list[int]) -> dict[str, float]:
    """Each source's share over all stages, which begin and end at the steps in `edges`. Empty if unknown."""
    first = {name: rows[name] if s.weight is None else s.weight for name, s in data.training_sources.items()}
    if len(first) == 1:
        return dict.fromkeys(first, 1.0)
    known = {name: weight for name, weight in first.items() if weight is not None}
    if len(known) < len(first) or not any(known.values()):
        return {}
    if edges != sorted(edges):
        raise UserError("data.stages must be in the order of their starts: swap them.")
    phases = list(zip([known, *(stage.weights for stage in data.stages)], pairwise(edges), strict=True))
    return {
        name: sum((stop - start) * w.get(name, 0) / sum(w.values()) for w, (start, stop) in phases) / edges[-1]
        for name in first
    }
