"""The choices of how a run computes, which `run`, `replay`, `plan`, `submit`, `doctor` and `import` all make here.

Compilation and CUDA graphs are decided in this file. For the rest the planner calls `EngineConfig.choose` (the engine
and the precision), `fit_in` (the micro-batch), `cut_pipeline`, `choose_isolation`, and each kernel's `applies`.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch

from framework.config import Config
from framework.data.batch import choose_isolation, has_padded_rows
from framework.data.schedule import BatchSchedule, rows_per_rank
from framework.data.user_dataset import Items
from framework.distributed.parallel_dims import ParallelDims
from framework.engine.config import EngineConfig
from framework.engine.hardware import DTYPES, Hardware
from framework.engine.zero_config import ZeroConfig
from framework.model.building.builder import ModelBuilder
from framework.model.cost import Cost
from framework.model.facts import ModelFacts
from framework.model.fitting import fit_in, micro_batches
from framework.model.fp8 import check_fp8
from framework.model.kernels import kernels_for
from framework.model.kernels.attention import VarlenAttention
from framework.model.kernels.cross_entropy import ChunkedLoss
from framework.model.loss.balancing import Balancing
from framework.model.memory import MemoryModel
from framework.model.parallel.cutting import cut_pipeline
from framework.model.parallel.layout import Layout, SplitFacts
from framework.model.parallel.plans import LAYERDROP, check_layout, has_layerdrop
from framework.model.parallel.probe import probe_splitting
from framework.model.probes import probe_miniature
from framework.model.structure import context_of, is_stock, takes_positions, without_weights
from framework.model.tokenizer import stand_in_tokenizer
from framework.plan import Plan, StagePlan
from framework.run.resume_point import ResumePoint, stages_begun
from framework.system.errors import UserError
from framework.training.extensions import UserInputs

log = logging.getLogger(__name__)

_COMPILING_PAYS_FROM_FLOPS = {"cpu": 6e13, "cuda": 3e16}
"""One rank's work in the whole run: some ten minutes of training on CPU, and two on a GPU."""
_HOST_BOUND_FLOPS = 2e12
"""A block with less work in a micro-batch takes longer to launch than to run."""


