"""A job's data: tokenizing it and opening its loaders, and the identity by which a resume knows it again."""

import logging
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

from framework.checkpoint.manifest import Identity
from framework.config import Config
from framework.config.data import DataConfig
from framework.config.values import Span
from framework.data.building import ShardBuilder
from framework.data.corpus import Corpus, Stocks, open_corpus
from framework.data.demand import Demand
from framework.data.encoder import Encoder, tokenizer_fingerprint
from framework.data.loader import BatchLoader, CorpusLoader, ValidationSet, open_corpora
from framework.data.pipeline import prepare_contexts
from framework.data.schedule import BatchSchedule
from framework.data.user_dataset import IterableDatasetLoader, MapDatasetLoader, ValidationRows
from framework.data.workers import RankWorkers
from framework.distributed.world import World
from framework.model.building.builder import ModelBuilder
from framework.progress import Timeline
from framework.system.errors import UserError
from framework.system.remote import Location
from framework.training.milestones import milestones_of
from framework.training.planner import Planner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunData:
    loader: BatchLoader
    validation: dict[int, dict[str, ValidationSet]]
    """The sets for each of the run's contexts."""
    token_files: dict[str, str]
    """A hash of all of the large token files of each source that has some, by the source's identity."""
    held_out: dict[str, str]
    """A hash of each separate validation source."""
    cache_entries: list[Location]
    as_saved: dict[str, str]
    """The sources' hashes under the checkpoint's isolation, which decides whether examples share rows."""

    @classmethod
    def open(cls, planner: Planner, world: World, *, may_grow: bool = True) -> Self:
        """Tokenize what the cache lacks, which may take hours. This is a collective call."""
        config, items, dims, tokenizer = planner.config, planner.items, planner.dims, planner.tokenizer
        validation: dict[int, dict[str, ValidationSet]] = {config.data.seq_len: {}}
        token_files: dict[str, str] = {}
        corpora: dict[int, Corpus] = {}
        loader: BatchLoader
        point = planner.point
        if sources := _sources_in_use(planner):
            demand = point.demand(config, may_grow=may_grow) if items is None else Demand(known=point.known_sources)
            found = _prepare(sources, config, tokenizer, demand, world), point.order
            corpora = world.run_rank0_first(lambda: open_corpora(config, sources, tokenizer, planner.isolated, *found))
            validation = {seq_len: dict(corpus.validation) for seq_len, corpus in corpora.items()}
        if items is None:
            loader = CorpusLoader(config, corpora, planner.past, dims)
            loader.check_reach(point.step, point.state.data)
            token_files = corpora[config.data.seq_len].token_file_hashes()
        else:
            kind = MapDatasetLoader if items.indexable else IterableDatasetLoader
            loader = kind(items, config, lambda rates_of: BatchSchedule.of(config, rates_of, planner.past, dims))
        if planner.inputs.eval_data is not None:
            held_out = planner.items_of(planner.inputs.eval_data, "eval_data")
            rows = ValidationRows(held_out, config.eval.max_rows(loader.width))
            validation = {seq_len: {"eval_data": rows} for seq_len in config.contexts}
        _check_units(config, loader.schedule.timeline)
        cached = [path for corpus in corpora.values() for path in corpus.cache_entries]
        hashes = corpora[config.data.seq_len].validation_identity if corpora else {}
        as_saved = loader.identity
        if sources and items is None and (saved := point.plan.isolated) not in (None, planner.isolated):
            as_saved = world.run_on_rank0(
                lambda: open_corpus(sources, tokenizer, seed=0, isolated=bool(saved), stocks=found[0]).identity
            )
        return cls(loader, validation, token_files, hashes, cached, as_saved)

    @property
    def schedule(self) -> BatchSchedule:
        return self.loader.schedule

    def validation_at(self, step: int) -> tuple[dict[str, ValidationSet], int]:
        """The sets at the context of the step's stage, and about how long their rows are."""
        seq_len = self.schedule.at(step).data.seq_len
        return self.validation[seq_len], seq_len if isinstance(self.loader, CorpusLoader) else self.loader.width

    def add_to(self, identity: Identity) -> Identity:
        hashes = {"corpus": self.loader.identity, "token_files": self.token_files, "validation": self.held_out}
        return replace(identity, **hashes, stocks=dict(self.loader.stocks))  # type: ignore[arg-type]


def _prepare(data: DataConfig, config: Config, tokenizer: Any, demand: Demand, world: World) -> Stocks | None:
    """All ranks share the tokenizing."""
    workers = RankWorkers(world, cache(lambda seq_len: ShardBuilder(data.at_context(seq_len), Encoder(tokenizer))))
    return workers.serve(lambda: prepare_contexts(data, config.contexts, tokenizer, demand, workers, training=False))


def identity_of(config: Config, tokenizer: Any, builder: ModelBuilder, order: int) -> Identity:
    """What a checkpoint records of the tokenizer and the model. `RunData.add_to` adds the data."""
    of_tokenizer: dict[str, Any] = {"training": config.tokenizer.train and config.tokenizer.train.model_dump()}
    if tokenizer is not None:
        of_tokenizer |= {"size": len(tokenizer), "fingerprint": tokenizer_fingerprint(tokenizer)}
    return Identity(of_tokenizer, builder.identity(), {"version": order})


def _sources_in_use(planner: Planner) -> DataConfig | None:
    data, inputs = planner.config.data, planner.inputs
    if inputs.train_data is None:
        data.require_sources()
        return data if inputs.eval_data is None else data.model_copy(update={"validation": None})
    if data.fim or data.stages or data.isolate_documents is True:
        raise UserError("data.fim, data.stages and data.isolate_documents apply to data.sources, not to train_data")
    if inputs.eval_data is not None or not data.validation:
        return None
    if not data.validation.sources:
        log.warning("Nothing is held out of train_data. Pass eval_data, or set data.validation.sources.")
        return None
    return data.model_copy(update={"sources": ()})


def _check_units(config: Config, timeline: Timeline) -> None:
    """Refuse now a span in a unit that this data cannot count, such as words."""
    for name in ("schedule", "checkpoint", "eval", "log"):
        for key, value in getattr(config, name):
            for span in milestones_of(config.checkpoint) if key == "milestones" else [value]:
                if isinstance(span, Span) and not span.is_time:
                    timeline.per_step(span, f"{name}.{key}")
