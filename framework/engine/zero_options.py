"""Every option of DeepSpeed's JSON, by what becomes of it here. One that no table lists is refused."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from framework.system.errors import UserError, suggest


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
    for key, value in options_in(name, tree, ""):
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


def options_in(name: str, block: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Each option under its dotted key. JSON has no comments, so people write them as keys."""
    for part, value in block.items():
        key = f"{prefix}{part}"
        if key in _BLOCKS and isinstance(value, dict):
            yield from options_in(name, value, f"{key}.")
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
