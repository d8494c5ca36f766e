"""transformers' plans for tensor and expert parallelism, and what a layout needs of a model."""

import math
import re
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel
from transformers.distributed.parallel_utils import ALL_PARALLEL_STYLES
from transformers.distributed.tensor_parallel import ColwiseParallel, RowwiseParallel

from framework.distributed.parallel_dims import ParallelDims
from framework.model.building.lora import ADAPTER
from framework.model.kernels.scans import scans_of
from framework.model.structure import block_of, blocks_of, has_experts, layer_sizes, settings_named, takes_positions
from framework.system.errors import UserError

LAYERDROP = "under LayerDrop the ranks would skip different blocks. Use DDP or zero1, or a model without LayerDrop."
_EXPERT_STYLES = ("grouped_gemm", "ep_dispatch_experts")
_UNSUPPORTED_STYLES = ("packed_colwise", "packed_rowwise", "moe_tp_experts", "unit_colwise", "unit_rowwise")
"""Styles that give a rank several boxes of a weight, or put it on a mesh that FSDP2 cannot shard further."""


def tensor_plan(model: Any) -> dict[str, str]:
    """The style of each parameter and module in the blocks.

    An adapter follows its layer: the factor on the side that is split is split too.
    """
    rules = _with_mtp(model.tp_plan)
    for key, style in list(rules.items()):
        if isinstance(kind := ALL_PARALLEL_STYLES.get(style), ColwiseParallel | RowwiseParallel):
            factor = "lora_B" if isinstance(kind, ColwiseParallel) else "lora_A"
            rules |= {f"{key}.base_layer": style, f"{key}.{factor}.{ADAPTER}": style}
    plan, blocks = model._expand_parallel_plan(rules), dict(blocks_of(model))
    return {name: style for name, style in plan.items() if block_of(name, blocks) and f"{name}.base_layer" not in plan}


def expert_plan(model: Any) -> dict[str, str]:
    rules = {key: style for key, style in _with_mtp(model.ep_plan).items() if style in _EXPERT_STYLES}
    return model._expand_parallel_plan(rules)


def _with_mtp(plan: dict[str, str] | None) -> dict[str, str]:
    """A layer for multi-token prediction holds a block, which is split as the others are."""
    rules = dict(plan or {})
    return rules | {re.sub(r"^.*?layers\.\*", "mtp.layers.*.mtp_block", key): style for key, style in rules.items()}


def check_layout(meta_model: Any, dims: ParallelDims) -> None:
    """Refuse a layout that the model's shapes or plans rule out. `check_split` tries the others."""
    family = type(meta_model).__name__

    def refuse(key: str, cause: str) -> NoReturn:
        raise UserError(f"parallel.{key} is {str(getattr(dims, key)).lower()}, but {cause}")

    for name, parameter in meta_model.named_parameters() if dims.fsdp else ():
        if not parameter.ndim:
            refuse("fsdp", f"FSDP2 cannot shard {name}, which has no dimension. Give it the shape [1], or use ZeRO.")
    if (dims.fsdp or dims.sequence > 1) and has_layerdrop(meta_model):
        refuse("fsdp" if dims.fsdp else "sequence", LAYERDROP)
    for key in sorted(dims.splits.keys() - {"replicate"}):
        if not isinstance(meta_model, PreTrainedModel):
            refuse(key, "only a transformers model can be split that way. Set it to 1.")
    if dims.splits.keys() <= {"replicate"}:
        return
    if any(hasattr(module, "parameter_name") and hasattr(module, "lora_A") for module in meta_model.modules()):
        for key in sorted(dims.splits.keys() & {"tensor", "expert"}):
            refuse(key, "adapters on experts cannot be split. Set it to 1, or leave them out of model.lora.targets.")
    config, plan = meta_model.config.get_text_config(), tensor_plan(meta_model) if dims.tensor > 1 else {}
    heads = math.gcd(*layer_sizes(config, "num_attention_heads"))
    if dims.tensor > 1 and (not plan or set(plan.values()) & set(_UNSUPPORTED_STYLES)):
        refuse("tensor", f"transformers has no plan for the blocks of {family} that FSDP2 can shard. Set it to 1.")
    if splits_heads(plan):
        if (count := math.gcd(heads, *layer_sizes(config, "num_key_value_heads"))) % dims.tensor:
            refuse("tensor", f"{family} has {count} key-value heads, and each rank needs its own. Use a divisor.")
        heads //= dims.tensor
    if dims.sequence > 1 and not ((heads and takes_positions(meta_model)) or scans_of(meta_model)):
        refuse("sequence", f"{family} has no attention that takes positions, so its rows cannot be split. Set it to 1.")
    if heads % dims.sequence:
        where = " on each tensor-parallel rank" if splits_heads(plan) else ""
        refuse("sequence", f"{family} has {heads} attention heads{where}, which the ranks must share. Use a divisor.")
    if dims.expert > 1:
        if not (stacked := [name for name, style in expert_plan(meta_model).items() if style == "grouped_gemm"]):
            lacks = "transformers has no plan for the experts of" if has_experts(meta_model) else "there are none in"
            refuse("expert", f"{lacks} {family}. Set it to 1.")
        if (count := math.gcd(*(len(meta_model.get_parameter(name)) for name in stacked))) % dims.expert:
            refuse("expert", f"{family} has {count} experts, which the ranks must share evenly. Use a divisor.")


def has_layerdrop(model: nn.Module) -> bool:
    return bool(settings_named(model, ["layerdrop", "decoder_layerdrop"]))


def splits_heads(plan: dict[str, str]) -> bool:
    """Whether a rank has only some heads. Some plans gather the results of attention's split matrices instead."""
    return any(style == "colwise" and ("attn" in name or "attention" in name) for name, style in plan.items())
