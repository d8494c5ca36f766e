"""Recomputing a model's blocks in the backward pass, for `model.gradient_checkpointing`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers import PreTrainedModel

from framework.model.structure import blocks_of, own_blocks
from framework.system.errors import UserError

_aten = torch.ops.aten
_PLACE_OF_WEIGHT = {_aten.mm.default: 1, _aten.addmm.default: 2, _aten._scaled_mm.default: 1}
_ATTENTION = ("_scaled_dot_product_", "_flash_attention_forward", "_varlen_attn")


def is_among_recomputed(block: str, share: float) -> bool:
    """Whether a block, by its name, is among this share of its list. They are spread evenly, from the first on."""
    number = int(last) if (last := block.rpartition(".")[2]).isdigit() else 0
    return math.ceil((number + 1) * share - 1e-9) > math.ceil(number * share - 1e-9)


def recompute_share(model: nn.Module, share: float) -> None:
    """Choose the blocks that use the checkpoint which `checkpoint_activations` has given them."""
    chosen = dict.fromkeys(model.modules(), share > 0)  # An older family has one switch, in its decoder.
    for name, block in blocks_of(model):
        chosen |= dict.fromkeys(block.modules(), is_among_recomputed(name, share))
    for module in chosen:
        if hasattr(module, "_gradient_checkpointing_func"):
            module.gradient_checkpointing = chosen[module]  # type: ignore[assignment]


def checkpoint_activations(model: nn.Module, *, selective: bool = False) -> None:
    options: dict[str, Any] = {"use_reentrant": False}
    if selective:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _keep_what_is_small_and_slow)
    if isinstance(model, PreTrainedModel) and model.supports_gradient_checkpointing:
        model.activation_checkpointing_enable(options)
        return
    blocks: list[Any] = own_blocks(model)
    if not blocks:
        raise UserError("model.gradient_checkpointing needs a model whose layers are in an nn.ModuleList")
    for block in blocks:  # As transformers' own blocks have it.
        block.gradient_checkpointing, block._gradient_checkpointing_func = True, partial(checkpoint, **options)
        block.forward = partial(_checkpointed, block, block.forward)


def _checkpointed(block: Any, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    if not block.gradient_checkpointing:
        return forward(*arguments, **named)
    return block._gradient_checkpointing_func(partial(forward, **named), *arguments)


def is_recomputed(block: nn.Module) -> bool:
    return hasattr(block, "_gradient_checkpointing_func") and bool(block.gradient_checkpointing)


@contextmanager
def recomputing_with(block: Any, call: Callable[..., Any]) -> Iterator[None]:
    """Within this, the block's checkpoint runs `call(forward, *arguments)`, in both passes.

    A selective checkpoint is left as it is. It keeps single operators' results, which compiled code would overwrite.
    """
    own = block._gradient_checkpointing_func
    if "context_fn" not in getattr(own, "keywords", {}):
        block._gradient_checkpointing_func = lambda forward, *arguments: own(partial(call, forward), *arguments)
    try:
        yield
    finally:
        block._gradient_checkpointing_func = own


def _keep_what_is_small_and_slow(_context: Any, operator: Any, *arguments: Any, **_: Any) -> CheckpointPolicy:
    """Keep the results of attention and of the matmuls that do not widen. The rest is mostly the MLP's inside."""
    if operator in _PLACE_OF_WEIGHT:
        inputs, outputs = arguments[_PLACE_OF_WEIGHT[operator]].shape
        kept = outputs <= inputs
    else:
        kept = operator.__name__.startswith(_ATTENTION)
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE
