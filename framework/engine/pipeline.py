"""A step's passes through a pipeline, in the order of torch's 1F1B schedule or of its interleaved form."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from framework.engine import compat
from framework.model.loss.model_call import MicroBatch
from framework.model.loss.model_with_loss import Loss
from framework.model.parallel.layout import Layout
from framework.model.parallel.stages import Stage
from framework.system.seeds import seed_everything

_SENDS_IN_FLIGHT = 4


class Step(NamedTuple):
    """What a step's passes need of the model."""

    forward: Callable[..., Loss]
    weight: float
    """What the backward pass multiplies each loss by."""
    shares: Callable[[MicroBatch], int]
    """Into how many parts the tensor group cuts a micro-batch's tokens."""
    before_pass: Callable[[MicroBatch, int | None], None]
    """It gets the number of the chunk if the pass is that chunk's last one."""


class Pipeline:
    def __init__(self, stage: Stage, layout: Layout, device: torch.device) -> None:
        self.stage, self.layout, self.device = stage, layout, device
        self.chunks = range(layout.dims.stage, len(layout.cuts), layout.dims.pipeline)
        self.sends: deque[Any] | None = None
        """The sends in flight, under the interleaved schedule."""
        self.token = torch.empty(0, device="meta")
        """One token's stream."""
        self._count = 0

    def run(self, step: Step, micro_batches: Iterable[MicroBatch]) -> list[Loss]:
        """The losses of this stage's passes."""
        self.step, self.losses = step, list[Loss]()
        self.seeded = [(micro, torch.initial_seed()) for micro in micro_batches]  # Drawing one seeds it.
        if not len(self.token):  # One pass outside training shows what a token takes between the chunks.
            with torch.no_grad():
                step.forward(first := self.seeded[0][0], cross_entropy_only=True)
            self.token = self.stage.stream.new_empty(self.stage.stream.numel() // first.input_ids.numel())
        if self._count != len(self.seeded):
            self._count, self._schedule = len(self.seeded), self._new_schedule(len(self.seeded))
        self._schedule.step(target=torch.empty(self._count), return_outputs=False)
        while self.sends:
            self.sends.popleft().wait()
        return self.losses

    def _new_schedule(self, count: int) -> Any:
        chunks: list[Any] = [_Chunk(self, index) for index in self.chunks]
        options: dict[str, Any] = {"loss_fn": lambda *_: None, "scale_grads": False}
        is_plain = len(chunks) == 1 and count >= self.layout.dims.pipeline
        self.sends = None if is_plain else deque()
        if is_plain:
            return pipelining.Schedule1F1B(chunks[0], count, **options)
        return pipelining.ScheduleInterleaved1F1B(chunks, count, **options)

    def new_stream(self, number: int) -> Tensor:
        """Room for a micro-batch's stream between two chunks, or for its gradient."""
        micro, token = self.seeded[number][0], self.token
        return token.new_empty(micro.input_ids.numel() // self.step.shares(micro) * len(token), device=self.device)

    def sum_shared(self, gradients: dict[str, Tensor]) -> None:
        """Add up the gradients of the weights that several stages hold, in one order on all of them."""
        group, dims = self.stage.group, self.layout.dims
        for name, gradient in gradients.items():
            if len(holders := self.stage.holders[name]) == dims.pipeline:
                dist.all_reduce(gradient, group=group)
            elif len(holders) > 1 and len(gradient):
                parts = {stage: torch.empty_like(gradient) for stage in holders if stage != dims.stage}
                swaps = [dist.P2POp(dist.isend, gradient, group=group, group_peer=stage) for stage in parts]
                swaps += [dist.P2POp(dist.irecv, parts[stage], group=group, group_peer=stage) for stage in parts]
                for work in dist.batch_isend_irecv(swaps):
                    work.wait()
                gradient.copy_(reduce(torch.add, (parts.get(stage, gradient) for stage in holders)))


class _Chunk(pipelining.PipelineStage):
    """What torch's schedules call a stage: they ask it for each pass, and for the messages before and after it.

    torch's own would fix the shapes for good, and keep a buffer for every message of a step, which at 70B is a third of
    a GPU. So it is told of a stream of one value, and this class makes the passes and the messages.
    """

    def __init__(self, pipeline: Pipeline, index: int) -> None:
        stream = (torch.empty(1, device="meta", requires_grad=True),)
        place = index, len(pipeline.layout.cuts), pipeline.device
        super().__init__(nn.Identity(), *place, stream if index else (), stream, group=pipeline.stage.group)
        self._pipeline, self._totals = pipeline, dict[int, Tensor]()
        self._received, self._sent, self._gradients = dict[int, Tensor](), dict[int, Tensor](), dict[int, Tensor]()

    def forward_one_chunk(self, number: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        pipeline, step = self._pipeline, self._pipeline.step
        micro, seed = pipeline.seeded[number]
        seed_everything(seed, self.stage_index)
        step.before_pass(micro, None)
        received = None if self.is_first else self._received[number].requires_grad_()
        with pipeline.stage.running(self.stage_index, received) as sent:
            loss = step.forward(micro, ends=self.is_last)
        pipeline.losses.append(loss._replace(total=loss.total.detach()))
        self._totals[number] = loss.total * step.weight
        if sent:
            self._sent[number] = sent[0].to(pipeline.token.dtype).contiguous().view(-1)

    def backward_one_chunk(self, number: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        """A chunk before the last has a loss too, if it has routers. A frozen chunk has no gradient at all."""
        pipeline, is_last = self._pipeline, number == len(self._pipeline.seeded) - 1
        pipeline.step.before_pass(pipeline.seeded[number][0], self.stage_index if is_last else None)
        ends = [(self._totals.pop(number), None), (self._sent.pop(number, None), self._gradients.pop(number, None))]
        if ends := [(end, gradient) for end, gradient in ends if end is not None and end.requires_grad]:
            torch.autograd.backward(*zip(*ends, strict=True))  # type: ignore[arg-type]

    def get_fwd_recv_ops(self, number: int) -> list[dist.P2POp]:
        return [] if self.is_first else self._receive(self._received, number, -1)

    def get_bwd_recv_ops(self, number: int) -> list[dist.P2POp]:
        return [] if self.is_last else self._receive(self._gradients, number, +1)

    def get_fwd_send_ops(self, number: int) -> list[dist.P2POp]:
        return [] if self.is_last else self._send(self._sent[number].detach(), +1)

    def get_bwd_send_ops(self, number: int) -> list[dist.P2POp]:
        return [] if self.is_first else self._send(self._received.pop(number).grad, -1)

    def _receive(self, inbox: dict[int, Tensor], number: int, side: int) -> list[dist.P2POp]:
        inbox[number] = self._pipeline.new_stream(number)
        return self._message(dist.irecv, inbox[number], side)

    def _send(self, values: Any, side: int) -> list[dist.P2POp]:
        """The interleaved schedule would hold on to all that it sends until the step's end."""
        message, sends = self._message(dist.isend, values, side), self._pipeline.sends
        if sends is None:
            return message
        sends += compat.post_messages(message)
        while len(sends) > _SENDS_IN_FLIGHT:
            sends.popleft().wait()
        return []

    def _message(self, operation: Any, values: Tensor, side: int) -> list[dist.P2POp]:
        return [dist.P2POp(operation, values, group=self.group, group_peer=(self.group_rank + side) % self.group_size)]
