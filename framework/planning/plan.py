"""Whether a run fits, how long it takes and what it sees, from its config alone."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import psutil

from framework.checkpoint.compatibility import check_config
from framework.checkpoint.resume_point import ResumePoint, find_resume_point
from framework.config import Config
from framework.data.isolation import choose_isolation
from framework.engine.config import EngineConfig
from framework.engine.hardware import Hardware
from framework.errors import Failure, UserError
from framework.model.building.architecture import states_vocabulary
from framework.model.cost import Cost
from framework.model.structure import without_weights
from framework.model.tokenizer import build_tokenizer, stand_in_tokenizer
from framework.planning.data_budget import DataBudget, plan_data_budget
from framework.storage.run_folder import RunFolder
from framework.training.milestones import saves_on_the_way
from framework.training.spec import RunSpec

_PRESETS = (None, "zero1", "zero2", "zero3")
_OFFLOADING_PRESETS = ("zero2_offload", "zero3_offload")


@dataclass(frozen=True)
class Setting:
    """One way to lay the run out, and the bytes that each rank then needs."""

    deepspeed: str | None
    gradient_checkpointing: bool | str
    engine: EngineConfig
    host: int
    """The process itself, offloaded state, and the copy from which a checkpoint is written."""
    total: int
    """The peak on the device. On CPU that includes `host`."""

    @property
    def slowness(self) -> tuple[int, ...]:
        """A rule of thumb. Stage 1 sends no more than DDP does, so there the larger micro-batch decides."""
        sharding, stage = self.engine.sharding, self.engine.sharding.stage
        recomputed = (False, "selective", True).index(self.gradient_checkpointing)
        extra_work = sharding.offload_parameters, sharding.offload_optimizer, recomputed
        return *extra_work, max(stage, 1), -self.engine.micro_batch, stage


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    precision: str
    vocabulary_known: bool
    """If not, the counts of parameters are estimates too."""
    cost: Cost
    settings: list[Setting]
    configured: Setting
    fastest: Setting | None
    budget: DataBudget
    checkpoint_bytes: int
    export_bytes: int
    peak_flops: float
    mfu: float
    hours: float | None
    notes: list[str]


def make_plan(config: Config, hardware: Hardware, mfu: float) -> Plan:
    notes: list[str] = []
    resume_point = _resume_point(config, notes)
    config = resume_point.as_begun(config)
    tokenizer = _ready_tokenizer(config, resume_point, notes)
    with without_weights():
        sized = stand_in_tokenizer(config) if tokenizer is None else tokenizer
        spec = RunSpec.of(config, resume_point, hardware, lambda _: sized)
    cost, precision = spec.cost, spec.engine.precision
    if hardware.gpu and precision == "fp32":
        notes.append("The peak FLOP/s are those of half precision, so fp32 will take at least twice this time.")
    budget = plan_data_budget(config, tokenizer, choose_isolation(config.data, resume_point.state.isolated), notes)
    sizer = _Sizer(spec, hardware, budget.steps, psutil.Process().memory_info().rss)
    configured = sizer.setting(config.train.deepspeed, config.model.gradient_checkpointing)
    alternatives = product(
        _alternatives(configured, hardware, sizer), (False, config.model.gradient_checkpointing or True)
    )
    settings = [sizer.setting(deepspeed, recompute) for deepspeed, recompute in alternatives]
    peak = hardware.peak_flops(precision)
    exported = cost.trainable if config.model.lora and not config.model.lora.merge else cost.parameters
    return Plan(
        hardware,
        precision,
        tokenizer is not None or not config.tokenizer.train,
        cost,
        settings,
        configured,
        min((s for s in settings if s.engine.fits), key=lambda setting: setting.slowness, default=None),
        budget,
        sizer.checkpoint_bytes(spec.engine),
        exported * spec.export_dtype.itemsize,
        peak,
        mfu,
        budget.tokens * cost.flops_per_token / (mfu * peak) / 3600 if budget.tokens and cost.flops_per_token else None,
        notes,
    )


def _resume_point(config: Config, notes: list[str]) -> ResumePoint:
    """A plan may be for a config that differs from the run in its folder, or for a parent that is yet to be trained."""
    try:
        resume_point = find_resume_point(config)
        check_config(resume_point, config)
    except Failure as error:
        notes.append(f"This is the plan of a new run, because a job would not start as things are. {error}")
        return ResumePoint()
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
    names = {sizer.setting(name, False).engine.sharding: name for name in presets}
    return list((names | {configured.engine.sharding: configured.deepspeed}).values())


@dataclass(frozen=True)
class _Sizer:
    spec: RunSpec
    hardware: Hardware
    steps: int | None
    process: int
    """What Python and the libraries take, here as in a rank."""

    def setting(self, deepspeed: str | None, recompute: bool | str) -> Setting:
        """What the trainer would choose with these two keys changed, at the configured precision."""
        spec, hardware, config = self.spec, self.hardware, self.spec.config
        train = config.train.model_copy(update={"deepspeed": deepspeed, "precision": spec.engine.precision})
        model = config.model.model_copy(update={"gradient_checkpointing": recompute})
        changed = config.model_copy(update={"train": train, "model": model})
        engine = EngineConfig.choose(changed, hardware, spec.batches, spec.cost, spec.resume_point.state.micro_batch)
        copy = self.checkpoint_bytes(engine) // hardware.ranks if config.checkpoint.background else 0
        host = self.process + spec.cost.offloaded(engine.sharding, half=engine.precision != "fp32") + copy
        total = engine.memory.total
        if hardware.device == "cpu":
            between_steps = replace(engine.memory, gradients=0, activations=0, workspace=0).total
            total = (
                total + host
                if saves_on_the_way(config, self.steps)
                else max(total + self.process, between_steps + host)
            )
        return Setting(deepspeed, recompute, engine, host, total)

    def checkpoint_bytes(self, engine: EngineConfig) -> int:
        cost = self.spec.cost
        frozen = 0 if self.spec.config.model.lora else cost.parameters - cost.trainable
        each = engine.dtype.itemsize if engine.sharding.is_partitioned else 4
        return 4 * (cost.trainable + cost.moments) + each * frozen
