"""All that is decided about a run before it has weights or tokens. `run`, `plan` and `submit` share it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch

from framework.checkpoint.resume_point import ResumePoint
from framework.config import Config
from framework.data.encoder import tokenizer_fingerprint
from framework.data.loaders.batch_schedule import BatchSchedule
from framework.data.loaders.items import Items
from framework.data.order import ORDER_VERSION
from framework.distributed.parallel_dims import ParallelDims
from framework.engine.config import EngineConfig
from framework.engine.devices import DTYPES
from framework.engine.hardware import Hardware
from framework.errors import UserError
from framework.model.building.builder import ModelBuilder
from framework.model.compile import wants_compilation
from framework.model.cost import Cost
from framework.model.fp8 import check_fp8
from framework.model.generation import encode_prompt
from framework.model.parallel.plans import check_layout
from framework.model.structure import context_of, takes_positions
from framework.training.inputs import UserInputs


@dataclass(frozen=True)
class RunSpec:
    config: Config
    """The config with the meaning that it had when the run began."""
    inputs: UserInputs
    resume_point: ResumePoint
    batches: BatchSchedule
    tokenizer: Any
    """None if the user brings token ids and names no tokenizer."""
    builder: ModelBuilder
    train_items: Items | None
    """The user's own `train_data`, if there is any."""
    cost: Cost
    engine: EngineConfig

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
    ) -> Self:
        """The cheapest checks come first. `in_turns` runs what may ask the hub.

        This makes no collective call, unless that or `get_tokenizer` does.
        """
        config, inputs = resume_point.as_begun(config), inputs or UserInputs()
        batches = BatchSchedule.of(config, ParallelDims.of(config.parallel, hardware.ranks, rank))
        tokenizer = get_tokenizer(config)
        make_builder = partial(ModelBuilder, config, tokenizer, inputs.model)
        builder = make_builder() if config.model.factory else in_turns(make_builder)
        check_layout(builder.meta_model, batches.dims)
        if inputs.train_data is None:
            builder.check_context(config.data.seq_len)
            items, seq_len = None, config.data.seq_len
        else:
            items = items_of(inputs.train_data, "train_data", builder, config)
            seq_len = _longest_row(items, builder, config)
        cost = Cost.of(builder.meta_model, seq_len, config, hardware.device)
        if items is None and _expects_compilation(config, resume_point, cost, hardware.ranks):
            cost = replace(cost, compiled=True)
        saved_micro_batch = resume_point.state.micro_batch
        engine = EngineConfig.choose(config, hardware, batches, cost, saved_micro_batch, inputs.accelerator)
        if engine.zero:
            engine.zero.validate()
            if config.model.cuda_graphs is True:
                raise UserError("model.cuda_graphs is true, but ZeRO's hooks cannot be recorded. Set it to auto.")
        if config.model.fp8:
            check_fp8(builder.meta_model)
        return cls(config, inputs, resume_point, batches, tokenizer, builder, items, cost, engine)

    @property
    def export_dtype(self) -> torch.dtype:
        return DTYPES[self.config.checkpoint.export_precision or self.engine.precision]

    def identity(self) -> dict[str, Any]:
        """What a checkpoint records of the tokenizer, the model and the order of samples, for a resume to compare."""
        training = self.config.tokenizer.train
        tokenizer: dict[str, Any] = {"training": training and training.model_dump()}
        if self.tokenizer is not None:
            tokenizer |= {"size": len(self.tokenizer), "fingerprint": tokenizer_fingerprint(self.tokenizer)}
        return {"tokenizer": tokenizer, "model": self.builder.identity(), "data order": {"version": ORDER_VERSION}}

    def encoded_prompts(self) -> dict[str, list[int]]:
        prompts, context = self.config.eval.prompts, context_of(self.builder.meta_model)
        if prompts and self.tokenizer is None:
            raise UserError("eval.prompts needs a tokenizer. Pass one, or set tokenizer.pretrained.")
        return {prompt: encode_prompt(prompt, self.tokenizer, context) for prompt in prompts}


def items_of(dataset: Any, name: str, builder: ModelBuilder, config: Config) -> Items:
    """A user's dataset, to be checked against what the model takes."""
    obstacle = None if takes_positions(builder.meta_model) else "the model's forward takes none"
    obstacle = "release 1 began this run without them" if config.model.legacy else obstacle
    return Items(dataset, name, builder.vocabulary, context_of(builder.meta_model), obstacle)


def _expects_compilation(config: Config, resume_point: ResumePoint, cost: Cost, ranks: int) -> bool:
    """Where only the data can tell, the answer is no, which errs towards a micro-batch that fits."""
    duration, data = config.train.duration, config.data
    tokens = {"steps": config.train.global_batch_size * cost.seq_len, "tokens": 1}.get(duration.unit, 0)
    flops = cost.flops_per_token * tokens * float(duration.amount) / ranks
    padded = not data.packing or any(source.has_examples for source in data.sources)
    saved = resume_point.state.compiled if resume_point.is_own else None
    return wants_compilation(config.model, saved, cost.device, flops=flops, padded=padded)


def _longest_row(items: Items, builder: ModelBuilder, config: Config) -> int:
    """A few items do not show the longest, but a `data.seq_len` that the user has written may."""
    seq_len = config.data.seq_len
    if not items.indexable:
        return seq_len
    stated = min(seq_len, context_of(builder.meta_model) or seq_len) if "seq_len" in config.data.model_fields_set else 0
    return max(stated, *map(len, items.spread))
