"""All that is decided about a run before it has weights or tokens. `run`, `plan` and `submit` share it."""

import logging
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import starmap
from typing import Any, Self

import torch

from framework.config import Config
from framework.data.encoder import tokenizer_fingerprint
from framework.data.order import ORDER_VERSION
from framework.data.schedule import rows_per_rank
from framework.data.user_dataset import Items
from framework.distributed.parallel_dims import ParallelDims
from framework.engine.config import EngineConfig
from framework.engine.hardware import DTYPES, Hardware
from framework.model.building.builder import ModelBuilder
from framework.model.compile import reason_not_to_compile
from framework.model.cost import Cost
from framework.model.fp8 import check_fp8
from framework.model.generation import encode_prompt
from framework.model.parallel_plans import check_layout
from framework.model.structure import context_of, takes_positions
from framework.run.parent import grown_tables
from framework.run.resume_point import ResumePoint
from framework.run.stage_starts import PinnedStarts
from framework.system.errors import UserError
from framework.training.inputs import UserInputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageSpec:
    """How one stage of a run computes."""

    config: Config
    """With the stage's batch and context."""
    cost: Cost
    engine: EngineConfig


@dataclass(frozen=True)
class RunSpec:
    config: Config
    """The config with the meaning that it had when the run began."""
    inputs: UserInputs
    resume_point: ResumePoint
    hardware: Hardware
    pinned: PinnedStarts
    tokenizer: Any
    """None if the user brings token ids and names no tokenizer."""
    builder: ModelBuilder
    train_items: Items | None
    """The user's own `train_data`, if there is any."""
    stages: tuple[StageSpec | UserError, ...]
    """A stage that is over need not suit this job's ranks, and is then the error that says why."""
    first_stage: int
    """The earliest stage in which this job may take a step."""

    @classmethod
    def of(
        cls,
        config: Config,
        resume_point: ResumePoint,
        hardware: Hardware,
        get_tokenizer: Callable[[Config], Any],
        inputs: UserInputs | None = None,
        rank: int = 0,
        in_turns: Callable[[Callable[[], Any]], Any] = operator.call,
        after: int | None = None,
    ) -> Self:
        """The cheapest checks come first. `in_turns` runs what may ask the hub.

        The job starts `after` a step, by default the checkpoint's. This makes no collective call, unless `in_turns`
        or `get_tokenizer` does.
        """
        config, inputs = resume_point.as_begun(config), inputs or UserInputs()
        dims, pinned = ParallelDims.of(config.parallel, hardware.ranks, rank), PinnedStarts.of(resume_point, config)
        first = pinned.stages_begun(config, (resume_point.state.progress.step if after is None else after) + 1)
        with _naming_stage(first):
            rows_per_rank(config.by_stage()[first], dims)
        tokenizer = get_tokenizer(config)
        make_builder = partial(ModelBuilder, config, tokenizer, inputs.model)
        builder = make_builder() if config.model.factory else in_turns(make_builder)
        check_layout(builder.meta_model, dims)
        builder.parameter_groups(builder.meta_model)
        items = None if inputs.train_data is None else items_of(inputs.train_data, "train_data", builder, config)
        if items is None:
            builder.check_context(config.data.seq_len)
        elif len(config.contexts) > 1:
            raise UserError("A seq_len in train.stages applies to data.sources, not to train_data")

        @cache
        def cost_at(seq_len: int) -> Cost:
            width = seq_len if items is None else _longest_row(items, builder, config)
            return Cost.of(builder.meta_model, width, config, hardware.device)

        def lay_out(index: int, own: Config) -> StageSpec | UserError:
            cost, saved = cost_at(own.data.seq_len), _saved_micro_batch(resume_point, index, own)
            try:
                with _naming_stage(index):
                    engine = EngineConfig.choose(
                        own, hardware, dims, cost, saved, inputs.accelerator, resume_point.precision
                    )
                    return StageSpec(own, cost, engine)
            except UserError as error:
                if index >= first:
                    raise
                return error

        stages = tuple(starmap(lay_out, enumerate(config.by_stage())))
        spec = cls(config, inputs, resume_point, hardware, pinned, tokenizer, builder, items, stages, first)
        for note in spec.engine.notes:
            log.info("%s", note)
        if spec.engine.zero:
            spec.engine.zero.validate()
            if config.model.cuda_graphs is True:
                raise UserError("model.cuda_graphs is true, but ZeRO's hooks cannot be recorded. Set it to auto.")
        if config.model.fp8:
            check_fp8(builder.meta_model)
        return spec

    def as_it_runs(self, *, chunked: bool, compiled: bool, has_mask: bool) -> Self:
        """With the estimates and the micro-batches that follow from what the model and the data have allowed."""

        def fit(index: int, stage: StageSpec | UserError) -> StageSpec | UserError:
            if isinstance(stage, UserError):
                return stage
            cost = replace(stage.cost, chunked=chunked, compiled=compiled, has_mask=has_mask)
            saved = _saved_micro_batch(self.resume_point, index, stage.config)
            return StageSpec(stage.config, cost, stage.engine.fitted(stage.config, cost, self.hardware.capacity, saved))

        return replace(self, stages=tuple(starmap(fit, enumerate(self.stages))))

    def reason_not_to_compile(self, tokens: float, *, padded: bool) -> str | None:
        """For a run of this many tokens, on a machine that has a compiler."""
        point, flops = self.resume_point, self.cost.flops_per_token * tokens / self.hardware.ranks
        saved = point.state.compiled if point.is_own else None
        return reason_not_to_compile(self.config.model, saved, self.hardware.device, flops=flops, padded=padded)

    def stage(self, index: int) -> StageSpec:
        if isinstance(stage := self.stages[index], UserError):
            raise stage
        return stage

    @property
    def stages_to_come(self) -> list[StageSpec]:
        return [self.stage(index) for index in range(self.first_stage, len(self.stages))]

    @property
    def cost(self) -> Cost:
        return self.stage(self.first_stage).cost

    @property
    def engine(self) -> EngineConfig:
        """Only the micro-batch, the accumulation and the memory differ in later stages."""
        return self.stage(self.first_stage).engine

    @property
    def grown(self) -> set[str]:
        """The parameters that have rows for tokens which the parent lacks."""
        parent = None if self.resume_point.is_own else self.resume_point.checkpoint
        return grown_tables(parent, self.builder.meta_model) if parent else set()

    def micro_batches(self) -> tuple[int | None, dict[str, int]]:
        """`State.micro_batch` and `State.stage_micro_batches`, for the next job to keep."""
        saved = self.resume_point.state
        usable = {index: stage for index, stage in enumerate(self.stages) if isinstance(stage, StageSpec)}
        first = usable.pop(0).engine.micro_batch if 0 in usable else saved.micro_batch
        later = {_stage_key(index, stage.config): stage.engine.micro_batch for index, stage in usable.items()}
        return first, saved.stage_micro_batches | later

    @property
    def export_dtype(self) -> torch.dtype:
        return DTYPES[self.config.checkpoint.export_precision or self.engine.precision]

    def identity(self) -> dict[str, Any]:
        """What a checkpoint records of the tokenizer, the model and the order of samples, for a resume to compare."""
        training = self.config.tokenizer.train
        tokenizer: dict[str, Any] = {"training": training and training.model_dump()}
        if self.tokenizer is not None:
            tokenizer |= {"size": len(self.tokenizer), "fingerprint": tokenizer_fingerprint(self.tokenizer)}
        return {"tokenizer": tokenizer, "model": self.builder.identity(), "data_order": {"version": ORDER_VERSION}}

    def encoded_prompts(self) -> dict[str, list[int]]:
        prompts, context = self.config.eval.prompts, context_of(self.builder.meta_model)
        if prompts and self.tokenizer is None:
            raise UserError("eval.prompts needs a tokenizer. Pass one, or set tokenizer.pretrained.")
        return {prompt: encode_prompt(prompt, self.tokenizer, context) for prompt in prompts}


