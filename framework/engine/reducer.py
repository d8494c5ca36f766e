"""Summing the ranks' gradients in buckets, while the backward pass still runs.

torch's DistributedDataParallel reduces a gradient in its weight's type, and so cannot keep fp32 sums for bf16 weights.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from framework.engine.flat import FlatWeights
from framework.system.errors import UserError

BUCKET_VALUES = 2**24


class Reducer:
    """Every rank sends the same buckets in the same order, whichever weights its own rows have reached."""

    def __init__(self, weights: FlatWeights, order: Sequence[nn.Parameter]) -> None:
        """`order` is the model's own, whose reverse is about that in which the gradients come."""
        spans, place = weights.spans, {parameter: index for index, parameter in enumerate(order)}
        buckets: list[list[nn.Parameter]] = []
        for parameter, span in spans.items():
            is_full = buckets and span.stop - spans[buckets[-1][0]].start > BUCKET_VALUES
            if not buckets or is_full or place[parameter] < place[buckets[-1][-1]]:
                buckets.append([])
            buckets[-1].append(parameter)
        buckets.sort(key=lambda bucket: -place[bucket[0]])
        self._buckets = [(set(b), weights.gradients[spans[b[0]].start : spans[b[-1]].stop]) for b in buckets]
        self._ready: set[nn.Parameter] | None = None
        self._sent: list[Any] = []

    def overlap(self) -> None:
        """Call this before a step's last backward pass, to send each bucket as soon as it is complete."""
        self._ready = set()

    def on_gradient(self, parameter: nn.Parameter) -> None:
        if self._ready is None:
            return
        if parameter in self._ready:
            raise UserError(
                "A weight got two gradients in one backward pass, which several ranks cannot reduce. "
                "If your module calls torch's checkpoint, give it use_reentrant=False."
            )
        self._ready.add(parameter)
        while len(self._sent) < len(self._buckets) and self._buckets[len(self._sent)][0] <= self._ready:
            self._send(self._buckets[len(self._sent)][1])

    def finish(self) -> None:
        """Send the rest. On a GPU later kernels wait for the sums, and the host does not."""
        for _, gradients in self._buckets[len(self._sent) :]:
            self._send(gradients)
        for work in self._sent:
            work.wait()
        self._ready, self._sent = None, []

    def _send(self, gradients: Tensor) -> None:
        self._sent.append(dist.all_reduce(gradients, async_op=True))
