"""A step's passes through a pipeline, on torch's 1F1B schedule and its interleaved form."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from framework.model.loss.model_call import MicroBatch
from framework.model.loss.model_with_loss import Loss
from framework.model.parallel.layout import Layout
from framework.model.parallel.stages import Stage
from framework.system.seeds import seed_everything


class Pipeline:
    """`before_backward` gets the number of a chunk, and whether the pass is its last one in the step."""

    def __init__(
        self, stage: Stage, layout: Layout, device: torch.device, before_backward: Callable[[int, bool], None]
    ) -> None:
        self.stage, self._layout, self._device, self._before_backward = stage, layout, device, before_backward
        self.chunks = range(layout.dims.stage, len(layout.cuts), layout.dims.pipeline)
        self._shape: tuple[int, int] | None = None
        self._values_per_token, self._schedule = 0, cast(Any, None)

    def measure_stream(self, forward: Callable[..., Loss], micro: MicroBatch) -> None:
        """Learn what a token takes between the chunks, from one pass outside training."""
        if not self._values_per_token:
            with torch.no_grad():
                forward(micro, cross_entropy_only=True)
            self._values_per_token = self.stage.stream.numel() // micro.input_ids.numel()
            self._dtype = self.stage.stream.dtype

    def run(
        self, forward: Callable[..., Loss], micro_batches: Iterable[MicroBatch], weight: float, shares: int
    ) -> list[Loss]:
        """The losses of this stage's passes. A rank has one of `shares` parts of the tokens between the blocks."""
        self._forward, self._weight, self._losses = forward, weight, list[Loss]()
        self._seeded = [(micro, torch.initial_seed()) for micro in micro_batches]  # Drawing one seeds it.
        self._passes = dict.fromkeys(self.chunks, 0)
        count, tokens = len(self._seeded), self._seeded[0][0].input_ids.numel()
        if self._shape != (shape := (count, tokens * self._values_per_token // shares)):
            self._shape, self._schedule = shape, None  # This frees its buffers first.
            self._schedule = self._new_schedule(*shape)
        try:
            self._schedule.step(target=torch.empty(count), return_outputs=False)
        except RuntimeError as error:  # torch wraps a pass's error, such as a lack of memory, in one of its own.
            raise error.__cause__ or error from None
        return self._losses

    def _new_schedule(self, count: int, values: int) -> Any:
        """torch fixes the shapes that the stages send, and would find them by a pass of its own unless it is told."""
        chunks = len(self._layout.cuts)
        stream = torch.empty(values, dtype=self._dtype, device="meta", requires_grad=True)
        edges = [(), *[(stream,)] * (chunks - 1), (torch.empty(1, device="meta", requires_grad=True),)]
        stages: list[Any] = [
            pipelining.PipelineStage(
                _Chunk(self, index), index, chunks, self._device, edges[index], edges[index + 1], group=self.stage.group
            )
            for index in self.chunks
        ]
        options: dict[str, Any] = {"loss_fn": lambda total, _: total.sum(), "scale_grads": False}
        if len(stages) == 1 and count >= chunks:
            return pipelining.Schedule1F1B(stages[0], count, **options)
        return pipelining.ScheduleInterleaved1F1B(stages, count, **options)

    def forward_pass(self, chunk: int, received: Tensor | None) -> Tensor:
        """A chunk's next pass. The schedules take each chunk's micro-batches in their order."""
        (micro, seed), is_final = self._seeded[self._passes[chunk]], chunk == len(self._layout.cuts) - 1
        self._passes[chunk] += 1
        is_last = self._passes[chunk] == len(self._seeded)
        seed_everything(seed, chunk)
        with self.stage.running(chunk, received) as sent:
            loss = self._forward(micro, ends=is_final)
        self._losses.append(loss._replace(total=loss.total.detach()))
        total = loss.total * self._weight
        if not total.requires_grad:  # The schedule runs a backward pass even through frozen blocks.
            total.requires_grad_()
        result = total.view(1) if is_final else _WithLoss.apply(sent[0].to(self._dtype).flatten(), total)
        result.register_hook(lambda _: self._before_backward(chunk, is_last))
        return result

    def sum_shared(self, gradients: dict[str, Tensor]) -> None:
        """Add up the gradients of the weights that several stages hold: all of them, or the first and the last."""
        group, dims = self.stage.group, self._layout.dims
        for name, gradient in gradients.items():
            if len(holders := self.stage.holders[name]) == dims.pipeline:
                dist.all_reduce(gradient, group=group)
            elif len(holders) > 1 and len(gradient):
                peer: dict[str, Any] = {"group": group, "group_peer": sum(holders) - dims.stage}
                other = torch.empty_like(gradient)
                swap = [dist.P2POp(dist.isend, gradient, **peer), dist.P2POp(dist.irecv, other, **peer)]
                for work in dist.batch_isend_irecv(swap):
                    work.wait()
                gradient += other


class _Chunk(nn.Module):
    """torch would keep an FSDP2 module's gradients unsharded until the step's end, so it is not shown one."""

    def __init__(self, pipeline: Pipeline, index: int) -> None:
        super().__init__()
        self._pipeline, self._index = pipeline, index

    def forward(self, received: Tensor | None = None) -> Tensor:
        return self._pipeline.forward_pass(self._index, received)


class _WithLoss(torch.autograd.Function):
    """The stream, whose backward pass also takes in a chunk's own loss, as of its routers."""

    @staticmethod
    def forward(ctx: Any, stream: Tensor, loss: Tensor) -> Tensor:
        return stream.view_as(stream)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)
