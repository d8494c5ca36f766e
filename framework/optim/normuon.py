"""NorMuon: Muon's update is divided by a running size for each neuron, so that all neurons learn about equally fast."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from framework.distributed.parallel_dims import ParallelDims

_BETA = 0.95
_EPSILON = 1e-10

ParameterRows = tuple[str, range]
"""A parameter's name, and a range of its first dimension."""


class SecondMoments:
    """The mean square of each neuron's update. The neurons lie along a matrix's longer side.

    The moments are small, so every rank holds all of them, and a checkpoint need not know who orthogonalised what.
    """

    def __init__(self, shapes: Mapping[str, torch.Size], dims: ParallelDims, device: torch.device) -> None:
        self.values = {name: torch.zeros(*shape[:-2], max(shape[-2:]), device=device) for name, shape in shapes.items()}
        self._dims, self._device = dims, device
        self._new: dict[str, Tensor] = {}

    @contextmanager
    def step(self, names: Sequence[str]) -> Iterator[None]:
        """Within this, each piece of these parameters is normalised by one rank. Leaving it is a collective call."""
        old = [self.values[name] for name in names]
        flat = torch.zeros(sum(sizes := [each.numel() for each in old]), device=self._device)
        new = [part.view_as(each) for part, each in zip(flat.split(sizes), old, strict=True)]
        self._new = dict(zip(names, new, strict=True))
        yield
        if self._dims.ranks > self._dims.replicate:
            dist.all_reduce(flat, group=self._dims.replica_group(self._device.type))
        torch._foreach_copy_(old, new)

    def normalize(self, updates: Tensor, pieces: Sequence[ParameterRows]) -> None:
        """Scale a stack of updates in place. Each matrix keeps its norm, so the moments need no bias correction."""
        across = -1 if updates.shape[-2] >= updates.shape[-1] else -2
        squares = updates.square().mean(across)
        moments = torch.stack(_rows(self.values, pieces)).lerp_(squares, 1 - _BETA)
        torch._foreach_copy_(_rows(self._new, pieces), moments.unbind())
        scales = (moments.sqrt() + _EPSILON).reciprocal()
        before, after = squares.sum(-1, keepdim=True), (squares * scales.square()).sum(-1, keepdim=True)
        updates.mul_((scales * (before / after.clamp(min=_EPSILON)).sqrt()).unsqueeze(across))


def _rows(moments: Mapping[str, Tensor], pieces: Sequence[ParameterRows]) -> list[Tensor]:
    """Only a stack of matrices, such as a mixture's experts, is ever cut into pieces."""
    return [each[rows.start : rows.stop] if (each := moments[name]).ndim > 1 else each for name, rows in pieces]
