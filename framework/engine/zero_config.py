"""DeepSpeed's JSON: finding it, screening its options, and filling it in from the run's config.

Every option of DeepSpeed is in one of the tables below. One that is not listed is refused.
"""

import copy
import logging
import math
import os
from collections.abc import Iterator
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
from framework.model.cost import Cost
from framework.optim.schedules import LossScale
from framework.system.errors import UserError, first_line, suggest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Refused:
    reason: str
    neutral: tuple[Any, ...] = (False,)
    """The values that leave the option off. A block is off if it is empty or its `enabled` is false or `auto`."""


def _under(block: str, names: str) -> set[str]:
    return {f"{block}.{name}" for name in names.split()}


def _zero(names: str) -> set[str]:
    return _under("zero_optimization", names)


def _stage3(names: str) -> set[str]:
    """DeepSpeed takes these with and without the prefix."""
    return _zero(names) | {f"zero_optimization.stage3_{name}" for name in names.split()}


FROM_THE_RUN = {
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
    "scheduler",
    *("bf16.enabled", "fp16.enabled", "optimizer.type", "zero_force_ds_cpu_optimizer", "zero_allow_untested_optimizer"),
    *_under("optimizer.params", "lr betas eps weight_decay adam_w_mode"),
    *_under("fp16", "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale"),
}
"""Options that the trainer fills in, or carries out itself."""

TESTED = {
    *("communication_data_type", "data_types.grad_accum_dtype", "bf16.immediate_grad_update", "disable_python_gc"),
    *_zero("stage contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce overlap_comm"),
    *_zero("allgather_partitions allgather_bucket_size round_robin_gradients parameter_alignment sub_group_size"),
    *_zero("zero_hpz_partition_size memory_efficient_linear enable_sanity_checks retain_gpu_grad_partition_until_step"),
    *_zero("cpu_offload cpu_offload_param cpu_offload_use_pin_memory"),
    *_zero("offload_optimizer.device offload_optimizer.ratio offload_param.device"),
    *_stage3("prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters"),
    *_stage3("max_reuse_distance use_all_reduce_for_fetch_params allgather_sequential"),
}
"""Options with which a run, its checkpoints and its resume equal those of one process."""

HARMLESS = {
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "log_level", "vocabulary_size"),
    *("timers", "flops_profiler", "comms_logger", "tensorboard", "wandb", "comet", "csv_monitor", "deterministic_mode"),
    *_zero("log_trace_cache_warnings offload_optimizer.pin_memory offload_param.pin_memory"),
}
"""Options that report, or choose among kinds of memory and kernel. DeepSpeed gets them as they are."""

UNUSED = {
    *("checkpoint", "aio", "activation_checkpointing", "dataloader_drop_last", "disable_allgather", "check_overflow"),
    *("seq_parallel_communication_data_type", "use_data_before_expert_parallelism", "bf16.check_grad_overflow"),
    *("fp16.auto_cast", "optimizer.legacy_fusion", "optimizer.params.torch_adam"),
    *_under("bf16", "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale"),
    *_zero("load_from_fp32_weights elastic_checkpoint pipeline_loading_checkpoint legacy_stage1 override_module_apply"),
    *_zero("save_muon_momentum_buffer_in_memory stage3_gather_fp16_weights_on_model_save ignore_unused_parameters"),
    *_stage3("gather_16bit_weights_on_model_save"),
    *_under("zero_optimization.offload_optimizer", "nvme_path buffer_count pipeline_read pipeline_write fast_init"),
    *_under("zero_optimization.offload_optimizer", "cpuadam_cores_perc"),
    *_under("zero_optimization.offload_param", "nvme_path buffer_count buffer_size max_in_cpu"),
}
"""Options for parts of DeepSpeed that the trainer does not call, such as its checkpoints, its loader and NVMe."""

