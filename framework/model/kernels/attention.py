"""Isolated documents through torch's variable-length attention, which needs no mask and skips what a mask would hide.

transformers builds each kind of layer a mask, and hands it down to the attention function. Both are registered anew for
SDPA: where the mask would be causal within documents, the layers get the documents' bounds in its place.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from framework.config.schema import ModelConfig
from framework.model.facts import ProbeInputs
from framework.model.kernels.base import Comparison, ForwardContext, Kernel, registered
from framework.plan import Plan

# Before torch 2.12 there is no such argument, and the kernel takes fewer key heads as they come.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_CHANGE_THE_SCORES = ("softcap", "position_bias", "s_aux")


class Documents(NamedTuple):
    bounds: Tensor
    window: int | None
    """How many tokens each one sees, itself included."""


def attend_within_documents(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None, dropout: float
) -> Tensor:
    """The inputs are (row, head, position, channel), and the result is (row, position, head, channel)."""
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


def attend_through_mask(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None, dropout: float
) -> Tensor:
    """The reference for `attend_within_documents`."""
    rows, _, width, _ = query.shape
    places = torch.arange(rows * width, device=query.device).view(rows, 1, width)
    document = torch.bucketize(places, documents.bounds, right=True)
    mask = (document[..., None] == document[..., None, :]).tril().triu(1 - (documents.window or width))
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale, enable_gqa=True).transpose(
        1, 2
    )


@dataclass(frozen=True)
class VarlenAttention(Kernel):
    name = "variable-length attention"
    devices: ClassVar[set[str]] = {"cuda"}
    attend: Callable[..., Tensor] = attend_within_documents

    def applies(self, config: ModelConfig, plan: Plan) -> bool:
        has_kernel = plan.device in self.devices and (plan.device, plan.precision) != ("cuda", "fp32")
        return has_kernel and config.attention == "auto" and self.facts.takes_bounds

    @contextmanager
    def install(self, model: nn.Module, context: ForwardContext) -> Iterator[None]:
        masked, build_mask = ALL_ATTENTION_FUNCTIONS["sdpa"], ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
        attend_within = self.attend

        def documents_or_mask(**named: Any) -> Any:
            micro = context.micro
            if micro is None or micro.document_bounds is None or not _is_causal_in_a_window(named):
                return build_mask(**named)
            return Documents(micro.document_bounds, named.get("local_size"))

        def attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any
        ) -> Any:
            if not isinstance(attention_mask, Documents):
                return masked(layer, query, key, value, attention_mask, **named)
            if any(named.get(name) is not None for name in _CHANGE_THE_SCORES):
                raise NotImplementedError("the model changes its attention scores")
            return attend_within(
                query, key, value, attention_mask, named.get("scaling"), named.get("dropout", 0.0)
            ), None

        with (
            registered(ALL_MASK_ATTENTION_FUNCTIONS, "sdpa", documents_or_mask),
            registered(ALL_ATTENTION_FUNCTIONS, "sdpa", attend),
        ):
            yield

    def comparison(self, model: nn.Module, inputs: ProbeInputs, z_loss: float) -> Comparison:
        """The trial has grouped heads, a window, and empty documents at the end, as CUDA graphs add them."""
        bounds = torch.tensor([0, 1, 150, 200, 330, 400, 400], dtype=torch.int32, device=inputs.device)

        def with_and_without_window(attend: Callable[..., Tensor], *parts: Tensor) -> Tensor:
            return torch.cat([attend(*parts, Documents(bounds, window), None, 0.0) for window in (None, 9)])

        fast, reference = (partial(with_and_without_window, each) for each in (self.attend, attend_through_mask))
        return Comparison(fast, reference, [(2, heads, 200, 32) for heads in (4, 2, 2)])


def _is_causal_in_a_window(named: dict[str, Any]) -> bool:
    """Padding, chunks and patterns of a model's own keep their mask."""
    size, config = named.get("local_size"), named.get("config")
    is_window = size is None or size == getattr(config, "sliding_window", None) != getattr(
        config, "attention_chunk_size", None
    )
    is_plain = named.get("attention_mask") is None and not named.get("use_vmap")
    return is_window and is_plain and "allow_is_bidirectional_skip" not in named
