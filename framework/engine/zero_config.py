"""DeepSpeed's JSON: finding it, and filling it in from the run's config."""

import copy
import logging
import math
import os
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from io import StringIO
from typing import Any, Self

from pydantic import ValidationError

from framework.config import Config
from framework.config.loading import read_mapping
from framework.config.presets import find_preset
from framework.config.train import OptimizerConfig, TrainConfig
from framework.config.values import Span
from framework.distributed.parallel_dims import ParallelDims, Sharding
from framework.engine.zero_options import options_in, put, screen
from framework.model.cost import Cost
from framework.optim.schedules import LossScale
from framework.system.errors import UserError, first_line

log = logging.getLogger(__name__)


_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_ALWAYS = {"warmup_min_lr": 0, "warmup_min_ratio": 0, "warmup_type": "linear", "last_batch_iteration": -1}
"""The scheduler's parameters that every schedule of ours has."""


def check_scheduler(name: str, block: Any, config: Config) -> str:
    """Refuse a `scheduler` block that contradicts the run's `schedule`, and return a line for the log."""
    parameters = (block.get("params") or {}) if isinstance(block, dict) else None
    if not isinstance(parameters, dict):
        raise UserError(f"{name}: scheduler must be a block with a type and params")
    stated = {key: value for key, value in parameters.items() if value not in ("auto", _ALWAYS.get(key, "auto"))}
    schedule, kind = config.schedule, block.get("type")
    if not stated:
        return f"{name}: its scheduler states no numbers, and gives way to the run's schedule, {schedule.name}"
    if kind not in tuple(_SCHEDULES):
        raise UserError(f"{name} sets the scheduler {kind}, which `schedule` does not have. Remove the block.")
    total = _steps(config.train.duration, None)
    ours = {
        "warmup_max_lr": ("optimizer.lr", config.optimizer.lr),
        "warmup_num_steps": ("schedule.warmup", _steps(schedule.warmup, total)),
        "total_num_steps": ("train.duration", total),
        "cos_min_ratio": ("schedule.min_lr_ratio", schedule.min_lr_ratio),
    }
    for key, value in stated.items():
        if key not in ours:
            reason = "our warmup is linear, from 0 on" if key in _ALWAYS else "`schedule` has nothing like it"
            raise UserError(f"{name} sets scheduler.params.{key} to {value}, but {reason}. Remove it.")
        if value != ours[key][1]:
            raise UserError(
                f"{name} sets scheduler.params.{key} to {value}, but {' is '.join(map(str, ours[key]))}. "
                'Make them agree, or write "auto".'
            )
    floor = {"WarmupDecayLR": 0.0}.get(kind, schedule.min_lr_ratio)
    if (schedule.name, schedule.min_lr_ratio) != (_SCHEDULES[kind], floor):
        same = f"schedule.name={_SCHEDULES[kind]}" + (" schedule.min_lr_ratio=0" if kind == "WarmupDecayLR" else "")
        raise UserError(
            f"{name} sets the scheduler {kind}, but the run's schedule is {schedule.name}, down to "
            f"{schedule.min_lr_ratio:g} of the peak. Set {same}, or remove the block."
        )
    return f"{name}: its scheduler agrees with the run's schedule, which sets the learning rate and warms up linearly"


def _steps(span: Span, total: int | str | None) -> int | str:
    """A span in steps, or else as it is written: only the data can tell how many steps other units are."""
    if span.unit == "%" and isinstance(total, int):
        return math.ceil(round(span.amount * total / 100, 9))
    return int(span.amount) if span.unit == "steps" else str(span)


