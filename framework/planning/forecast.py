"""Whether a run fits, how long it takes, what it sees and which layout suits it, from its config alone."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import psutil

from framework.config import Config
from framework.config.schema import ParallelConfig, Recomputation
from framework.data.schedule import rows_per_rank
from framework.distributed.parallel_dims import ParallelDims
from framework.engine.config import EngineConfig
from framework.engine.hardware import Hardware
from framework.model.building.architecture import states_vocabulary
from framework.model.compile import missing_compiler
from framework.model.cost import Cost
from framework.model.memory import Memory
from framework.model.parallel.plans import check_layout
from framework.model.tokenizer import build_tokenizer
from framework.plan import Plan
from framework.planning.data_budget import DataBudget, plan_data_budget
from framework.planning.preflight import checkpoint_bytes, held_on_host, node_bytes
from framework.planning.timing import Rates, step_seconds
from framework.planning.traffic import traffic_of
from framework.run.compatibility import check_resumable_config
from framework.run.resume_point import ResumePoint, find_resume_point
from framework.system import hub
from framework.system.errors import Failure, UserError
from framework.system.run_folder import RunFolder
from framework.training.milestones import saves_on_the_way
from framework.training.planner import Planner
from framework.training.start_checks import check_settings


def fsdp_layouts(meta_model: Any, hardware: Hardware, seq_len: int) -> Iterator[ParallelConfig]:
    """The layouts in powers of two that the model and the ranks allow. A copy or a stage fills whole nodes."""
    ranks, on_host = hardware.ranks, hardware.ranks_on_host
    sizes = [2**power for power in range(ranks.bit_length()) if ranks % 2**power == 0]

    def allows(**keys: int) -> bool:
        try:
            check_layout(meta_model, ParallelDims.of(ParallelConfig(fsdp=True, **keys), ranks))
        except UserError:
            return False
        return True

    tensors = [size for size in sizes if size <= on_host and allows(tensor=size)]
    rows = [(t, s) for t, s in product(tensors, sizes) if seq_len % s == 0 and allows(tensor=t, sequence=s)]
    experts = [size for size in sizes if allows(expert=size)]
    # A stage gathers its weights once a step, and so would gain nothing from copies.
    parts = [*((size, 1) for size in sizes), *((1, size) for size in sizes[1:])]
    for (tensor, sequence), expert, (replicate, pipeline) in product(rows, experts, parts):
        each = ranks // (replicate * pipeline)
        if each and (each == ranks or each % on_host == 0) and each % tensor == each % expert == 0:
            keys = {"replicate": replicate, "tensor": tensor, "expert": expert, "sequence": sequence}
            yield ParallelConfig(fsdp=True, pipeline=pipeline, **keys)


_PRESETS = (None, "zero1", "zero2", "zero3")
_OFFLOADING_PRESETS = ("zero2_offload", "zero3_offload")
_WORTH_A_CHANGE = 0.9
"""Another layout is proposed if its step is expected to take at most this share of the time."""
_FRAGMENTATION = 0.2
"""The share of the activations that a CPU's allocator holds beside them."""


@dataclass(frozen=True)
class Setting:
    """One way to lay the run out, and the bytes that each rank then needs."""

    deepspeed: str | None
    gradient_checkpointing: Recomputation
    """What the key comes to, which is never `auto`."""
    parallel: ParallelConfig
    engine: EngineConfig
    memory: Memory
    fits: bool
    host: int
    """The process itself, offloaded state, and the copy from which a checkpoint is written."""
    total: int
    """The peak on the device. On CPU that includes `host`."""
    traffic: int
    """The bytes that a rank sends in a step."""
    seconds: float
    """The time of a step."""

    @property
    def slowness(self) -> tuple[float, ...]:
        """A rule of thumb for DDP and ZeRO. Stage 1 sends no more than DDP does, so there the micro-batch decides."""
        sharding, stage = self.engine.sharding, self.engine.sharding.stage
        recomputed = 0.5 if self.gradient_checkpointing == "selective" else self.engine.saving.recomputed
        extra_work = sharding.offload_parameters, sharding.offload_optimizer, recomputed
        return *extra_work, max(stage, 1), -self.engine.micro_batch, stage


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    hardware: Hardware
    vocabulary_known: bool
    """If not, the counts of parameters are estimates too."""
    cost: Cost
    settings: list[Setting]
    configured: Setting
    fastest: Setting | None
    budget: DataBudget
    checkpoint_bytes: int
    export_bytes: int
    node_bytes: int
    """The host memory that a job script asks for on each node."""
    peak_flops: float
    mfu: float
    hours: float | None
    notes: list[str]


