"""The head and the cross-entropy in one pass over chunks of rows, so that the full logits never exist."""

from typing import Any

import torch
from torch import Tensor

# Logits in one chunk. A GPU wants few, large products.
_CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**28}


def linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, z_loss: float) -> Tensor:
    """The sum over rows of the cross-entropy of `hidden @ weight.T + bias`, plus `z_loss * logsumexp**2`."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        return _LinearCrossEntropy.apply(hidden, weight, bias, targets, z_loss, dtype, torch.is_grad_enabled())


class _LinearCrossEntropy(torch.autograd.Function):
    """Forms the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        z_loss: float,
        dtype: torch.dtype,
        training: bool,
    ) -> Tensor:
        wanted = [training and needed for needed in ctx.needs_input_grad[:3]]
        ctx.dtypes = [tensor is not None and tensor.dtype for tensor in (hidden, weight, bias)]
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        vocabulary = len(weight)
        rows = max(1, _CHUNK_ELEMENTS.get(hidden.device.type, 2**26) // vocabulary)
        total = hidden.new_zeros((), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden) if wanted[0] else None
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if wanted[1] else None
        d_bias = total.new_zeros(vocabulary) if wanted[2] else None
        buffer = hidden.new_empty(min(rows, len(hidden)), vocabulary)

        for start in range(0, len(hidden), rows):
            chunk, where = hidden[start : start + rows], targets[start : start + rows, None]
            logits = torch.mm(chunk, weight.T, out=buffer[: len(chunk)]).float()
            if bias is not None:
                logits += bias
            chosen, top = logits.gather(1, where), logits.amax(1, keepdim=True)
            mass = logits.sub_(top).exp_().sum(1, keepdim=True)
            log_z = top + mass.log()
            total += (log_z - chosen + z_loss * log_z.square()).sum()
            if not any(wanted):
                continue
            d_logits = logits.mul_((1 + 2 * z_loss * log_z) / mass)
            d_logits.scatter_(1, where, d_logits.gather(1, where) - 1)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(dtype)
            if d_hidden is not None:
                torch.mm(d_logits, weight, out=d_hidden[start : start + rows])
            if d_weight is not None and dtype == torch.float32:
                d_weight.addmm_(d_logits.T, chunk)
            elif d_weight is not None:
                d_weight += d_logits.T @ chunk
        ctx.gradients = d_hidden, d_weight, d_bias
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [
            g if g is None else g.float().mul_(scale).to(dtype) for g, dtype in zip(gradients, ctx.dtypes, strict=True)
        ]
        return *scaled, None, None, None, None
