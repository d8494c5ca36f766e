"""Whether a run fits, how long it takes and what it sees, from its config alone."""

from dataclasses import dataclass, replace
from typing import Any

import psutil

from framework.config import Config
from framework.engine.devices import DTYPES
from framework.engine.layout import expects_chunked_loss, rows_per_rank, stated_micro_batch
from framework.engine.zero_config import ZeroConfig
from framework.errors import Failure, UserError
from framework.folder import RunFolder
from framework.model.architecture import states_vocabulary
from framework.model.blueprint import Blueprint
from framework.model.cost import Cost, Memory, Sharding
from framework.model.structure import without_weights
from framework.model.tokenizer import build_tokenizer, stand_in_tokenizer
from framework.tools.diet import Diet, plan_diet
from framework.tools.hardware import Hardware

_PRESETS = (None, "zero1", "zero2", "zero3")
_OFFLOADING_PRESETS = ("zero2_offload", "zero3_offload")


@dataclass(frozen=True)
class Setting:
    """One way to lay the run out, and the bytes that each rank then needs."""

    deepspeed: str | None
    gradient_checkpointing: bool
    micro_batch_size: int
    sharding: Sharding
    memory: Memory
    host: int
    """The process itself, offloaded state, and the copy from which a checkpoint is written."""
    total: int
    """The peak on the device. On CPU that includes `host`."""
    fits: bool

    @property
    def slowness(self) -> tuple[int, ...]:
        """A rule of thumb. Stage 1 sends no more than DDP does, so there the larger micro-batch decides."""
        sharding, stage = self.sharding, self.sharding.stage
        extra_work = sharding.offload_parameters, sharding.offload_optimizer, self.gradient_checkpointing
        return *extra_work, max(stage, 1), -self.micro_batch_size, stage


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    precision: str
    vocabulary_known: bool
    """If not, the counts of parameters are estimates too."""
    parameters: int
    trainable: int
    flops_per_token: int
    settings: list[Setting]
    configured: Setting
    fastest: Setting | None
    diet: Diet
    checkpoint_bytes: int
    export_bytes: int
    peak_flops: float
    mfu: float
    hours: float | None
    notes: list[str]


def make_plan(config: Config, hardware: Hardware, mfu: float) -> Plan:
    notes: list[str] = []
    rows_per_rank(config, hardware.ranks)
    tokenizer = _ready_tokenizer(config, notes)
    with without_weights():
        blueprint = Blueprint(config, stand_in_tokenizer(config) if tokenizer is None else tokenizer)
    blueprint.check_context(config.data.seq_len)
    cost = Cost.of(blueprint.skeleton, config.data.seq_len, config, hardware.device)
    zero = ZeroConfig.find(config.train)
    precision = config.train.precision
    if precision == "auto":
        precision = (zero and zero.precision) or hardware.precision  # type: ignore[assignment]
    if hardware.gpu and precision == "fp32":
        notes.append("The peak rate is that of half precision, so fp32 will take at least twice as long as is said.")
    diet = plan_diet(config, tokenizer, notes)
    chunked = expects_chunked_loss(config, blueprint.skeleton)
    sizer = _Sizer(config, hardware, cost, precision != "fp32", chunked, diet.steps, psutil.Process().memory_info().rss)

    configured = sizer.setting(config.train.deepspeed, config.model.gradient_checkpointing)
    settings = [
        sizer.setting(name, recompute)
        for name in _alternatives(configured, hardware, sizer)
        for recompute in (False, True)
    ]
    if zero:  # The trainer's own check that the file and the config agree.
        zero.filled(config, precision, configured.micro_batch_size, configured.sharding, cost)
    peak = hardware.peak_flops(precision)
    exported = cost.trainable if config.model.lora and not config.model.lora.merge else cost.parameters
    return Plan(
        hardware,
        precision,
        tokenizer is not None or not config.tokenizer.train,
        cost.parameters,
        cost.trainable,
        cost.flops_per_token,
        settings,
        configured,
        min((setting for setting in settings if setting.fits), key=lambda setting: setting.slowness, default=None),
        diet,
        sizer.checkpoint_bytes(configured.sharding),
        exported * DTYPES[config.checkpoint.export_precision or precision].itemsize,
        peak,
        mfu,
        diet.tokens * cost.flops_per_token / (mfu * peak) / 3600 if diet.tokens and cost.flops_per_token else None,
        notes,
    )


def _ready_tokenizer(config: Config, notes: list[str]) -> Any:
    """None if it has yet to be trained, or is out of reach."""
    try:
        return build_tokenizer(config, RunFolder(config.run.dir).model, may_train=False)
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
    presets = _PRESETS + _OFFLOADING_PRESETS * (hardware.device != "cpu")
    names = {sizer.setting(name, False).sharding: name for name in presets}
    return list((names | {configured.sharding: configured.deepspeed}).values())


@dataclass(frozen=True)
class _Sizer:
    config: Config
    hardware: Hardware
    cost: Cost
    half: bool
    chunked: bool
    steps: int | None
    process: int
    """What Python and the libraries take, here as in a rank."""

    def setting(self, deepspeed: str | None, recompute: bool) -> Setting:
        """With the micro-batch that the trainer would take."""
        train, hardware, cost = self.config.train, self.hardware, self.cost
        zero = ZeroConfig.find(train.model_copy(update={"deepspeed": deepspeed}))
        sharding = zero.sharding(hardware.ranks, hardware.ranks_on_host) if zero else Sharding(hardware.ranks)
        rows = rows_per_rank(self.config, hardware.ranks)
        choices = {"half": self.half, "recompute": recompute, "chunked": self.chunked}
        fitting = cost.micro_batches(rows, hardware.capacity, sharding, **choices)
        micro_batch = stated_micro_batch(self.config, zero, rows) or max(fitting, default=1)
        memory = cost.memory(sharding, micro_batch=micro_batch, **choices)
        copy = self.checkpoint_bytes(sharding) // hardware.ranks * self.config.checkpoint.background
        host = self.process + cost.offloaded(sharding, half=self.half) + copy
        total = memory.total
        if hardware.device == "cpu":
            between_steps = replace(memory, gradients=0, activations=0, workspace=0).total
            total = total + host if self._saves_on_the_way else max(total + self.process, between_steps + host)
        return Setting(deepspeed, recompute, micro_batch, sharding, memory, host, total, micro_batch in fitting)

    def checkpoint_bytes(self, sharding: Sharding) -> int:
        cost = self.cost
        frozen = 0 if self.config.model.lora else cost.parameters - cost.trainable
        return 4 * (cost.trainable + cost.moments) + (2 if self.half and sharding.stage else 4) * frozen

    @property
    def _saves_on_the_way(self) -> bool:
        """The copy is kept from the first save on."""
        saving = self.config.checkpoint
        if saving.milestones or saving.export_every or self.config.stability.rollback:
            return True
        every = saving.every
        return every is not None and (every.unit != "steps" or self.steps is None or every.amount < self.steps)
