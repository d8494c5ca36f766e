"""The head and the cross-entropy in one pass over chunks of rows, so that the full logits never exist."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

# Logits in one chunk. A GPU wants few, large products.
CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**28}
_CPU_TILE = 1024
"""A CPU takes a chunk this many tokens of the vocabulary at a time, so that each tile stays in its cache."""


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, z_loss: float, *, compiled: bool = False
) -> Tensor:
    """The sum over rows of the cross-entropy of `hidden @ weight.T + bias`, plus `z_loss * logsumexp**2`."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        return _LinearCrossEntropy.apply(
            hidden, weight, bias, targets, z_loss, dtype, torch.is_grad_enabled(), compiled
        )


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
        compiled: bool,
    ) -> Tensor:
        inputs = hidden, weight, bias
        ctx.dtypes = [tensor is not None and tensor.dtype for tensor in inputs]
        ctx.gradients = d_hidden, d_weight, d_bias = [
            torch.zeros_like(tensor, dtype=torch.float32) if training and needed else None  # type: ignore[arg-type]
            for tensor, needed in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        log_mass, shares = _fused() if compiled else (_log_mass, _shares)
        hidden, weight, vocabulary = hidden.to(dtype), weight.to(dtype), len(weight)
        width = _CPU_TILE if hidden.is_cpu else vocabulary
        tiles = [slice(start, start + width) for start in range(0, vocabulary, width)]
        height = 2 ** max(0, (CHUNK_ELEMENTS[hidden.device.type] // vocabulary).bit_length() - 1)
        total = hidden.new_zeros((), dtype=torch.float32)
        # Each tile makes way for its successor. Freed all at once, their pages would go back to the system.
        logits: dict[int, Tensor] = {}

        for rows in (slice(start, start + height) for start in range(0, len(hidden), height)):
            chunk, home, place = hidden[rows], targets[rows, None] // width, targets[rows, None] % width
            masses, picks = [], []
            for index, tile in enumerate(tiles):
                logits.pop(index, None)
                values = product(chunk, weight[tile].T)
                logits[index] = values if bias is None else values.add_(bias[tile])
                masses.append(log_mass(values))
                picks.append(values.gather(1, place.clamp(max=values.shape[1] - 1)))
            log_z, chosen = torch.cat(masses, 1).logsumexp(1, keepdim=True), torch.cat(picks, 1).gather(1, home)
            total += (log_z - chosen + z_loss * log_z.square()).sum()
            if not training:
                continue
            factor = 1 + 2 * z_loss * log_z if z_loss else None
            at_target = (_shares(chosen.float(), log_z, factor) - 1).to(dtype)  # In fp32, where it does not cancel.
            for index, tile in reversed(list(enumerate(tiles))):
                d_logits = shares(logits[index], log_z, factor)
                column = place.clamp(max=d_logits.shape[1] - 1)
                d_logits.scatter_(1, column, at_target.where(home == index, d_logits.gather(1, column)))
                if d_hidden is not None:
                    d_hidden[rows] += product(d_logits, weight[tile])
                if d_weight is not None:
                    d_weight[tile] += product(d_logits.T, chunk)
                if d_bias is not None:
                    d_bias[tile] += d_logits.sum(0, dtype=torch.float32)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [g if g is None else g.mul_(scale).to(dtype) for g, dtype in zip(gradients, ctx.dtypes, strict=True)]
        return *scaled, None, None, None, None, None


def _log_mass(logits: Tensor) -> Tensor:
    top = logits.amax(1, keepdim=True).float()
    return top + (logits - top).exp_().sum(1, keepdim=True).log()


def _shares(logits: Tensor, log_z: Tensor, factor: Tensor | None) -> Tensor:
    """The softmax, times `factor`. It may take the place of `logits`."""
    shares = logits.float().sub_(log_z).exp_()
    return (shares if factor is None else shares.mul_(factor)).to(logits.dtype)


@cache
def _fused() -> tuple[Any, Any]:
    """On a GPU each pass over the logits costs as much as a product. Compiled, these two make one pass each."""
    return torch.compile(_log_mass, dynamic=True), torch.compile(_shares, dynamic=True)


def product(left: Tensor, right: Tensor) -> Tensor:
    """torch gives fp32 products to MKL, which runs at half of oneDNN's rate on AMD's processors."""
    if (
        left.is_cpu
        and left.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
    ):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right
