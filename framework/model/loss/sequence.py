"""Sequence parallelism, as in DeepSpeed-Ulysses: a rank has a part of each row, and attends for a part of the heads.

Whatever looks along a row is given the whole row: attention, its mask, the choice of RoPE's frequencies, and the
scans and convolutions of hybrids. A model that looks along it in another way is found out at the start.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed._functional_collectives import all_to_all_single
from transformers import masking_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from framework.model.kernels.base import ForwardContext, registered
from framework.model.kernels.scans import SCANS, plain_scan, scans_of
from framework.system.patching import replaced


@contextmanager
def sequence_parallel(model: Any, context: ForwardContext, group: ProcessGroup) -> Iterator[None]:
    find_attention, ranks, rank = ALL_ATTENTION_FUNCTIONS.get_interface, group.size(), group.rank()

    def find_exchanging_attention(name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        attend = find_attention(name, default)
        return partial(_attend_by_heads, attend, group, ranks, rank) if context.is_split else attend

    with ExitStack() as stack:
        stack.enter_context(replaced(ALL_ATTENTION_FUNCTIONS, "get_interface", find_exchanging_attention))
        stack.enter_context(_masks_of_whole_rows(context))
        for family, name in scans_of(model):
            names = tuple(inspect.signature(plain_scan(family, name)).parameters)
            scan = partial(_scan_by_heads, getattr(family, name), names, SCANS[name].axes, context, group, ranks, rank)
            stack.enter_context(replaced(family, name, scan))
        for module in model.modules():
            if getattr(module, "rope_type", None) in ("longrope", "dynamic"):
                rotate = partial(_rope_of_whole_rows, module.forward, context, group)
                stack.enter_context(replaced(module, "forward", rotate))
        yield


def _exchange(values: Tensor, group: ProcessGroup, ranks: int, *, split: int, join: int) -> Tensor:
    """Send each rank its part along one dimension, and join what comes back along another."""
    parts = values.unflatten(split, (ranks, -1)).movedim(split, 0).contiguous()
    return all_to_all_single(parts, None, None, group).movedim(0, join).flatten(join, join + 1)


def _attend_by_heads(
    attend: Callable[..., Any],
    group: ProcessGroup,
    ranks: int,
    rank: int,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **named: Any,
) -> tuple[Tensor, None]:
    """The inputs are (row, head, position, channel), and the result is (row, position, head, channel)."""
    if (copies := ranks // math.gcd(key.shape[1], ranks)) > 1:  # Several ranks' queries share a key head.
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    parts = [_exchange(part, group, ranks, split=1, join=2) for part in (query, key, value)]
    own: dict[str, Any] = {"num_key_value_groups": query.shape[1] // key.shape[1]} if copies > 1 else {}
    if named.get("s_aux") is not None:
        own["sinks"] = named["s_aux"] = named["s_aux"].chunk(ranks)[rank]
    named.pop("position_ids", None)
    if named.get("cu_seq_lens_q") is not None:  # Flash attention takes packed documents only as one long row.
        parts = [part.transpose(0, 1).flatten(1, 2)[None] for part in parts]
    output, _ = attend(_WithOwnHeads(module, own) if own else module, *parts, attention_mask, **named)
    return _exchange(output.reshape(len(query), -1, *output.shape[2:]), group, ranks, split=1, join=2), None


def _scan_by_heads(
    scan: Callable[..., Any],
    names: tuple[str, ...],
    layouts: dict[str, str],
    context: ForwardContext,
    group: ProcessGroup,
    ranks: int,
    rank: int,
    /,
    *arguments: Any,
    **named: Any,
) -> Any:
    """Run a scan on whole rows of this rank's heads. `names` are its parameters, and `layouts` their dimensions."""
    if not context.is_split:
        return scan(*arguments, **named)

    def own(name: str, values: Any) -> Any:
        if values is None or not (axes := layouts.get(name)):
            return values
        if "t" not in axes:
            return values.chunk(ranks, axes.index("h"))[rank]
        if "g" in axes:  # Several ranks' heads may share a group.
            heads = axes.index("g")
            values = values.repeat_interleave(ranks // math.gcd(values.shape[heads], ranks), heads)
        elif "h" in axes:
            heads = axes.index("h")
        else:  # All heads share it.
            values, heads = torch.cat([values] * ranks), 0
        return _exchange(values, group, ranks, split=heads, join=axes.index("t"))

    result = scan(*map(own, names, arguments), **{name: own(name, values) for name, values in named.items()})
    (output, *rest), axes = result if isinstance(result, tuple) else [result], layouts[names[0]]
    output = _exchange(output, group, ranks, split=axes.index("t"), join=axes.index("h"))
    return (output, *rest) if isinstance(result, tuple) else output


class _WithOwnHeads:
    """An attention layer, with this rank's values for the attributes that describe its heads."""

    def __init__(self, module: nn.Module, own: dict[str, Any]) -> None:
        self._module, self._own = module, own

    def __getattr__(self, name: str) -> Any:
        return self._own[name] if name in self._own else getattr(self._module, name)


@contextmanager
def _masks_of_whole_rows(context: ForwardContext) -> Iterator[None]:
    """transformers still builds each mask, with its documents, windows and chunks."""
    build_mask = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    preprocess, remap = masking_utils._preprocess_mask_arguments, masking_utils.remap_positions_for_packed_sequence

    def whole_arguments(config: Any, embeds: Tensor, mask: Any, cache: Any, positions: Any, *rest: Any) -> Any:
        if (whole := context.whole_positions) is not None:
            embeds, positions = embeds.new_empty(*whole.shape, 0), None if positions is None else whole
        return preprocess(config, embeds, mask, cache, positions, *rest)

    def whole_positions(mask_function: Any, positions: Tensor) -> Any:
        return remap(mask_function, positions if context.whole_positions is None else context.whole_positions)

    def additive_mask(**named: Any) -> Any:
        """SDPA would convert it in each block and keep every copy, and those do not shrink with more ranks."""
        mask = build_mask(**named)
        if context.whole_positions is None or not torch.is_tensor(mask) or mask.dtype != torch.bool:
            return mask
        return torch.zeros_like(mask, dtype=named["dtype"]).masked_fill_(~mask, -math.inf)

    with (
        replaced(masking_utils, "_preprocess_mask_arguments", whole_arguments),
        replaced(masking_utils, "remap_positions_for_packed_sequence", whole_positions),
        registered(ALL_MASK_ATTENTION_FUNCTIONS, "sdpa", additive_mask),
    ):
        yield


def _rope_of_whole_rows(
    rotate: Callable[..., Any], context: ForwardContext, group: ProcessGroup, like: Tensor, position_ids: Tensor
) -> Any:
    """These kinds of RoPE choose their frequencies by the largest position."""
    if context.whole_positions is None:
        return rotate(like, position_ids)
    return tuple(part.chunk(group.size(), 1)[group.rank()] for part in rotate(like, context.whole_positions))
