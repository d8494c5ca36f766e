"""Loss, perplexity and bits per byte of a trained model, computed as training's own evaluation does."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rich.progress import track
from transformers import PreTrainedModel

from framework.callbacks.evaluation import measure, report, row_counts
from framework.config.data import DataConfig
from framework.data.batch import choose_isolation
from framework.data.corpus import Stocks, open_corpus
from framework.data.demand import Demand, stock_key
from framework.data.pipeline import prepare
from framework.inference.load import RUNNING_KEYS, LoadedModel, ModelSource, builder_of, load, tokenizer_of, window_of
from framework.model.building.builder import ModelBuilder
from framework.model.generation import Harness, scorer_of
from framework.run.resume_point import ResumePoint
from framework.system.errors import UserError
from framework.system.logs import console

log = logging.getLogger(__name__)

_SHARED_KEYS = ("data.seq_len", "train.micro_batch_size")
_TEXT_KEYS = (
    *(f"data.{key}" for key in ("sources", "validation", "packing", "isolate_documents", "fim.evaluate", "cache_dir")),
    "eval.max_tokens",
)
_MICRO_BATCH_TOKENS = 4096


def score_model(name: str, overrides: Sequence[str], paths: Sequence[str], tasks: Sequence[str]) -> dict[str, float]:
    """With `tasks`, text is scored only if the user names some."""
    on_text = not tasks or paths or any(override.startswith("data.validation") for override in overrides)
    allowed = RUNNING_KEYS + _SHARED_KEYS + (_TEXT_KEYS if on_text else ())
    source = ModelSource.find(name, [*_as_overrides(paths), *overrides], allowed)
    harness = Harness(tasks, "--tasks") if tasks else None
    tokenizer = tokenizer_of(source)
    builder = builder_of(source, tokenizer)
    window = window_of(source, builder.meta_model)
    builder.check_context(window)
    if harness and (source.has_run or "data.seq_len" in source.overridden or not _generates(builder)):
        harness.check_generation(window, can_generate=_generates(builder))
    text = _prepared(source, tokenizer, window) if on_text else None
    with load(source, tokenizer, builder) as loaded:
        figures = _score_text(loaded, source, *text) if text else {}
        return figures | (harness.score(_scorer(loaded, source)) if harness else {})


def _generates(builder: ModelBuilder) -> bool:
    return isinstance(builder.meta_model, PreTrainedModel)


def _scorer(loaded: LoadedModel, source: ModelSource) -> Any:
    micro_batch = source.config.train.micro_batch_size
    knows_window = source.has_run or "data.seq_len" in source.overridden
    window, batch_size = loaded.window if knows_window else None, 1 if micro_batch == "auto" else micro_batch
    return scorer_of(loaded.call, loaded.tokenizer, loaded.world.device, window, batch_size)


def _as_overrides(paths: Sequence[str]) -> list[str]:
    """The overrides that `--data` stands for."""
    sources = json.dumps([{"name": path, "path": path} for path in dict.fromkeys(paths)], ensure_ascii=False)
    return [f"data.validation.sources={sources}"] if paths else []


def _prepared(source: ModelSource, tokenizer: Any, window: int) -> tuple[DataConfig, Stocks | None]:
    data = source.config.data.at_context(window)
    if data.validation_sources:  # The training sources may be out of reach.
        data = data.model_copy(update={"sources": (), "stages": ()})
    elif not (data.validation and data.sources):
        raise UserError("There is no validation text to go by. Name some with --data PATH, or give --tasks.")
    stocks = prepare(data, tokenizer, _demand_of(source), training=False)
    if fault := _why_not_held_out(source, data, tokenizer, stocks):
        raise UserError(f"{fault}. Restore the run's own, or name text to score with --data PATH.")
    return data, stocks


def _demand_of(source: ModelSource) -> Demand:
    """The text that the run has had, and no more."""
    if not source.trained:
        return Demand(source.config.run.seed)
    demand, order = ResumePoint().demand(source.trained), source.data.get("order", 1)
    return replace(demand, order=order, known=source.trained.data.paths, stocks=source.stocks, may_grow=False)


def _why_not_held_out(source: ModelSource, data: DataConfig, tokenizer: Any, stocks: Stocks | None) -> str | None:
    """Only the text that the run has had is known to be held out."""
    if not source.trained:
        return None
    trained, saved = source.trained.data, source.data
    if data.validation_sources and not (saved.get("validation") and data.validation == trained.validation):
        return None
    if not saved:
        return "The run has no checkpoint left to tell which text it held out"
    if data.packing != trained.packing and not data.validation_sources:
        return "With another data.packing, other text is held out than in the run"
    as_trained = data.model_copy(update={"seq_len": trained.seq_len, "packing": trained.packing})
    if as_trained != data:
        scored, stocks = stocks or {}, prepare(as_trained, tokenizer, _demand_of(source), training=False) or {}
        for name, each in data.training_sources.items():
            both = scored.get(stock_key(name, each, data.seq_len)), stocks.get(stock_key(name, each, trained.seq_len))
            if each.has_examples and each.max_tokens and not all(stock and stock.lots[0].held_out for stock in both):
                return f"With another data.seq_len, the sample of '{name}' holds out other text than in the run"
    corpus = open_corpus(as_trained, tokenizer, seed=0, isolated=saved["isolated"], stocks=stocks)
    for name, identity in (corpus.validation_identity or corpus.identity).items():
        if identity not in saved["validation" if data.validation_sources else "corpus"]:
            grown = "" if source.stocks or not data.sources else ", or has grown, which only a checkpoint can tell"
            return f"Source '{name}' has other content or another share held out than in the run{grown}"
    return None


def _score_text(loaded: LoadedModel, source: ModelSource, data: DataConfig, stocks: Stocks | None) -> dict[str, float]:
    """The figures under the names that `metrics.jsonl` has, and `eval/tokens` for the number of targets."""
    config = source.config
    isolated = choose_isolation(data, leak=loaded.facts.leak)
    sets = open_corpus(data, loaded.tokenizer, seed=config.run.seed, isolated=isolated, stocks=stocks).validation
    micro_batch = config.train.micro_batch_size
    if micro_batch == "auto":
        micro_batch = max(1, _MICRO_BATCH_TOKENS // data.seq_len)
    bar = partial(track, description="Evaluating", console=console, transient=True, disable=not console.is_terminal)
    meters = {}
    for name, count in row_counts(sets, config.eval.max_rows(data.seq_len)).items():
        meters[name] = measure(
            lambda micro_batches: [loaded.module(micro, cross_entropy_only=True).total for micro in micro_batches],
            loaded.module,
            sets[name],
            count,
            loaded.world,
            micro_batch,
            bar,
        )
        if count < len(sets[name]):
            log.info(f"{name}: {count:,} of {len(sets[name]):,} rows were read. eval.max_tokens=null reads all.")
    if not (metrics := report(meters, sets)):
        raise UserError("The validation text has no targets. Name other text with --data PATH.")
    if len(sets) > 1:
        metrics |= {f"eval/{name}/tokens": int(meter.targets) for name, meter in meters.items()}
    return metrics | {"eval/tokens": int(sum(meter.targets for meter in meters.values()))}
