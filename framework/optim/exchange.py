"""Bringing partitioned matrices together on one rank each, and sending each rank its part of the result."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from framework.distributed.parallel_dims import Region
from framework.optim.state import FlatSlice

Stack = list[FlatSlice]
"""Parameters of one shape."""

_MOST_DIMENSIONS = 4


class Exchange:
    """Brings each stack of partitioned matrices together on one rank, and sends every rank its part of the result.

    Rank r of the group gets stack r. Each direction is one all-to-all, in which only the parts themselves move.
    Values are copied and never summed, so it does not matter if several ranks hold the same ones.
    """

    def __init__(self, stacks: Sequence[Stack], group: dist.ProcessGroup | None, device: torch.device) -> None:
        """Tell each owner which regions the others hold. This is a collective call."""
        self._group, self._device, self._parts = group, device, [part for stack in stacks for part in stack]
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        stacks = [*stacks, *[[]] * (ranks - len(stacks))]
        self._own = stacks[rank]
        described = torch.tensor([_encoded(part.region) for part in self._parts], device=device)
        found = self._all_to_all(described, [len(self._own)] * ranks, [len(stack) for stack in stacks])
        self._regions = [_decoded(numbers) for numbers in found.tolist()]
        """The regions of this rank's stack that the ranks hold, by rank and then by matrix."""
        self._held = [sum(part.region.numel for part in stack) for stack in stacks]
        sizes, height = [region.numel for region in self._regions], len(self._own)
        self._owned = [sum(sizes[source * height : (source + 1) * height]) for source in range(ranks)]

    def gather(self) -> Tensor | None:
        """This rank's stack of whole gradients, if it has one."""
        held = torch.cat([part.of(part.flat.grad).to(self._device) for part in self._parts])  # type: ignore[arg-type]
        found = self._all_to_all(held, self._owned, self._held)
        if not self._own:
            return None
        whole = found.new_empty(len(self._own), *self._own[0].shape)
        for window, values in zip(self._windows(whole), found.split([r.numel for r in self._regions]), strict=True):
            window.copy_(values.view(window.shape))
        return whole

    def scatter(self, whole: Tensor | None) -> list[tuple[FlatSlice, Tensor]]:
        """Each of this rank's parts of all stacks, with its values from the stack's owner."""
        parts = [torch.empty(0, device=self._device)] if whole is None else [w.flatten() for w in self._windows(whole)]
        found = self._all_to_all(torch.cat(parts), self._held, self._owned)
        return list(zip(self._parts, found.split([part.region.numel for part in self._parts]), strict=True))

    def _windows(self, whole: Tensor) -> list[Tensor]:
        matrices = whole.unbind()
        return [region.of(matrices[index % len(matrices)]) for index, region in enumerate(self._regions)]

    def _all_to_all(self, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]) -> Tensor:
        received = sent.new_empty(sum(received_sizes), *sent.shape[1:])
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self._group)
        return received


def _encoded(region: Region) -> list[int]:
    return [len(region.start), *region.start, *region.size, *[0, 0] * (_MOST_DIMENSIONS - len(region.start))]


def _decoded(numbers: list[int]) -> Region:
    ndim, *rest = numbers
    return Region(tuple(rest[:ndim]), tuple(rest[ndim : 2 * ndim]))
