"""Making a job's parts from its config, cheapest first, and checking each against its checkpoint."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from framework import hub
from framework.callbacks.milestones import check_milestones
from framework.checkpoint import guards
from framework.checkpoint.export import origin_of
from framework.checkpoint.origin import Origin, find_origin
from framework.config.data import DataConfig
from framework.data import ORDER_VERSION, open_corpus, prepare, tokenizer_fingerprint
from framework.data.feed import CorpusFeed, Feed, ValidationSet
from framework.data.items import Items
from framework.data.user import IndexedFeed, IterableFeed, ValidationRows
from framework.engine import Layout
from framework.engine.layout import rows_per_rank
from framework.errors import UserError
from framework.model.architecture import context_of, has_tokenizer
from framework.model.blueprint import Blueprint
from framework.model.cost import Cost
from framework.model.generation import encode_prompt
from framework.model.structure import takes_positions
from framework.model.tokenizer import build_tokenizer, complete_tokenizer
from framework.training.job import Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Given:
    """What the user passed to the Trainer."""

    model: nn.Module | None = None
    tokenizer: Any = None
    train_data: Any = None
    eval_data: Any = None
    accelerator: Any = None


@dataclass(frozen=True)
class Course:
    """The data, and how many steps the run takes through it."""

    feed: Feed
    validation: dict[str, ValidationSet]
    total_steps: int
    padded: bool
    """Whether most rows end in padding."""
    token_files: dict[str, str]
    """A hash of all of the large token files of each source that has some, by the source's identity."""


