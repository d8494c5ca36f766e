"""Checking the kernels that only a GPU has against the plain computation, in values and in gradients."""

import logging
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.data.batch import IGNORE
from framework.model.loss.attention import Documents, attend_within_documents
from framework.model.loss.cross_entropy import UNCHANGED, LogitTransform, chunk_rows, linear_cross_entropy
from framework.system.errors import first_line

log = logging.getLogger(__name__)

_TOLERANCE = 0.03
"""The error allowed, as a share of each tensor's norm. Rounding to bf16 alone gives about a tenth of this."""


def compiled_loss_works(
    vocabulary: int, z_loss: float, dtype: torch.dtype, device: torch.device, transform: LogitTransform = UNCHANGED
) -> bool:
    """This also compiles the kernel, from the same shapes in every job."""
    rows = min(512, chunk_rows(vocabulary, device))
    targets = (torch.arange(rows, device=device) * 7919 % vocabulary).index_fill(
        0, torch.tensor(0, device=device), IGNORE
    )

    def fast(hidden: Tensor, weight: Tensor) -> Tensor:
        return linear_cross_entropy(hidden, weight, None, targets, z_loss, transform=transform, compiled=True)[0]

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        logits = transform.scale * hidden @ weight.T
        logits = transform.cap * (logits / transform.cap).tanh() if transform.cap else logits
        return F.cross_entropy(logits, targets, reduction="sum") + z_loss * logits[1:].logsumexp(1).square().sum()

    if fault := _fault(fast, plain, [(rows, 16), (vocabulary, 16)], dtype, device):
        log.warning("The loss is not compiled, and is slower, because its kernel %s", fault)
    return not fault


def varlen_fault(dtype: torch.dtype, device: torch.device) -> str | None:
    """The trial has grouped heads, a window, and empty documents at its end, as CUDA graphs add them."""
    bounds = torch.tensor([0, 1, 150, 200, 330, 400, 400], dtype=torch.int32, device=device)
    document = torch.bucketize(torch.arange(400, device=device), bounds, right=True).view(2, 1, 200)
    together = (document[..., None] == document[..., None, :]).tril()

    def fast(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        kinds = (attend_within_documents(query, key, value, Documents(bounds, size), None, 0.0) for size in (None, 9))
        return torch.cat([*kinds]).transpose(1, 2)

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
        return torch.cat([F.scaled_dot_product_attention(query, key, value, m) for m in (together, together.triu(-8))])

    return _fault(fast, plain, [(2, heads, 200, 32) for heads in (4, 2, 2)], dtype, device)


def _fault(
    fast: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    shapes: list[tuple[int, ...]],
    dtype: torch.dtype,
    device: torch.device,
) -> str | None:
    """What is wrong with `fast` in `dtype`, beside `plain` in fp32, on random inputs of these shapes."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]

    def results(function: Callable[..., Tensor], parts: list[Tensor]) -> list[Tensor]:
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            output = function(*(part.requires_grad_() for part in parts))
            direction = torch.randn(output.shape, generator=generator.manual_seed(1)).to(output)
            return [output.detach(), *torch.autograd.grad(output, parts, direction)]

    expected = results(plain, [part.to(torch.float32, copy=True) for part in inputs])
    try:
        found = results(fast, inputs)
    except (RuntimeError, TypeError) as error:
        return f"fails here ({first_line(error)})"
    agrees = all(torch.dist(a.float(), b) <= _TOLERANCE * b.norm() for a, b in zip(found, expected, strict=True))
    return None if agrees else "gives other results than the plain computation"