def forecast(config: Config, hardware: Hardware, mfu: float | None = None, network: float = 50e9) -> Forecast:
    """Without an `mfu` the time is estimated. `network` is the bytes a second that each rank has between nodes."""
    notes: list[str] = []
    point = _resume_point(config, notes)
    tokenizer = _ready_tokenizer(config, point, notes)
    planner = Planner.ahead_of_job(config, tokenizer, hardware, point)
    try:
        check_settings(config, point, planner.builder, planner.tokenizer)
    except UserError as error:
        notes.append(f"A job would refuse this config. {error}")
    budget, plan = plan_without_tokens(planner, tokenizer, notes)
    to_come = range(planner.first_stage, len(plan.stages))
    index = max(to_come, key=lambda at: (plan.stages[at].seq_len, plan.stages[at].global_batch_size))
    cost, precision = planner.costs[index], plan.precision
    if config.train.stages:
        shape = f"{plan.stages[index].global_batch_size:,} x {cost.seq_len:,}"
        notes.append(f"The memory is that of the stage with the longest rows, which has {shape} tokens.")
    if hardware.gpu and precision == "fp32":
        notes.append("The peak FLOP/s are those of half precision, so fp32 will take at least twice this time.")
    costs = {stage.seq_len: stage.flops_per_token for stage in plan.stages}
    flops = sum(stage.tokens * costs[stage.seq_len] for stage in budget.stages)
    sizer = _Sizer(planner, plan, index, psutil.Process().memory_info().rss, Rates.of(hardware, precision, network))
    configured = sizer.setting(config.train.deepspeed, config.model.gradient_checkpointing, config.parallel)
    recomputing = tuple(dict.fromkeys([config.model.gradient_checkpointing, "auto"]))
    rows = ParallelConfig(sequence=config.parallel.sequence)
    settings = sizer.possible(product(_alternatives(configured, hardware, sizer), recomputing, [rows]))
    settings += _proposals(sizer, configured, recomputing)
    settings = [each for at, each in enumerate(settings) if each not in settings[:at]]
    peak, stage = sizer.rates.flops * hardware.ranks, plan.stages[index]
    mfu = mfu or stage.global_batch_size * cost.seq_len * cost.flops_per_token / (configured.seconds * peak)
    exported = cost.trainable if config.model.lora and not config.model.lora.merge else cost.parameters
    return Forecast(
        plan,
        hardware,
        tokenizer is not None or not config.tokenizer.train,
        cost,
        settings,
        configured,
        _fastest(settings, configured),
        budget,
        checkpoint_bytes(config, cost, planner.engine_config),
        exported * planner.export_dtype.itemsize,
        node_bytes(planner, hardware.ranks_on_host, hardware.device),
        peak,
        mfu,
        flops / (mfu * peak) / 3600 or None,
        notes,
    )


def plan_without_tokens(planner: Planner, tokenizer: Any, notes: list[str]) -> tuple[DataBudget, Plan]:
    """The plan that a job would make, from an estimate of its data. `tokenizer` is None if it has yet to be trained."""
    hardware = planner.hardware
    budget, schedule = plan_data_budget(planner.config, tokenizer, planner.isolated, planner.point, notes)
    is_this_gpu = hardware.device == "cuda" and not hardware.gpu
    plan = planner.plan(schedule, lambda: missing_compiler("cuda") if is_this_gpu else None)
    return budget, plan


def _resume_point(config: Config, notes: list[str]) -> ResumePoint:
    """A plan may be for a config that differs from the run in its folder, or for a parent that is yet to be trained."""
    try:
        resume_point = find_resume_point(config)
        check_resumable_config(resume_point, config)
    except Failure as error:
        notes.append(f"This is the plan of a new run, because a job would not start as things are. {error}")
        return ResumePoint()
    hub.pin(resume_point.continued.manifest.hub if resume_point.continued else {})
    return resume_point


def _ready_tokenizer(config: Config, resume_point: ResumePoint, notes: list[str]) -> Any:
    """None if it has yet to be trained, or is out of reach."""
    try:
        return build_tokenizer(config, resume_point.model_folder or RunFolder(config.run.dir).model, may_train=False)
    except (Failure, OSError) as error:
        if training := config.tokenizer.train:
            notes.append(f"The tokenizer is not trained yet, and is taken to reach {training.vocab_size:,} tokens.")
        elif states_vocabulary(config.model):
            notes.append(f"The vocabulary is taken to be the model's own. {error}")
        else:
            raise UserError(f"{error}\nTo plan without the tokenizer, give model.config.vocab_size=N.") from None
        return None


