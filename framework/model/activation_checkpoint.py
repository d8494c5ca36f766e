"""Recomputing each block's activations in the backward pass, to save memory."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers import PreTrainedModel

from framework.errors import UserError
from framework.model.structure import blocks_of

_aten = torch.ops.aten
_PLACE_OF_WEIGHT = {_aten.mm.default: 1, _aten.addmm.default: 2, _aten._scaled_mm.default: 1}
_ATTENTION = ("_scaled_dot_product_", "_flash_attention_forward", "_varlen_attn")


def checkpoint_activations(model: nn.Module, *, selective: bool = False) -> None:
    options: dict[str, Any] = {"use_reentrant": False}
    if selective:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _keep_what_is_small_and_slow)
    if isinstance(model, PreTrainedModel) and model.supports_gradient_checkpointing:
        model.activation_checkpointing_enable(options)
        return
    blocks = [block for _, block in blocks_of(model)]
    if not blocks:
        raise UserError("model.gradient_checkpointing needs a model whose layers are in an nn.ModuleList")
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, **options)


def _keep_what_is_small_and_slow(_context: Any, operator: Any, *arguments: Any, **_: Any) -> CheckpointPolicy:
    """Keep the results of attention and of the matmuls that do not widen. The rest is mostly the MLP's inside."""
    if operator in _PLACE_OF_WEIGHT:
        inputs, outputs = arguments[_PLACE_OF_WEIGHT[operator]].shape
        kept = outputs <= inputs
    else:
        kept = operator.__name__.startswith(_ATTENTION)
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE
