"""A job's data: tokenizing it, opening its loaders, and counting the steps that the run takes through it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from framework.config import Config
from framework.config.data import DataConfig
from framework.config.values import Span
from framework.data.isolation import choose_isolation, has_padded_rows
from framework.data.loader import BatchLoader, CorpusLoader, ValidationSet, open_corpora
from framework.data.prepare.pipeline import prepare_contexts
from framework.data.sampling.corpus import Corpus
from framework.data.schedule import BatchSchedule
from framework.data.user_dataset import IterableDatasetLoader, MapDatasetLoader, ValidationRows
from framework.distributed.world import World
from framework.progress import Timeline
from framework.system.errors import UserError
from framework.training.milestones import milestones_of
from framework.training.spec import RunSpec, items_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataPlan:
    sources: DataConfig | None
    """The part of the config's data that the user's own datasets do not replace. It has been tokenized."""
    isolated: bool
    """Isolation decides whether examples share rows, and so how many steps an epoch has."""
    loader: BatchLoader
    validation: dict[int, dict[str, ValidationSet]]
    """The sets for each of the run's contexts."""
    padded: bool
    """Whether most rows end in padding."""
    token_files: dict[str, str]
    """A hash of all of the large token files of each source that has some, by the source's identity."""
    held_out: dict[str, str]
    """A hash of each separate validation source."""
    cache_entries: list[Path]

    @classmethod
    def prepare(cls, spec: RunSpec, world: World, isolated: bool) -> Self:
        if sources := _sources_in_use(spec):
            known = spec.resume_point.known_sources
            world.run_on_rank0(lambda: prepare_contexts(sources, spec.config.contexts, spec.tokenizer, known=known))
        return cls.open(spec, world, sources, isolated)

    @classmethod
    def open(cls, spec: RunSpec, world: World, sources: DataConfig | None, isolated: bool) -> Self:
        config, items, dims = spec.config, spec.train_items, spec.engine.dims
        validation: dict[int, dict[str, ValidationSet]] = {config.data.seq_len: {}}
        token_files: dict[str, str] = {}
        corpora: dict[int, Corpus] = {}
        loader: BatchLoader
        if sources:
            corpora = world.run_rank0_first(lambda: open_corpora(config, sources, spec.tokenizer, isolated))
            validation = {seq_len: dict(corpus.validation) for seq_len, corpus in corpora.items()}
        if items is None:
            loader = CorpusLoader(config, corpora, spec.pinned.past, dims)
            token_files = world.run_on_rank0(corpora[config.data.seq_len].token_file_hashes)
        else:
            kind = MapDatasetLoader if items.indexable else IterableDatasetLoader
            loader = kind(items, config, lambda rates_of: BatchSchedule.of(config, rates_of, spec.pinned.past, dims))
        if spec.inputs.eval_data is not None:
            held_out = items_of(spec.inputs.eval_data, "eval_data", spec.builder, config)
            rows = ValidationRows(held_out, config.eval.max_rows(loader.width))
            validation = {seq_len: {"eval_data": rows} for seq_len in config.contexts}
        padded = items is not None or has_padded_rows(config.data, isolated)
        _check_units(config, loader.schedule.timeline)
        cached = [path for corpus in corpora.values() for path in corpus.cache_entries]
        hashes = corpora[config.data.seq_len].validation_identity if corpora else {}
        return cls(sources, isolated, loader, validation, padded, token_files, hashes, cached)

    @property
    def schedule(self) -> BatchSchedule:
        return self.loader.schedule

    @property
    def total_steps(self) -> int:
        return self.schedule.total_steps

    def validation_at(self, step: int) -> tuple[dict[str, ValidationSet], int]:
        """The sets at the context of the step's stage, and about how long their rows are."""
        seq_len = self.schedule.at(step).data.seq_len
        return self.validation[seq_len], seq_len if isinstance(self.loader, CorpusLoader) else self.loader.width

    def identity(self) -> dict[str, dict[str, str]]:
        """What a checkpoint records of the data, for a resume to compare."""
        return {"corpus": self.loader.identity, "token_files": self.token_files, "validation": self.held_out}


def isolates(spec: RunSpec, probe: Callable[[], str | None] | None = None) -> bool:
    """A user's own dataset is never packed."""
    return spec.train_items is None and choose_isolation(spec.config.data, spec.resume_point.state.isolated, probe)


def _sources_in_use(spec: RunSpec) -> DataConfig | None:
    data, inputs = spec.config.data, spec.inputs
    if inputs.train_data is None:
        return data if inputs.eval_data is None else data.model_copy(update={"validation": None})
    if data.fim or data.stages or data.isolate_documents is True:
        raise UserError("data.fim, data.stages and data.isolate_documents apply to data.sources, not to train_data")
    if inputs.eval_data is not None or not data.validation:
        return None
    if not data.validation.sources:
        log.warning("Nothing is held out of train_data. Pass eval_data, or set data.validation.sources.")
        return None
    return data.model_copy(update={"sources": data.validation.sources})


def _check_units(config: Config, timeline: Timeline) -> None:
    """Refuse now a span in a unit that this data cannot count, such as words."""
    for name in ("schedule", "checkpoint", "eval", "log"):
        for key, value in getattr(config, name):
            for span in milestones_of(config.checkpoint) if key == "milestones" else [value]:
                if isinstance(span, Span) and not span.is_time:
                    timeline.per_step(span, f"{name}.{key}")
