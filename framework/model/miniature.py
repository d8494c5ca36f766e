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
from framework.model.building.lora import add_adapters
from framework.model.building.overrides import override
from framework.model.building.placement import placeholder_spread
from framework.model.mtp import add_mtp, mtp_of
from framework.model.structure import attention_of, fill, layer_sizes
from framework.system.errors import first_line, is_out_of_memory
from framework.system.seeds import seed_torch

T = TypeVar("T")

VOCABULARY = 128
_INNER_WIDTH = re.compile(r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner")
_LENGTHS = {"sliding_window": 5, "attention_chunk_size": 6, "floor_scale": 7}
"""Lengths that take effect only far into a row, unless they shrink too."""
_WIDTH_OF_A_HEAD = 16


def miniature(
    meta_model: Any,
    lora: Lora | None,
    *,
    seq_len: int,
    tensor: int,
    narrow: bool,
    seed: int,
    loadable: bool = False,
    depth: int = 0,
) -> nn.Module:
    """A small model of the same architecture, with random weights that are the same on every rank.

    A `narrow` one has another hidden size, and the config of a `loadable` one says how few blocks it has. Not every
    family allows those. It has at least `depth` blocks, if the model does.
    """
    config = copy.deepcopy(meta_model.config)
    if loadable:
        config = _with_fewer_blocks(config, meta_model)
    _shrink(config.get_text_config(), seq_len, tensor, narrow)
    if attention_of(meta_model) not in ("sdpa", "eager"):  # Flash attention has no fp32.
        config._attn_implementation = None
    seed_torch("miniature", seed)
    with init_empty_weights(include_buffers=False):
        model = type(meta_model)(config)
    model.tie_weights()
    for blocks in () if loadable else _lists_of_blocks(model):
        del blocks[max(depth, _blocks_needed(blocks, model)) :]
    if mtp_of(meta_model):
        add_mtp(model)
    for parameter in model.parameters():
        fill(parameter, torch.empty(parameter.shape, dtype=torch.float32))
    if lora:
        add_adapters(model, lora, train_embeddings=False, is_whole=False)
    draw_placeholders(model)
    return model.eval()


def draw_placeholders(model: nn.Module, *, trained_only: bool = False) -> None:
    """Draw weights that all have an effect. A model's own zeros and small values would hide differences."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or not trained_only:
            nn.init.normal_(parameter, *placeholder_spread(name, parameter.shape))


def try_in_miniature(
    work: Callable[[nn.Module], T],
    meta_model: Any,
    lora: Lora | None = None,
    *,
    seq_len: int,
    tensor: int = 1,
    seed: int = 0,
    depth: int = 0,
) -> T | str:
    """What `work` gives for a narrow miniature, or else for a wide one, or else why it fails for both."""
    for narrow in (True, False):
        try:
            return work(
                miniature(meta_model, lora, seq_len=seq_len, tensor=tensor, narrow=narrow, seed=seed, depth=depth)
            )
        except Exception as error:
            if is_out_of_memory(error):  # What a run learns must not depend on the machine.
                raise
            reason = first_line(error)
    return reason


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


def _lists_of_blocks(model: Any) -> list[nn.ModuleList]:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    return [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == depth]


def _blocks_needed(blocks: nn.ModuleList, model: Any) -> int:
    """Two blocks, or as many as it takes to have one of each kind."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or []
    kinds = [(layer_types[at : at + 1], [*dict(block.named_parameters())]) for at, block in enumerate(blocks)]
    return max(2, 1 + max(kinds.index(kind) for kind in kinds))


def _with_fewer_blocks(config: Any, meta_model: Any) -> Any:
    for part in (getattr(config, name, None) for name in config.sub_configs):
        if part is not None and part is not config.get_text_config():  # A tower, which text does not reach.
            vars(part).update({key: 1 for key in ("num_hidden_layers", "depth", "num_blocks") if key in vars(part)})
    lists = _lists_of_blocks(meta_model)
    if (depth := max((_blocks_needed(blocks, meta_model) for blocks in lists), default=0)) >= max(
        map(len, lists), default=0
    ):
        return config
    return override(config, config.to_dict(), {"num_hidden_layers": depth})
