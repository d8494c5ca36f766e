"""A job's data: tokenizing it, opening its loaders, and counting the steps that the run takes through it."""

import logging
from dataclasses import dataclass
from typing import Self

from framework.config import Config
from framework.config.data import DataConfig
from framework.config.values import Span
from framework.data.loaders.base import BatchLoader, ValidationSet
from framework.data.loaders.corpus import CorpusLoader
from framework.data.loaders.torch_dataset import IterableDatasetLoader, MapDatasetLoader, ValidationRows
from framework.data.prepare.pipeline import prepare
from framework.data.sampling.corpus import open_corpus
from framework.distributed.world import World
from framework.errors import UserError
from framework.progress import StepRates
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
    validation: dict[str, ValidationSet]
    total_steps: int
    padded: bool
    """Whether most rows end in padding."""
    token_files: dict[str, str]
    """A hash of all of the large token files of each source that has some, by the source's identity."""

    @classmethod
    def prepare(cls, spec: RunSpec, world: World, isolated: bool) -> Self:
        if sources := _sources_in_use(spec):
            world.run_on_rank0(lambda: prepare(sources, spec.tokenizer))
        return cls.open(spec, world, sources, isolated)

    @classmethod
    def open(cls, spec: RunSpec, world: World, sources: DataConfig | None, isolated: bool) -> Self:
        config, items, seed = spec.config, spec.train_items, spec.config.run.seed
        validation: dict[str, ValidationSet] = {}
        token_files: dict[str, str] = {}
        loader: BatchLoader
        if sources:
            corpus = world.run_rank0_first(lambda: open_corpus(sources, spec.tokenizer, seed=seed, isolated=isolated))
            validation = dict(corpus.validation)
        if items is None:
            loader = CorpusLoader(corpus, config.train.duration, spec.batches)
            token_files = world.run_on_rank0(corpus.token_file_hashes)
        elif items.indexable:
            loader = MapDatasetLoader(items, seed, spec.batches)
        else:
            loader = IterableDatasetLoader(items, seed, spec.batches, config.data.seq_len)
        if spec.inputs.eval_data is not None:
            held_out = items_of(spec.inputs.eval_data, "eval_data", spec.builder, config)
            validation = {"eval_data": ValidationRows(held_out, config.eval.max_rows(loader.width))}
        has_examples = any(source.has_examples for source in config.data.sources)
        padded = items is not None or not config.data.packing or (has_examples and not isolated)
        total_steps = loader.rates.steps(config.train.duration, "train.duration")
        _check_units(config, loader.rates)
        return cls(sources, isolated, loader, validation, total_steps, padded, token_files)

    def identity(self) -> dict[str, dict[str, str]]:
        """What a checkpoint records of the data, for a resume to compare."""
        return {"corpus": self.loader.identity, "token files": self.token_files}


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


def _check_units(config: Config, rates: StepRates) -> None:
    """Refuse now a span in a unit that this data cannot count, such as words."""
    for name in ("schedule", "checkpoint", "eval", "log"):
        for key, value in getattr(config, name):
            for span in milestones_of(config.checkpoint) if key == "milestones" else [value]:
                if isinstance(span, Span) and not span.is_time:
                    rates.per_step(span, f"{name}.{key}")
