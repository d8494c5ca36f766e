"""Each layer's norms, activations and expert load at one step, the same on every engine and layout.

A layer is a block, or the module of a weight outside the blocks. Nothing here is installed between such steps.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.callbacks.base import Run
from framework.engine import Engine
from framework.model.loss.balancing import Loads, imbalance
from framework.model.loss.model_call import MicroBatch
from framework.model.structure import block_of, blocks_of, own_blocks
from framework.progress import Timeline, times_reached
from framework.system.patching import replaced

ByLayer = dict[str, dict[str, float]]


class Activations:
    """What each block gives out, over the positions that are not padding.

    It has a forward pass of its own, without dropout. Hooks in the step's pass would be called twice under
    recomputation and never in a CUDA graph, and would change what is compiled, and with that the weights.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._blocks = engine, dict(blocks_of(engine.model))
        zeros = partial(torch.zeros, dtype=torch.float64, device=engine.world.device)
        self._sums, self._peaks = zeros(len(self._blocks), 2), zeros(len(self._blocks))
        self.token_losses: list[Tensor | None] = []
        """The cross-entropy at each position of each micro-batch, if the model gives logits."""

    def measure(self, micro_batches: Iterable[MicroBatch]) -> ByLayer:
        """Run the micro-batches, and return each block's figures. This is a collective call."""
        module, dims = self._engine.module, self._engine.config.dims
        with self._hooks(), self._engine.inference(long_rows=True), module.splitting_rows():
            for micro in micro_batches:
                self._counted = micro.unpadded(dims)
                self.token_losses.append(module(micro, cross_entropy_only=True, by_token=True).by_token)
        sums = _reduced(self._sums * dims.counts_loss, self._engine)
        peaks = _reduced(self._peaks, self._engine, dist.ReduceOp.MAX)
        return {
            name: {"activation_rms": math.sqrt(squares / count), "activation_max": peak}
            for name, (squares, count), peak in zip(self._blocks, sums, peaks, strict=True)
            if count
        }

    def _hooks(self) -> ExitStack:
        hooks, own = ExitStack(), set(own_blocks(self._engine.model))
        for index, block in enumerate(self._blocks.values()):
            if block in own:
                hooks.enter_context(block.register_forward_hook(partial(self._add_output, index)))
        return hooks

    def _add_output(self, index: int, _block: nn.Module, _inputs: Any, output: Any) -> None:
        values = output[0] if isinstance(output, tuple | list) else output
        if not isinstance(values, Tensor) or not values.is_floating_point():
            return
        squares, peaks = values.float().square().mean(-1), values.abs().amax(-1).float()
        counted = self._counted.flatten()
        if squares.shape[-2:] in (self._counted.shape, (1, len(counted))):
            counted = counted.repeat(squares.numel() // len(counted))
        else:  # There is no telling which values belong to padding.
            counted = torch.ones_like(squares, dtype=torch.bool).flatten()
        self._sums[index] += torch.stack([squares.flatten().where(counted, 0).double().sum(), counted.sum()])
        self._peaks[index] = self._peaks[index].maximum(peaks.flatten().where(counted, 0).max())


def load_figures(loads: Loads, model: nn.Module) -> ByLayer:
    """How each block has shared out the step's tokens. Of a block with several routers, the least even one counts."""
    blocks, found = dict(blocks_of(model)), ByLayer()
    for name, each in sorted((item for item in loads.items() if any(item[1])), key=lambda item: imbalance(item[1])):
        shares = {"expert_load_min": min(each) / sum(each), "expert_load_max": max(each) / sum(each)}
        found[block_of(name, blocks) or name] = shares | {"expert_imbalance": imbalance(each)}
    return found


class UpdateNorms:
    """The norms of each layer's trained weights, of their gradient and of their update."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._gradients, self._updates = engine, dict[str, Tensor](), dict[str, Tensor]()
        self._counted = {shard.name for shard in engine.weights().as_shards() if shard.copy == 0}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap the engine's step in this. Only the optimizer's own step sees ZeRO's gradients."""
        optimizer = self._engine.optimizer
        with replaced(optimizer, "step", partial(self._step, optimizer.step)):
            yield

    def _step(self, step: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        due = {flat for group in self._engine.optimizer.param_groups for flat in group["params"]}
        parts = {name: part for name, part in self._engine.slices.items() if name in self._counted and part.flat in due}
        before = {name: part.of(part.flat.detach()).clone() for name, part in parts.items()}
        self._gradients |= {name: _squares(part.of(part.flat.grad)) for name, part in parts.items()}  # type: ignore[arg-type]
        result = step(*arguments, **named)
        self._updates |= {
            name: _squares(before.pop(name).sub_(part.of(part.flat.detach()))) for name, part in parts.items()
        }
        return result

    def measure(self, grad_norm: float) -> ByLayer:
        """Each layer's norms, by a collective call after the step. `grad_norm` is the total, before clipping."""
        engine, blocks = self._engine, dict(blocks_of(self._engine.model))
        weights = {name: _squares(values) for name, values in engine.weights().items() if name in self._counted}
        layers = {name: block_of(name, blocks) or name.rpartition(".")[0] or name for name in engine.slices}
        numbers = {layer: number for number, layer in enumerate(dict.fromkeys(layers.values()))}
        sums = torch.zeros(3, len(numbers), dtype=torch.float64, device=engine.world.device)
        for row, squares in zip(sums, (self._gradients, weights, self._updates), strict=True):
            for name, value in squares.items():
                row[numbers[layers[name]]] += value.to(row.device)
        gradients, *others = _reduced(sums, engine)
        # The optimizer has seen the gradient times one factor, for clipping, the loss scale and the number of ranks.
        factor = grad_norm**2 / (sum(gradients) or 1)
        rows = zip(numbers, gradients, *others, strict=True)
        return {
            layer: {"grad_norm": (factor * gradient) ** 0.5, "weight_norm": weight**0.5, "update_norm": update**0.5}
            for layer, gradient, weight, update in rows
        }


def merged(*parts: ByLayer) -> ByLayer:
    return {layer: {k: v for part in parts for k, v in part.get(layer, {}).items()} for each in parts for layer in each}


def _squares(values: Tensor) -> Tensor:
    """On CPU a norm in fp32 loses digits."""
    return torch.linalg.vector_norm(values, dtype=torch.float64 if values.is_cpu else torch.float32).double().square()


def _reduced(values: Tensor, engine: Engine, operation: Any = dist.ReduceOp.SUM) -> list[Any]:
    if engine.world.size > 1 and values.numel():
        dist.all_reduce(values, operation)
    return values.tolist()


@contextmanager
def logging_layers(
    run: Run, engine: Engine, timeline: Timeline, step: int, micro_batches: Callable[[], Iterable[MicroBatch]]
) -> Iterator[None]:
    """A `StepObserver` that adds the layers to the run's metrics as often as `log.layers` says."""
    interval = run.config.log.layers
    if (
        not interval
        or len({times_reached(interval, timeline.planned(at), run.total_steps) for at in (step - 1, step)}) == 1
    ):
        yield
        return
    activations, norms = Activations(engine).measure(micro_batches()), UpdateNorms(engine)
    with norms.watching():
        yield
    loads = load_figures(run.expert_loads, engine.model)
    for layer, values in merged(norms.measure(run.metrics["train/grad_norm"]), activations, loads).items():
        run.metrics |= {f"layers/{layer}/{name}": value for name, value in values.items()}
