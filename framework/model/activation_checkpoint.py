"""Recomputing each block's activations in the backward pass, to save memory."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from framework.errors import UserError
from framework.model.structure import blocks_of


def checkpoint_activations(model: nn.Module) -> None:
    if isinstance(model, PreTrainedModel) and model.supports_gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
        return
    blocks = [block for _, block in blocks_of(model)]
    if not blocks:
        raise UserError("model.gradient_checkpointing needs a model whose layers are in an nn.ModuleList")
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