_GROUPS = {
    "train.precision sets the precision": {
        *("amp", "torch_autocast", "bfloat16"),
        *_under("data_types", "param_dtype buffer_dtype keep_in_fp32_modules"),
    },
    "ZeRO is only data parallel here. For autotp_size, set parallel.tensor in place of train.deepspeed": {
        "tensor_parallel"
    },
    "ZeRO is only data parallel here. Set parallel.expert in place of train.deepspeed": {"expert_parallel"},
    "there is no pipeline parallelism": {"pipeline"},
    "checkpoints hold fp32 weights and moments": {
        *_under("bf16", "bf16_master_weights_and_grads bf16_optimizer_states"),
        "fp16.fp16_master_weights_and_grads",
    },
    "quantizing would make the result depend on the number of ranks": {
        *("quantization", "weight_quantization"),
        *_zero("zero_quantized_weights zero_quantized_gradients zero_quantized_nontrainable_weights"),
    },
    "its updates cannot be resumed exactly": _zero("zenflow reflow offload_optimizer.super_offload"),
    "model.compile does the compiling": {"compile"},
    "the trainer decides what is gathered together": _zero("leaf_module") | _stage3("module_granularity_threshold"),
    "the run's `data` decides the batches": {"data_efficiency", "curriculum_learning"},
    "the trainer's loss scale does not have it": {"fp16.consecutive_hysteresis"},
    "ZeRO does not scale gradients before it reduces them": {"prescale_gradients"},
    "the trainer's AdamW does not have it": {"optimizer.params.amsgrad"},
    "the trainer runs its own steps": {"hybrid_engine", "autotuning", "elasticity"},
    "the trainer writes its own checkpoints": {"datastates_ckpt", "nebula"},
    "DeepSpeed has removed it": {
        *("compression_training", "quantize_training", "sparse_gradients", "eigenvalue", "sparse_attention"),
        *("graph_harvesting", "progressive_layer_drop"),
        *_zero("mics_shard_size mics_hierarchical_params_gather zeropp_loco_param"),
    },
}
REFUSED = {key: Refused(reason) for reason, keys in _GROUPS.items() for key in keys} | {
    "sequence_parallel_size": Refused("parallel.sequence splits the rows", (1,)),
    "gradient_predivide_factor": Refused("ZeRO does not scale gradients before it reduces them", (1,)),
    "gradient_allreduce_op": Refused("the loss is scaled for a mean over the ranks", ("mean",)),
    "managed_gradient_accumulation": Refused("the trainer relies on DeepSpeed's accumulation", (True,)),
    "optimizer.params.bias_correction": Refused("the trainer's AdamW always corrects its bias", (True,)),
    "zero_optimization.compute_grad_norm": Refused("the trainer clips by that norm, and logs it", (True,)),
}
_OFF_BLOCKS: tuple[dict[str, Any], ...] = ({}, {"deepcompile": False}, {"autotp_size": 0}, {"autotp_size": 1})
_KNOWN = FROM_THE_RUN | TESTED | HARMLESS | UNUSED | REFUSED.keys()
_BLOCKS = {key[:at] for key in _KNOWN for at, character in enumerate(key) if character == "."}
_WHOLE_NUMBERS = {
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("fp16.loss_scale_window", "zero_optimization.zero_hpz_partition_size"),
}
_NUMBERS = _under("fp16", "loss_scale initial_scale_power hysteresis min_loss_scale")
# The older spellings, and the block that each stands for.
_OLD_OFFLOADS = {"cpu_offload": "offload_optimizer", "cpu_offload_param": "offload_param"}


def screen(name: str, tree: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The options that have an effect, in today's spelling, and the names of those that have none."""
    kept: dict[str, Any] = {}
    unused = []
    if "bfloat16" in tree and "bf16" not in tree:  # The older spelling.
        tree = {"bf16" if key == "bfloat16" else key: value for key, value in tree.items()}
    for key, value in _options(name, tree, ""):
        if key in REFUSED:
            _refuse_unless_off(name, key, value)
        elif key in UNUSED:
            unused += [key] if value not in (None, False, "auto") else []
        elif value is not None:
            _check_number(name, key, value)
            put(kept, key, value)
    zero = kept.get("zero_optimization", {})
    pinned = zero.pop("cpu_offload_use_pin_memory", None)
    for old, new in _OLD_OFFLOADS.items():
        if zero.pop(old, False):
            if zero.setdefault(new, {}).setdefault("device", "cpu") != "cpu":
                raise UserError(f"{name} sets zero_optimization.{old}, but {new} has another device. Keep one.")
            zero[new] |= {} if pinned is None else {"pin_memory": pinned}
    for key in [key for key in zero if f"zero_optimization.stage3_{key}" in _KNOWN]:
        zero[f"stage3_{key}"] = zero.pop(key)
    return kept, unused


def put(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    for part in parents:
        tree = tree.setdefault(part, {})
    tree[leaf] = value


def _options(name: str, block: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Each option under its dotted key. JSON has no comments, so people write them as keys."""
    for part, value in block.items():
        key = f"{prefix}{part}"
        if key in _BLOCKS and isinstance(value, dict):
            yield from _options(name, value, f"{key}.")
        elif key in _BLOCKS and value is not None:
            raise UserError(f"{name}: {key} must be a block in braces, not {value!r:.40}")
        elif key in _KNOWN and "." not in str(part):
            yield key, value
        elif key not in _BLOCKS and not str(part).lower().startswith(("_", "#", "//", "comment")):
            siblings = {other.removeprefix(prefix).partition(".")[0] for other in _KNOWN if other.startswith(prefix)}
            advice = suggest(str(part), siblings, "Remove it.")
            raise UserError(f"{name}: {key} is not an option of DeepSpeed. {advice}")


def _refuse_unless_off(name: str, key: str, value: Any) -> None:
    rule = REFUSED[key]
    if isinstance(value, dict):
        if value.get("enabled") in (False, "auto") or value in _OFF_BLOCKS:
            return
        key = ", ".join(f"{key}.{part}" for part in value) if key == "compile" else key
    elif value in (None, "auto", [], *rule.neutral):
        return
    raise UserError(f"{name} sets {key}, but {rule.reason}. Remove it.")


def _check_number(name: str, key: str, value: Any) -> None:
    """Check the numbers that the trainer computes with before DeepSpeed sees them."""
    if key in _WHOLE_NUMBERS and value != "auto" and not (type(value) is int and value > 0):
        raise UserError(f"{name}: {key} must be a whole number above 0, not {value!r:.40}")
    if key in _NUMBERS and value != "auto" and not (type(value) in (int, float) and 0 <= value <= 2**64):
        raise UserError(f"{name}: {key} must be a number from 0 on, not {value!r:.40}")
    if key == "fp16.initial_scale_power" and value != "auto" and value > 64:
        raise UserError(f"{name}: {key} is past the limit of 64")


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
            keys = [key for key, _ in _options(self.name, self.tree, "") if key.endswith(f".{leaf}")]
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