@contextmanager
def _naming_stage(index: int) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In train.stages.{index - 1}, {error}" if index else str(error)) from None


def _saved_micro_batch(point: ResumePoint, index: int, config: Config) -> int | None:
    return point.state.stage_micro_batches.get(_stage_key(index, config)) if index else point.state.micro_batch


def _stage_key(index: int, config: Config) -> str:
    """A stage that has not begun may give its place to one of another shape."""
    return f"{index}: {config.train.global_batch_size} x {config.data.seq_len}"


def items_of(dataset: Any, name: str, builder: ModelBuilder, config: Config) -> Items:
    """A user's dataset, to be checked against what the model takes."""
    obstacle = None if takes_positions(builder.meta_model) else "the model's forward takes none"
    obstacle = "release 1 began this run without them" if config.model.legacy else obstacle
    return Items(
        dataset,
        name,
        builder.vocabulary,
        context_of(builder.meta_model),
        obstacle,
        keeps_columns=bool(config.train.loss) and name == "train_data",
    )


def _longest_row(items: Items, builder: ModelBuilder, config: Config) -> int:
    """A few items do not show the longest, but a `data.seq_len` that the user has written may."""
    seq_len = config.data.seq_len
    if not items.indexable:
        return seq_len
    stated = min(seq_len, context_of(builder.meta_model) or seq_len) if "seq_len" in config.data.model_fields_set else 0
    return max(stated, *map(len, items.spread))
