"""Isolated documents through torch's variable-length attention, which needs no mask and skips what a mask would hide.

transformers builds each kind of layer a mask, and hands it down to the attention function. Both are replaced for SDPA:
where the mask would be causal within documents, the layers get the documents' bounds in its place.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from framework.model.loss.forward_context import ForwardContext

# Before torch 2.12 there is no such argument, and the kernel takes fewer key heads as they come.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_CHANGE_THE_SCORES = ("softcap", "position_bias", "s_aux")


class Documents(NamedTuple):
    bounds: Tensor
    window: int | None
    """How many tokens each one sees, itself included."""


@contextmanager
def varlen_attention(context: ForwardContext) -> Iterator[None]:
    masked, build_mask = ALL_ATTENTION_FUNCTIONS["sdpa"], ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]

    def documents_or_mask(**named: Any) -> Any:
        micro = context.micro
        if micro is None or micro.document_bounds is None or not _is_causal_in_a_window(named):
            return build_mask(**named)
        return Documents(micro.document_bounds, named.get("local_size"))

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any) -> Any:
        if not isinstance(attention_mask, Documents):
            return masked(module, query, key, value, attention_mask, **named)
        if any(named.get(name) is not None for name in _CHANGE_THE_SCORES):
            raise NotImplementedError("the model changes its attention scores")
        return attend_within_documents(
            query, key, value, attention_mask, named.get("scaling"), named.get("dropout", 0.0)
        ), None

    with (
        patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._local_mapping, sdpa=documents_or_mask),
        patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=attend),
    ):
        yield


def _is_causal_in_a_window(named: dict[str, Any]) -> bool:
    """Padding, chunks and patterns of a model's own keep their mask."""
    size, config = named.get("local_size"), named.get("config")
    is_window = size is None or size == getattr(config, "sliding_window", None) != getattr(
        config, "attention_chunk_size", None
    )
    is_plain = named.get("attention_mask") is None and not named.get("use_vmap")
    return is_window and is_plain and "allow_is_bidirectional_skip" not in named


def attend_within_documents(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None, dropout: float
) -> Tensor:
    """It takes (row, head, position, channel), and gives (row, position, head, channel)."""
    rows, _, width, size = query.shape
    scale, bounds = size**-0.5 if scale is None else scale, documents.bounds
    # The kernel wants one size of head for all three, which is a multiple of 8. Zeros change no score.
    common = -(-max(size, value.shape[-1]) // 8) * 8

    def flat(part: Tensor) -> Tensor:
        part = part if part.shape[-1] == common else F.pad(part, (0, common - part.shape[-1]))
        return part.transpose(1, 2).flatten(0, 1).to(value.dtype)

    arguments = flat(query), flat(key), flat(value), bounds, bounds, width, width
    before = documents.window - 1 if documents.window and documents.window < width else -1
    if dropout:  # The public function does not pass this on to the kernel.
        options = {"scale": scale, "window_size_left": before, "window_size_right": 0}
        output = torch.ops.aten._flash_attention_forward(*arguments, dropout, before < 0, False, **options)[0]
    else:
        output = varlen_attn(*arguments, scale=scale, window_size=(before, 0), **_GROUPED)
    return output.unflatten(0, (rows, width))[..., : value.shape[-1]]