@dataclass(frozen=True)
class ZeroConfig:
    """A DeepSpeed JSON, with only the options that have an effect here."""

    name: str
    """The JSON's origin, for messages."""
    tree: dict[str, Any]
    notes: tuple[str, ...] = ()
    """Lines for the log, on what it sets that has no effect here."""

    @classmethod
    def screened(cls, name: str, tree: dict[str, Any]) -> Self:
        kept, unused = screen(name, copy.deepcopy(tree))
        note = f"{name}: these options have no effect in this trainer: {', '.join(unused)}"
        return cls(name, kept, (note,) if unused else ())

    @classmethod
    def find(cls, config: TrainConfig, plugin: Any = None) -> Self | None:
        """The JSON of a user's DeepSpeed plugin, or else of `train.deepspeed`, or else of the launcher."""
        if plugin is not None:
            if config.deepspeed:
                raise UserError("train.deepspeed is set, and your Accelerator has a DeepSpeed plugin too: keep one")
            return cls.screened("Your Accelerator's DeepSpeed plugin", plugin.deepspeed_config)
        launched = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        launchers = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none") if launched else "none"
        if config.deepspeed or launchers != "none":
            path = find_preset(config.deepspeed or launchers, "ds_configs", ".json")
            if launched and config.deepspeed and path.name != os.path.basename(launchers):
                log.warning("train.deepspeed (%s) replaces the launcher's DeepSpeed settings", config.deepspeed)
            return cls.screened(path.name, read_mapping(path))
        return cls("The launcher's DeepSpeed config", _inline()) if launched else None

    def get(self, key: str, default: Any = None) -> Any:
        """The value at a dotted key. `auto` counts as not given."""
        node: Any = self.tree
        for part in key.split("."):
            node = node.get(part) if isinstance(node, dict) else None
        return default if node in (None, "auto") else node

    @property
    def precision(self) -> str | None:
        enabled = [name for name in ("bf16", "fp16") if self.get(f"{name}.enabled")]
        both_off = all(self.get(f"{name}.enabled") is False for name in ("bf16", "fp16"))
        return enabled[0] if enabled else "fp32" if both_off else None

    @property
    def loss_scale(self) -> LossScale:
        if fixed := self.get("fp16.loss_scale"):
            return LossScale(fixed, window=None)
        return LossScale(
            2.0 ** self.get("fp16.initial_scale_power", 16),
            self.get("fp16.loss_scale_window", 1000),
            self.get("fp16.min_loss_scale", 1.0),
            self.get("fp16.hysteresis", 1),
        )

    def micro_batch(self, rows_per_rank: int) -> int | None:
        accumulation = self.get("gradient_accumulation_steps")
        implied = rows_per_rank // accumulation if accumulation and rows_per_rank % accumulation == 0 else None
        return self.get("train_micro_batch_size_per_gpu", implied)

    def sharding(self, dims: ParallelDims, ranks_on_host: int) -> Sharding:
        ranks, stage = dims.ranks, self.get("zero_optimization.stage", 0)
        if stage not in range(4):
            raise UserError(f"{self.name}: zero_optimization.stage must be 0, 1, 2 or 3, not {stage!r}")
        offloads = []
        for part in ("offload_optimizer", "offload_param"):
            device = self.get(f"zero_optimization.{part}.device", "none")
            if device not in ("none", "cpu") or self.get(f"zero_optimization.{part}.ratio", 1) != 1:
                raise UserError(
                    f"{self.name}: {part} can only go entirely to the device 'cpu', where checkpoints reach it"
                )
            if device == "cpu" and stage < (3 if part == "offload_param" else 1):
                raise UserError(f"{self.name}: {part} has no effect at stage {stage}. Raise the stage, or remove it.")
            offloads.append(device == "cpu")
        secondary = self.tree.get("zero_optimization", {}).get("zero_hpz_partition_size", 1)
        secondary = ranks_on_host if secondary == "auto" else secondary
        if ranks % secondary:
            raise UserError(f"{self.name}: zero_hpz_partition_size is {secondary}, which does not divide {ranks} ranks")
        is_hierarchical = stage == 3 and 1 < secondary < ranks
        return Sharding(dims, stage, offloads[0], offloads[1], secondary if is_hierarchical else None)

    def filled(self, config: Config, precision: str, micro_batch: int, sharding: Sharding, cost: Cost) -> Self:
        """The JSON that DeepSpeed is given. A value that contradicts the run's config is an error."""
        batch = config.train.global_batch_size
        accumulation = batch // sharding.dims.dp_size // micro_batch
        layout = f"on {sharding.ranks} ranks in micro-batches of {micro_batch}"
        derived = f"train.global_batch_size {batch}, {layout}, makes it"
        tree = copy.deepcopy(self.tree)
        self._check_optimizer(tree.pop("optimizer", None), config.optimizer)
        notes = [check_scheduler(self.name, block, config)] if (block := tree.pop("scheduler", None)) else []
        for key, value, source in [
            ("train_batch_size", batch, "train.global_batch_size is"),
            ("train_micro_batch_size_per_gpu", micro_batch, "train.micro_batch_size is"),
            ("gradient_accumulation_steps", accumulation, derived),
            ("gradient_clipping", config.optimizer.max_grad_norm or 0.0, "optimizer.max_grad_norm is"),
            ("bf16.enabled", precision == "bf16", f"train.precision {precision} makes it"),
            ("fp16.enabled", precision == "fp16", f"train.precision {precision} makes it"),
        ]:
            self._agree(key, value, source)
            put(tree, key, value)
        bucket = max(cost.width**2, cost.bucket_parameters, 2**16)
        defaults = {
            "data_types.grad_accum_dtype": "fp32",
            "data_types.keep_in_fp32_modules": [],
            "communication_data_type": "fp32",
            "zero_optimization.reduce_bucket_size": bucket,
            "zero_optimization.allgather_bucket_size": 8 * bucket,
            "zero_optimization.stage3_prefetch_bucket_size": max(bucket, cost.largest_part),
            "zero_optimization.stage3_max_live_parameters": cost.live_parameters,
            "zero_optimization.stage3_param_persistence_threshold": 10 * cost.width,
        }
        forced = {
            "train_batch_size": batch * sharding.dims.sequence,  # DeepSpeed takes each part of a row for a row.
            "zero_force_ds_cpu_optimizer": False,  # Otherwise Accelerate swaps AdamW for Adam with L2 decay.
            "zero_optimization.zero_hpz_partition_size": sharding.secondary_ranks or 1,
            "bf16.check_grad_overflow": True,
            "fp16.loss_scale": 1,  # Fixed as far as DeepSpeed knows: the engine sets it before each step.
            "fp16.auto_cast": False,
        }
        for key, value in ({key: self.get(key, default) for key, default in defaults.items()} | forced).items():
            put(tree, key, value)
        return replace(self, tree=_without_auto(tree), notes=(*self.notes, *notes))

    def validate(self) -> None:
        """Have DeepSpeed check the filled JSON, before the job waits in a queue. Importing it takes seconds."""
        try:
            with redirect_stdout(StringIO()):
                from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError
        except ImportError:
            log.warning("%s is not checked in full, since DeepSpeed is not installed here", self.name)
            return
        try:  # The batch would be checked against the ranks of this process.
            DeepSpeedConfig({key: value for key, value in self.tree.items() if key != "train_batch_size"})
        except ValidationError as error:
            fault = error.errors()[0]
            leaf = ".".join(map(str, fault["loc"]))
            keys = [key for key, _ in options_in(self.name, self.tree, "") if key.endswith(f".{leaf}")]
            raise UserError(f"{self.name}: {' or '.join(keys) or leaf or error.title}: {fault['msg']}") from None
        except (DeepSpeedConfigError, AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{self.name}: DeepSpeed refuses it: {first_line(error)}") from None

    def _agree(self, key: str, value: Any, source: str) -> None:
        given = self.get(key, value)
        if (tuple(given) if isinstance(given, list) else given) != value:
            raise UserError(f'{self.name} sets {key} to {given}, but {source} {value}. Change one, or write "auto".')

    def _check_optimizer(self, block: dict[str, Any] | None, config: OptimizerConfig) -> None:
        if block is None:
            return
        kind = str(block.get("type"))
        if kind.lower() not in ("adam", "adamw", "fusedadam") or config.name != "adamw":
            raise UserError(
                f"{self.name} sets the optimizer {kind}, but optimizer.name is {config.name}. Remove the block."
            )
        for key in ("lr", "betas", "eps", "weight_decay"):
            self._agree(f"optimizer.params.{key}", getattr(config, key), f"optimizer.{key} is")
        self._agree("optimizer.params.adam_w_mode", True, "optimizer.name adamw makes it")


def _inline() -> dict[str, Any]:
    """The settings of an Accelerate YAML that names no JSON file."""
    tree: dict[str, Any] = {}
    for variable, key, kind, default in [
        ("DEEPSPEED_ZERO_STAGE", "zero_optimization.stage", int, "2"),
        ("DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "zero_optimization.offload_optimizer.device", str, "none"),
        ("DEEPSPEED_OFFLOAD_PARAM_DEVICE", "zero_optimization.offload_param.device", str, "none"),
        ("GRADIENT_ACCUMULATION_STEPS", "gradient_accumulation_steps", int, "none"),
        ("GRADIENT_CLIPPING", "gradient_clipping", float, "none"),
    ]:
        if (text := os.environ.get(f"ACCELERATE_{variable}", default)) not in ("none", "auto"):
            put(tree, key, kind(text))
    return tree


def _without_auto(tree: dict[str, Any]) -> dict[str, Any]:
    """Drop each `auto` that is still there, which leaves the choice to DeepSpeed."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in tree.items()
        if value != "auto"
    }