class Planner:
    """The constructor makes the choices that need no data, and so finds mistakes before anything is tokenized.

    `plan` makes the others, once the run's length is known. Neither makes a collective call of its own.
    """

    def __init__(
        self,
        config: Config,
        tokenizer: Any,
        builder: ModelBuilder,
        facts: ModelFacts,
        hardware: Hardware,
        point: ResumePoint,
        inputs: UserInputs | None = None,
        rank: int = 0,
        after: int | None = None,
    ) -> None:
        """`tokenizer` is None for a user's token ids. The job starts `after` a step, by default the checkpoint's."""
        self.config, self.tokenizer, self.builder, self.facts = config, tokenizer, builder, facts
        self.hardware, self.point, self.inputs = hardware, point, inputs or UserInputs()
        self.dims = ParallelDims.of(config.parallel, hardware.ranks, rank)
        self.past, self.stages = point.past(config), config.by_stage()
        self.first_stage = stages_begun(config, self.past, (point.step if after is None else after) + 1)
        """The earliest stage in which this job may take a step."""
        with _naming_stage(self.first_stage):
            rows_per_rank(self.stages[self.first_stage], self.dims)
        check_layout(builder.meta_model, self.dims)
        builder.parameter_groups(builder.meta_model)
        Balancing.choose(builder.meta_model, config)
        if config.model.fp8:
            check_fp8(builder.meta_model, self.dims.tensor, hardware.device)

        self.items = self._training_items()
        """The user's own `train_data`, which is never packed."""
        self.isolated = self.items is None and choose_isolation(config.data, point.plan.isolated, facts.leak)
        self.padded = self.items is not None or has_padded_rows(config.data, self.isolated)

        by_context = {
            seq_len: Cost.of(builder.meta_model, self._longest_row(seq_len), config, hardware.device)
            for seq_len in config.contexts
        }
        self.costs = [by_context[stage.data.seq_len] for stage in self.stages]
        self._zero = ZeroConfig.find(config.train, getattr(self.inputs.accelerator, "deepspeed_plugin", None))
        """DeepSpeed's JSON is read once, so that a job never sees an edit."""
        engines = [self._engine_at(index) for index in range(self.first_stage, len(self.stages))]  # Each may refuse.
        self.engine_config = engines[0]
        """The engine and the precision. An `auto` micro-batch is 1 here, and only `engine_for` has the plan's."""
        for note in self.engine_config.notes:
            log.info("%s", note)
        if self.engine_config.zero:
            self.engine_config.zero.validate()
            if config.model.cuda_graphs is True:
                raise UserError("model.cuda_graphs is true, but ZeRO's hooks cannot be recorded. Set it to auto.")

    @classmethod
    def ahead_of_job(
        cls,
        config: Config,
        tokenizer: Any,
        hardware: Hardware,
        point: ResumePoint,
        rank: int = 0,
        saved: Collection[str] | None = None,
    ) -> Self:
        """For a command that makes no weights. `tokenizer` is None if it has yet to be trained.

        `saved` stands in for the keys of a checkpoint that is yet to be written.
        """
        tokenizer = stand_in_tokenizer(config) if tokenizer is None else tokenizer
        with without_weights():
            builder = ModelBuilder(config, tokenizer, saved=point.saved_keys if saved is None else saved)
        return cls(config, tokenizer, builder, probe_miniature(builder.meta_model, config), hardware, point, rank=rank)

    def plan(self, schedule: BatchSchedule | None, missing_compiler: Callable[[], str | None]) -> Plan:
        """Without a `schedule` the run counts as too short to compile, which errs towards a micro-batch that fits."""
        engine, tokens = self.engine_config, schedule.timeline.planned(schedule.total_steps).tokens if schedule else 0
        not_compiled = self._reason_not_to_compile(tokens)
        if not not_compiled and (lacking := missing_compiler()):
            log.warning("The model is not compiled, and trains more slowly, because this machine lacks %s", lacking)
            not_compiled = "there is no compiler"
        plan = Plan(
            self.hardware.device,
            self.hardware.ranks,
            engine.sharding.stage,
            engine.precision,
            self.isolated,
            compiled=not not_compiled,
            not_compiled=not_compiled,
        )
        plan = replace(plan, kernels=tuple(kernel.name for kernel in kernels_for(self.facts, self.config.model, plan)))
        plan = self.with_stages(plan)
        plan = replace(plan, cuda_graphs=self._records_graphs(plan.stages[self.first_stage]))
        if not schedule:
            return plan
        return replace(
            plan,
            total_steps=schedule.total_steps,
            starts=schedule.starts,
            inherited_starts=self.point.inherited_starts,
            rates=tuple(zip(schedule.timeline.starts, schedule.timeline.rates, strict=True)),
        )

    @property
    def cost(self) -> Cost:
        return self.costs[self.first_stage]

    def engine_for(self, plan: Plan, index: int | None = None) -> EngineConfig:
        """The engine with the plan's micro-batch for a stage, by default the job's first."""
        index = self.first_stage if index is None else index
        stage = plan.stages[index]
        return replace(self._engine_at(index, micro_batch=stage.micro_batch), saving=stage.saving)

    def _engine_at(self, index: int, config: Config | None = None, micro_batch: int | None = None) -> EngineConfig:
        config, accelerator = config or self.stages[index], self.inputs.accelerator
        dims, zero = self._layout_of(config)
        with _naming_stage(index):
            size = self._stated_micro_batch(config)[0] or micro_batch or 1
            engine = EngineConfig.choose(
                config,
                self.hardware,
                self._split(config, dims),
                self.costs[index],
                zero,
                size,
                accelerator,
                self.point.precision,
            )
        if zero and engine.needs_same_weights and has_layerdrop(self.builder.meta_model):
            raise UserError(f"{zero.name} sets up ZeRO, but {LAYERDROP}")
        return replace(engine, working_dtype=torch.float32) if self.facts.needs_fp32_weights else engine

    @cached_property
    def _split_facts(self) -> SplitFacts:
        facts = probe_splitting(self.builder.meta_model, self.config.model.lora)
        if self.facts.has_own_loss or self.config.train.loss:  # It may read any block's results.
            return replace(facts, last_layers=(), uncuttable=facts.uncuttable or "it computes a loss of its own")
        return facts

    def _split(self, config: Config, dims: ParallelDims) -> Layout:
        """The weights stay where they are for the whole run, so the cuts suit all of its stages."""
        if dims.pipeline == 1:
            return Layout(dims, self._split_facts if dims.fsdp else SplitFacts())
        sizes = [(each.train.global_batch_size, each.train.micro_batch_size) for each in self.stages]
        counts = [max(1, rows // dims.dp_size // (1 if size == "auto" else size)) for rows, size in sizes]
        return cut_pipeline(Layout(dims, self._split_facts), self.costs[0], config.parallel.interleave, counts)

    def _layout_of(self, config: Config) -> tuple[ParallelDims, ZeroConfig | None]:
        is_own = config.train.deepspeed == self.config.train.deepspeed
        dims = ParallelDims.of(config.parallel, self.dims.ranks, self.dims.rank)
        return dims, self._zero if is_own else ZeroConfig.find(config.train)

    def with_stages(self, plan: Plan) -> Plan:
        """The plan with the micro-batches that suit its kernels."""
        return replace(plan, stages=tuple(self._plan_stage(index, plan) for index in range(len(self.stages))))

    def fit(self, index: int, plan: Plan, config: Config | None = None) -> tuple[EngineConfig, MemoryModel]:
        """A stage's engine with its micro-batch and its recomputation, and its memory.

        `config` is the stage's own with another layout, for `pretrain plan` to compare.
        """
        config, cost = config or self.stages[index], self.costs[index]
        engine = self._engine_at(index, config)
        has_varlen = VarlenAttention.name in plan.kernels and self.hardware.bf16  # It needs an Ampere GPU.
        takes_mask = cost.attention_values > 0 and config.model.attention in ("auto", "sdpa", "eager")
        memory = MemoryModel(
            cost,
            engine.sharding,
            half=engine.precision != "fp32",
            selective=config.model.gradient_checkpointing == "selective",
            layout=engine.layout,
            rows=(rows := engine.micro_batch * engine.accumulation),
            autocast=engine.working_dtype != engine.dtype,
            chunked=ChunkedLoss.name in plan.kernels,
            compiled=bool(plan.compiled),
            has_mask=self.isolated and takes_mask and not has_varlen,
        )
        stated, wanted = self._stated_micro_batch(config)[0], config.model.gradient_checkpointing
        sizes = [stated] if stated else micro_batches(rows, engine.layout)
        size, saving = fit_in(self.hardware.capacity, memory, sizes, wanted, self._saved_micro_batch(index))
        return replace(self._engine_at(index, config, size), saving=saving), memory

    def _stated_micro_batch(self, config: Config) -> tuple[int | None, str | None]:
        """The size that the config or else DeepSpeed's JSON states, and in the second case the key that does."""
        dims, zero = self._layout_of(config)
        rows, size, key = rows_per_rank(config, dims), config.train.micro_batch_size, None
        if size == "auto":
            if not (zero and (size := zero.micro_batch(rows) or 0)):
                return None, None
            key = f"{zero.name}: train_micro_batch_size_per_gpu"
        if rows % size:
            raise UserError(
                f"{key or 'train.micro_batch_size'} is {size}, which does not divide each rank's {rows} sequences "
                f"of the {config.train.global_batch_size} in train.global_batch_size. Set it to auto."
            )
        return size, key

    def smaller_micro_batch(self, plan: Plan, index: int) -> str:
        """The advice that at least halves a stage's micro-batch, if any does. Later stages inherit the size."""
        now, (stated, key) = plan.stages[index].micro_batch or 1, self._stated_micro_batch(self.stages[index])
        rows = math.gcd(*(each.global_batch_size // self.dims.dp_size for each in plan.stages[index:]))
        if not (size := max((size for size in range(1, now // 2 + 1) if rows % size == 0), default=0)):
            return ""
        own = f"train.stages.{index - 1}.micro_batch_size" if index else "train.micro_batch_size"
        named = "DeepSpeed's train_micro_batch_size_per_gpu" if key else own
        return f"set {named}={size} (it is {now}{'' if stated else ', as auto chose'}), "

    def _plan_stage(self, index: int, plan: Plan) -> StagePlan:
        config, cost = self.stages[index], self.costs[index]
        stage = StagePlan(config.train.global_batch_size, config.data.seq_len, flops_per_token=cost.flops_per_token)
        try:
            engine, memory = self.fit(index, plan)
        except UserError as error:  # The stage is over, or else the constructor would have raised this.
            return replace(stage, micro_batch=self._saved_micro_batch(index), refusal=str(error))
        needed = memory.of_step(engine.micro_batch, engine.saving).total
        fits = needed <= self.hardware.capacity
        return replace(stage, micro_batch=engine.micro_batch, saving=engine.saving, memory=needed, fits=fits)

    def _saved_micro_batch(self, index: int) -> int | None:
        """A stage that had not begun may have given its place to one of another shape."""
        shape = self.stages[index].train.global_batch_size, self.stages[index].data.seq_len
        saved = self.point.plan.stages[index : index + 1]
        return next((each.micro_batch for each in saved if (each.global_batch_size, each.seq_len) == shape), None)

    def _reason_not_to_compile(self, tokens: float) -> str | None:
        model, device = self.config.model, self.hardware.device
        saved = self.point.plan.compiled if self.point.is_own else None
        if model.compile != "auto":
            return None if model.compile else "model.compile is false"
        if saved or (model.fp8 and device == "cuda"):  # fp8 on a GPU is slow unless it is compiled.
            return None
        if self.padded:
            return "padded rows are faster when trimmed"
        if self.cost.flops_per_token * tokens / self.hardware.ranks <= _COMPILING_PAYS_FROM_FLOPS[device]:
            return "the run is too short to gain"
        return None if saved is None else "the run began without it"

    def _records_graphs(self, stage: StagePlan) -> bool:
        if (wanted := self.config.model.cuda_graphs) != "auto":
            return wanted
        communicates = self.engine_config.sharding.is_partitioned or self.dims.sequence > 1
        runs_own_code = self.facts.has_own_loss or self.config.train.loss or not is_stock(self.builder.meta_model)
        if self.hardware.device != "cuda" or communicates or self.padded or runs_own_code:
            return False
        # Ranks reduce their gradients only after a replay, and so lose more than they gain unless the blocks are small.
        tokens = (stage.micro_batch or 1) * self.cost.seq_len
        return (
            self.dims.ranks == 1 or stage.flops_per_token * tokens / max(1, len(self.cost.blocks)) < _HOST_BOUND_FLOPS
        )

    def _training_items(self) -> Items | None:
        if self.inputs.train_data is None:
            self.builder.check_context(self.config.data.seq_len)
            return None
        if len(self.config.contexts) > 1:
            raise UserError("A seq_len in train.stages applies to data.sources, not to train_data")
        return self.items_of(self.inputs.train_data, "train_data")

    def items_of(self, dataset: Any, name: str) -> Items:
        """A user's dataset, to be checked against what the model takes."""
        model, keeps_columns = self.builder.meta_model, bool(self.config.train.loss) and name == "train_data"
        no_positions = None if takes_positions(model) else "the model's forward takes none"
        return Items(
            dataset, name, self.builder.vocabulary, context_of(model), no_positions, keeps_columns=keeps_columns
        )

    def _longest_row(self, seq_len: int) -> int:
        """A few of a dataset's items do not show the longest, but a `data.seq_len` that the user has written may."""
        if self.items is None or not self.items.indexable:
            return seq_len
        is_stated = "seq_len" in self.config.data.model_fields_set
        stated = min(seq_len, context_of(self.builder.meta_model) or seq_len) if is_stated else 0
        return max(stated, *map(len, self.items.spread))

    @property
    def export_dtype(self) -> torch.dtype:
        return DTYPES[self.config.checkpoint.export_precision or self.engine_config.precision]


def isolation_ahead_of_job(config: Config, tokenizer: Any, point: ResumePoint) -> bool:
    """What a `Planner` would choose, for a command that needs only the data. A config without a model isolates."""
    model, leak = config.model, None
    if point.plan.isolated is None and (model.pretrained or model.config or model.factory):
        with without_weights():
            meta_model = ModelBuilder(config, tokenizer, saved=point.saved_keys).meta_model
        leak = probe_miniature(meta_model, config).leak
    return choose_isolation(config.data, point.plan.isolated, leak)


@contextmanager
def _naming_stage(index: int) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In train.stages.{index - 1}, {error}" if index else str(error)) from None
