"""Mamba-1's selective scan, for machines without its CUDA kernels.

transformers then slices the whole sequence's states once for each token, and autograd answers every slice with a tensor
of the whole, so a step's time grows with the square of the context. Its other choice, mambapy, keeps several copies of
every state. This scan keeps one state a chunk, and recomputes the rest in the backward pass, as the kernels do.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 16
"""The tokens between kept states. With Mamba's 16 values a channel, those take as much memory as the scan's input."""


@torch.compiler.disable  # Compiling would unroll the scan.
def selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """The scan, with the arguments of transformers' own: time is the last dimension."""
    with torch.autocast(dt.device.type, enabled=False):
        x, dt, B, C = (part.permute(2, 0, 1).float().contiguous() for part in (hidden_states, dt, B, C))
        dt = dt if delta_bias is None else dt + delta_bias
        dt = F.softplus(dt) if delta_softplus else dt
        y, state = _Recurrence.apply(dt * x, dt, A.T.float().contiguous(), B, C)
        y = y if D is None else y + x * D
        y = y if z is None else y * F.silu(z.permute(2, 0, 1).float())
    y = y.permute(1, 2, 0).to(hidden_states.dtype)
    return (y, state.mT) if return_last_state else y


class _Recurrence(torch.autograd.Function):
    """h[t] = exp(dt[t] A) h[t - 1] + B[t] x[t], and y[t] = C[t] h[t].

    `x`, `dt` and `y` are (time, batch, channel), `B` and `C` (time, batch, state), and `A` is (state, channel).
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
        y, kept = torch.empty_like(x), [x.new_zeros(x.shape[1], *A.shape)]
        for at in _chunks(len(x)):
            _, h = _states(kept[-1], x[at], dt[at], A, B[at])
            y[at] = (C[at, :, None] @ h).squeeze(2)
            kept.append(h[-1].clone())
        ctx.save_for_backward(x, dt, A, B, C, *kept[:-1])
        return y, kept[-1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_y: Tensor, d_last: Tensor) -> tuple[Tensor, ...]:
        x, dt, A, B, C, *kept = ctx.saved_tensors
        d_x, d_dt, d_A, d_B, d_C = map(torch.zeros_like, (x, dt, A, B, C))
        d_y = d_y.contiguous()
        for at, first in zip(reversed(_chunks(len(x))), reversed(kept), strict=True):
            decay, h = _states(first, x[at], dt[at], A, B[at])
            d_h = C[at, :, :, None] * d_y[at, :, None]
            for d_state, factor in zip(reversed(d_h.unbind()), reversed(decay.unbind()), strict=True):
                d_last = factor.mul_(d_state.add_(d_last))  # `decay` becomes the gradient of the state before.
            d_last = d_last.clone()
            d_x[at] = (B[at, :, None] @ d_h).squeeze(2)
            d_B[at] = (x[at, :, None] @ d_h.mT).squeeze(2)
            d_C[at] = (d_y[at, :, None] @ h.mT).squeeze(2)
            d_exponent = decay
            d_exponent[0] *= first
            d_exponent[1:] *= h[:-1]
            d_dt[at] = (d_exponent * A).sum(2)
            d_A += d_exponent.mul_(dt[at, :, None]).sum((0, 1))
        return d_x, d_dt, d_A, d_B, d_C


def _chunks(length: int) -> list[slice]:
    return [slice(start, start + _CHUNK) for start in range(0, length, _CHUNK)]


def _states(state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's decay and state, as (time, batch, state, channel), starting from `state`."""
    decay, h = (dt[:, :, None] * A).exp_(), B[..., None] * x[:, :, None]
    for factor, following in zip(decay, h, strict=True):
        state = following.addcmul_(factor, state)
    return decay, h