class Assembly:
    """Each part is made when it is first needed. Every rank must ask for them in the same order."""

    def __init__(self, job: Job, given: Given) -> None:
        self.job, self.given, self.world = job, given, job.world
        self._courses: dict[bool, Course] = {}

        self.origin: Origin = self.world.on_first(lambda: find_origin(job.config))
        if self.origin.continued:
            guards.check_config(self.origin.continued, job.config, branch=self.origin.is_branch)
        hub.pin(self.world.on_first(lambda: self.origin.pin_hub_commits(job.config)))
        self.config = self.origin.as_begun(job.config)

    @cached_property
    def tokenizer(self) -> Any:
        """None if the user brings token ids and names no tokenizer."""
        config, given = self.config, self.given
        if given.tokenizer is not None:
            return complete_tokenizer(given.tokenizer, config)
        named = config.tokenizer.pretrained or config.tokenizer.train
        name = getattr(given.model, "name_or_path", None)
        if name and given.train_data is not None and Path(name).is_dir() and not has_tokenizer(Path(name)):
            name = None
        if not named and name:
            config = config.model_copy(update={"tokenizer": config.tokenizer.model_copy(update={"pretrained": name})})
        elif given.train_data is not None and not (
            named or config.model.pretrained or isinstance(config.model.config, str)
        ):
            return None
        saved = self.origin.model_folder
        return self.world.first_then_rest(lambda: build_tokenizer(config, saved))

    @cached_property
    def blueprint(self) -> Blueprint:
        blueprint = Blueprint(self.config, self.tokenizer, self.given.model)
        if self.given.train_data is None:
            blueprint.check_context(self.config.data.seq_len)
        return blueprint

    @cached_property
    def identity(self) -> dict[str, Any]:
        tokenizer: dict[str, Any] = {
            "training": self.config.tokenizer.train and self.config.tokenizer.train.model_dump()
        }
        if self.tokenizer is not None:
            tokenizer |= {"size": len(self.tokenizer), "fingerprint": tokenizer_fingerprint(self.tokenizer)}
        identity = {
            "tokenizer": tokenizer,
            "model": self.blueprint.identity(),
            "data order": {"version": ORDER_VERSION},
        }
        if self.origin.continued:
            for part, facts in identity.items():
                guards.check_identity(self.origin.continued, part, facts, branch=self.origin.is_branch)
        elif self.origin.checkpoint:
            guards.check_parents_tokenizer(self.origin.checkpoint, self.config, tokenizer)
        return identity

    @cached_property
    def cost(self) -> Cost:
        width = self.config.data.seq_len
        if self.given.train_data is not None:  # A few items do not show the longest, but a stated length may.
            stated = min(width, context_of(self.blueprint.skeleton) or width)
            width = max(self.course(False).feed.width, stated * ("seq_len" in self.config.data.model_fields_set))
        return Cost.of(self.blueprint.skeleton, width, self.config, self.world.device.type)

    @cached_property
    def layout(self) -> Layout:
        skeleton, kept = self.blueprint.skeleton, self.origin.state.micro_batch
        return Layout.choose(self.config, self.world, skeleton, self.cost, self.given.accelerator, kept)

    @cached_property
    def prompts(self) -> dict[str, list[int]]:
        if self.config.eval.prompts and self.tokenizer is None:
            raise UserError("eval.prompts needs a tokenizer. Pass one, or set tokenizer.pretrained.")
        context = context_of(self.blueprint.skeleton)
        return {prompt: encode_prompt(prompt, self.tokenizer, context) for prompt in self.config.eval.prompts}

    def check(self) -> int:
        """Find every mistake that can be found without weights, and return the run's length in steps."""
        rows_per_rank(self.config, self.world.size)
        _ = self.identity, self.layout, self.prompts
        total = self.course(bool(self.origin.state.isolated)).total_steps
        if self.origin.is_branch and self.origin.state.progress.step >= total:
            raise UserError(
                f"train.duration is {total} steps, counted from the parent's start, and run.init_from is at step "
                f"{self.origin.state.progress.step} already. Lengthen it, or set run.init_weights_only=true."
            )
        return total

    def finished_at(self) -> int | None:
        """The step of `final/`, if the config asks for no more."""
        step = self.world.on_first(lambda: origin_of(self.job.folder.final).get("step"))
        if step is None:
            return None
        if step >= self.check():
            return step
        if not self.origin.is_own:
            raise UserError(
                f"{self.job.folder.path} has a final model but no checkpoint to go on from. Choose a new run.dir."
            )
        return None

    def course(self, isolated: bool) -> Course:
        """Isolation decides whether examples share rows, and so how many steps an epoch has."""
        if isolated not in self._courses:
            self._courses[isolated] = course = self._make_course(isolated)
            self._check_course(course, isolated)
        return self._courses[isolated]

    @cached_property
    def _prepared(self) -> DataConfig | None:
        data, given = self.config.data, self.given
        if given.train_data is not None:
            if data.fim or data.stages or data.isolate_documents is True:
                raise UserError(
                    "data.fim, data.stages and data.isolate_documents apply to data.sources, not to train_data"
                )
            if given.eval_data is not None or not data.validation:
                return None
            if not data.validation.sources:
                log.warning("Nothing is held out of train_data. Pass eval_data, or set data.validation.sources.")
                return None
            data = data.model_copy(update={"sources": data.validation.sources})
        elif given.eval_data is not None:
            data = data.model_copy(update={"validation": None})
        tokenizer = self.tokenizer
        self.world.on_first(lambda: prepare(data, tokenizer))
        return data

    def _make_course(self, isolated: bool) -> Course:
        config, given, data = self.config, self.given, self._prepared
        seed, batch_size = config.run.seed, config.train.global_batch_size
        share = rows_per_rank(config, self.world.size)
        rows = range(self.world.rank * share, (self.world.rank + 1) * share)
        validation: dict[str, ValidationSet] = {}
        feed: Feed
        if data:
            tokenizer = self.tokenizer
            corpus = self.world.first_then_rest(lambda: open_corpus(data, tokenizer, seed=seed, isolated=isolated))
            validation = dict(corpus.validation)
        token_files: dict[str, str] = {}
        if given.train_data is None:
            feed = CorpusFeed(corpus, config.train.duration, batch_size, rows)
            token_files = self.world.on_first(corpus.token_file_hashes)
        elif (items := self._items(given.train_data, "train_data")).indexable:
            feed = IndexedFeed(items, seed, batch_size, rows)
        else:
            feed = IterableFeed(items, seed, batch_size, rows, config.data.seq_len)
        if given.eval_data is not None:
            limit = config.eval.max_rows(feed.width)
            validation = {"eval_data": ValidationRows(self._items(given.eval_data, "eval_data"), limit)}
        has_examples = any(source.has_examples for source in config.data.sources)
        padded = given.train_data is not None or not config.data.packing or (has_examples and not isolated)
        return Course(feed, validation, feed.pace.steps(config.train.duration, "train.duration"), padded, token_files)

    def _items(self, data: Any, name: str) -> Items:
        skeleton = self.blueprint.skeleton
        obstacle = None if takes_positions(skeleton) else "the model's forward takes none"
        obstacle = "release 1 began this run without them" if self.config.model.legacy else obstacle
        return Items(data, name, self.blueprint.vocabulary, context_of(skeleton), obstacle)

    def _check_course(self, course: Course, isolated: bool) -> None:
        config, pace = self.config, course.feed.pace
        if self.origin.is_own and self.origin.continued and isolated == self.origin.state.isolated:
            guards.check_corpus(self.origin.continued, course.feed.identity)
            guards.check_token_files(self.origin.continued, course.token_files, course.feed.identity)
        spans = {
            "schedule.warmup": config.schedule.warmup,
            "schedule.decay": config.schedule.decay,
            "schedule.first_period": config.schedule.first_period,
            "checkpoint.every": config.checkpoint.every,
            "checkpoint.export_every": config.checkpoint.export_every,
            "eval.every": config.eval.every,
            "log.every": config.log.every,
        }
        for key, span in spans.items():
            if span and not span.is_time:
                pace.per_step(span, key)
        if len(self._courses) == 1:
            check_milestones(config.checkpoint, pace, course.total_steps)