def _alternatives(configured: Setting, hardware: Hardware, sizer: "_Sizer") -> list[str | None]:
    """The values of `train.deepspeed` to compare. The config's own takes the place of the preset that it is like."""
    presets = _PRESETS if hardware.device == "cpu" else _PRESETS + _OFFLOADING_PRESETS
    if configured.parallel.uses_fsdp:
        return list(presets)
    names = {
        each.engine.sharding: each.deepspeed
        for each in sizer.possible(product(presets, ["auto"], [configured.parallel]))
    }
    return list((names | {configured.engine.sharding: configured.deepspeed}).values())


def _proposals(sizer: "_Sizer", configured: Setting, recomputing: tuple[Any, ...]) -> list[Setting]:
    """The config's own layout if it is on FSDP2, and the best one with a pipeline and without."""
    own = sizer.possible(product([None], recomputing, [configured.parallel] if configured.parallel.uses_fsdp else []))
    if sizer.planner.hardware.ranks == 1:
        return own
    layouts = list(
        fsdp_layouts(sizer.planner.builder.meta_model, sizer.planner.hardware, sizer.plan.stages[sizer.stage].seq_len)
    )
    fitting = [each for each in sizer.possible(product([None], ["auto"], layouts)) if each.fits]
    for has_pipeline in (False, True):
        alike = (each for each in fitting if (each.parallel.pipeline > 1) == has_pipeline)
        best = min(alike, key=lambda setting: setting.seconds, default=None)
        if best and not any(best.engine == each.engine for each in own):
            own.append(best)
    return own


def _fastest(settings: list[Setting], configured: Setting) -> Setting | None:
    """The rules are rough, so a small gain is no reason to leave ZeRO, or the config's own layout on FSDP2."""
    fitting = [setting for setting in settings if setting.fits]
    on_zero = sorted((s for s in fitting if not s.parallel.uses_fsdp), key=lambda setting: setting.slowness)[:1]
    favourite = configured if configured.parallel.uses_fsdp else next(iter(on_zero), None)
    return min(
        on_zero + [setting for setting in fitting if setting.parallel.uses_fsdp],
        key=lambda setting: setting.seconds * (_WORTH_A_CHANGE if setting == favourite else 1),
        default=None,
    )


@dataclass(frozen=True)
class _Sizer:
    planner: Planner
    plan: Plan
    stage: int
    process: int
    """What Python and the libraries take, here as in a rank."""
    rates: Rates

    def possible(self, choices: Iterable[tuple[str | None, Any, ParallelConfig]]) -> list[Setting]:
        """Another layout may not go with the config's batch or its other keys."""
        settings = []
        for choice in choices:
            with suppress(UserError):
                settings.append(self.setting(*choice))
        return settings

    def setting(self, deepspeed: str | None, recompute: Recomputation, parallel: ParallelConfig) -> Setting:
        """What the trainer would choose with these keys changed, at the configured precision."""
        planner, hardware, config = self.planner, self.planner.hardware, self.planner.stages[self.stage]
        train = {"deepspeed": deepspeed, "precision": planner.engine_config.precision}
        changed = config.changed(train=train, model={"gradient_checkpointing": recompute}, parallel=dict(parallel))
        if conflict := changed.layout_conflict():
            raise UserError(conflict)
        engine, step = planner.fit(self.stage, self.plan, changed)
        for other in planner.stages[planner.first_stage :]:
            rows_per_rank(other, engine.dims)
        memory, cost = (
            step.of_step(engine.micro_batch, engine.saving),
            step.cost,
        )
        host, total = self.process + held_on_host(config, cost, engine), memory.total
        if hardware.device == "cpu":
            total += int(_FRAGMENTATION * memory.activations)
            between_steps = replace(memory, gradients=0, activations=0, workspace=0).total
            saves = saves_on_the_way(config, self.plan.total_steps)
            total = total + host if saves else max(total + self.process, between_steps + host)
        traffic = max(traffic_of(each.cost, engine).total for each in step.stages)
        seconds = step_seconds(step, engine, self.rates)
        share: Any = (
            "selective"
            if step.selective
            else {0.0: False, 1.0: True}.get(engine.saving.recomputed, engine.saving.recomputed)
        )
        fits = memory.total <= hardware.capacity
        return Setting(deepspeed, share, parallel, engine, memory, fits, host, total, traffic, seconds)
