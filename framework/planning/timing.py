"""How long a step takes, from what its layout computes, moves in memory and sends. docs/planning.md has its error."""

from dataclasses import dataclass

from framework.engine.config import EngineConfig
from framework.engine.hardware import GPUS, Hardware
from framework.model.cost import BlockCost, Cost
from framework.model.memory import MemoryModel
from framework.model.recompute import is_among_recomputed
from framework.planning.traffic import Flow, tokens_of, traffic_of

_MATMULS, _ATTENTION, _MEMORY, _LINKS = 0.56, 0.3, 0.8, 0.8
"""The share of a maker's peak that each kind of work reaches in a long run."""
_FP8_GAIN = 1.7
"""fp8 has twice the peak, and must be cast."""
_PASSES_OVER_VALUES = {True: 3.5, False: 10}
"""How often a block reads or writes the values that it keeps, outside its matmuls, by whether it is compiled."""
_PASS_BYTES, _UPDATE_BYTES = 12, 40
"""What moves in memory for each weight: in a micro-batch, which reads it twice and adds its gradient, and in a step."""
_SELECTIVE = 0.45
"""The share of a forward pass that a selective checkpoint computes again."""
_EXPOSED = 0.1
"""No overlap is perfect."""


@dataclass(frozen=True)
class Rates:
    """What one device does in a second, in FLOPs or in bytes."""

    flops: float
    memory: float
    link: float
    network: float
    ranks_on_host: int

    @classmethod
    def of(cls, hardware: Hardware, precision: str, network: float) -> "Rates":
        """A device that is not known is taken to have the proportions of an H100."""
        gpu, flops = hardware.gpu or GPUS["H100"], hardware.peak_flops(precision) / hardware.ranks
        scale = flops / (gpu.teraflops * 1e12)
        return cls(flops, scale * gpu.memory * 1e9, scale * gpu.link * 1e9, network, hardware.ranks_on_host)

    def seconds(self, flow: Flow) -> float:
        on_host = max(1, self.ranks_on_host // flow.stride)
        across = flow.bytes / (self.network * on_host) if flow.is_ring else flow.bytes / self.network
        return max(flow.bytes / self.link, across * (flow.size > on_host)) / _LINKS


def step_seconds(step: MemoryModel, engine: EngineConfig, rates: Rates) -> float:
    """A pipeline goes at the pace of its slowest stage."""
    return max(_of_stage(stage, engine, rates) for stage in step.stages)


def _of_stage(step: MemoryModel, engine: EngineConfig, rates: Rates) -> float:
    cost, dims, traffic = step.cost, engine.dims, traffic_of(step.cost, engine)
    per_token = sum(_of_block(block, step, engine, rates) for block in cost.blocks) + _of_head(cost, engine, rates)
    computing, sending = tokens_of(cost, engine) * per_token, sum(map(rates.seconds, traffic.overlapping))
    computing += engine.accumulation * _PASS_BYTES * cost.weights.gathered(dims) / (_MEMORY * rates.memory)
    busy = computing + sum(map(rates.seconds, traffic.waited_for))
    busy *= 1 + engine.layout.bubble(engine.accumulation)
    updated = cost.trained_weights.held(dims) if dims.fsdp else cost.trainable / (dims.ranks if engine.zero else 1)
    return max(busy, sending) + _EXPOSED * min(busy, sending) + _UPDATE_BYTES * updated / (_MEMORY * rates.memory)


def _of_block(block: BlockCost, step: MemoryModel, engine: EngineConfig, rates: Rates) -> float:
    dims, flops = engine.dims, block.flops
    attention = block.attention_flops / (dims.tensor if step.cost.splits_heads else 1)
    experts = flops._replace(whole=0, tensor=0).computed(dims)  # They have no fp8.
    matmuls = experts + (flops.computed(dims) - attention - experts) / (_FP8_GAIN if engine.fp8 else 1)
    moved = (
        (_PASSES_OVER_VALUES[step.compiled] + engine.saving.lean / 2)
        * engine.dtype.itemsize
        * block.matmul_values.computed(dims)
    )
    seconds = (matmuls / _MATMULS + attention / _ATTENTION) / rates.flops + moved / (_MEMORY * rates.memory)
    again = is_among_recomputed(block.name, engine.saving.recomputed) * (_SELECTIVE if step.selective else 1)
    return seconds * (1 + again / 3)


def _of_head(cost: Cost, engine: EngineConfig, rates: Rates) -> float:
    """The loss reads the logits twice, and writes their gradient."""
    own = cost.tables.computed(engine.dims) / max(1, cost.tables.total)
    moved = 3 * engine.dtype.itemsize * cost.vocabulary * bool(cost.head_flops)
    return own * (cost.head_flops / (_MATMULS * rates.flops) + moved / (_MEMORY * rates.memory))
