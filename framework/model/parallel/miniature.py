"""A shrunken copy of an architecture, with its heads, its experts and each of its kinds of block."""

import copy
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from accelerate import init_empty_weights
from torch import nn

from framework.config.schema import Lora
from framework.errors import first_line
from framework.model.building.lora import add_adapters
from framework.model.building.placement import stand_in_spread
from framework.model.structure import attention_of, fill, layer_sizes
from framework.seeds import seed_torch

T = TypeVar("T")

VOCABULARY = 128
_INNER_WIDTH = re.compile(r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner")
_LENGTHS = {"sliding_window": 5, "attention_chunk_size": 6, "floor_scale": 7}
"""These take effect only far into a row, unless they shrink too."""
_WIDTH_OF_A_HEAD = 16


def miniature(meta_model: Any, lora: Lora | None, *, seq_len: int, tensor: int, narrow: bool, seed: int) -> nn.Module:
    """It has random weights, the same on every rank. Not every family allows a `narrow` one, of another hidden size."""
    config = copy.deepcopy(meta_model.config)
    _shrink(config.get_text_config(), seq_len, tensor, narrow)
    if attention_of(meta_model) not in ("sdpa", "eager"):  # Flash attention has no fp32.
        config._attn_implementation = None
    seed_torch("miniature", seed)
    with init_empty_weights(include_buffers=False):
        model = type(meta_model)(config)
    model.tie_weights()
    _drop_repeated_blocks(model, getattr(config.get_text_config(), "layer_types", None) or [])
    for parameter in model.parameters():
        fill(parameter, torch.empty(parameter.shape, dtype=torch.float32))
    if lora:
        add_adapters(model, lora.model_copy(update={"targets": _adapted(meta_model, model)}), train_embeddings=False)
    # The model's own initialisation has zeros and small values, which would hide differences.
    for name, parameter in model.named_parameters():
        nn.init.normal_(parameter, *stand_in_spread(name, parameter.shape))
    return model.eval()


def try_in_miniature(
    work: Callable[[nn.Module], T],
    meta_model: Any,
    lora: Lora | None = None,
    *,
    seq_len: int,
    tensor: int = 1,
    seed: int = 0,
) -> T | str:
    """What `work` gives for a narrow miniature, or else for a wide one, or else why it fails for both."""
    for narrow in (True, False):
        try:
            return work(miniature(meta_model, lora, seq_len=seq_len, tensor=tensor, narrow=narrow, seed=seed))
        except Exception as error:  # noqa: BLE001 - A family's sizes may depend on each other in any way.
            obstacle = first_line(error)
    return obstacle


def _shrink(config: Any, seq_len: int, tensor: int, narrow: bool) -> None:
    for key, value in list(vars(config).items()):
        if type(value) is not int or value <= 0:
            continue
        if "vocab_size" in key:
            setattr(config, key, VOCABULARY)
        elif key.endswith("_token_id") and value >= VOCABULARY:
            setattr(config, key, VOCABULARY - 1)
        elif _INNER_WIDTH.fullmatch(key):
            setattr(config, key, min(value, 16 * tensor))
        elif key in _LENGTHS:
            setattr(config, key, _LENGTHS[key])
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        rope["original_max_position_embeddings"] = seq_len * 3 // 4
    if narrow and (heads := layer_sizes(config, "num_attention_heads")):
        config.hidden_size = min(config.hidden_size, math.lcm(*heads) * _WIDTH_OF_A_HEAD)


def _drop_repeated_blocks(model: nn.Module, layer_types: list[str]) -> None:
    """Keep two blocks, or as many as it takes to have one of each kind."""
    for blocks in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
        if len(blocks) == getattr(model.config.get_text_config(), "num_hidden_layers", None):  # type: ignore[operator, union-attr]
            kinds = [(layer_types[at : at + 1], [*dict(block.named_parameters())]) for at, block in enumerate(blocks)]
            del blocks[max(2, 1 + max(kinds.index(kind) for kind in kinds)) :]


def _adapted(meta_model: nn.Module, model: nn.Module) -> tuple[str, ...]:
    """The layers that have adapters, and that the smaller model has too."""
    kept = dict(model.named_modules())
    return tuple(name for name, module in meta_model.named_modules() if hasattr(module, "lora_A") and name in kept)
