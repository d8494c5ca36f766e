"""What a rank sends in a step, and a rule of thumb for how long that makes the step."""

from typing import NamedTuple

from framework.engine.config import EngineConfig
from framework.model.cost import Cost
from framework.model.memory import MemoryModel

_FLOPS_PER_BYTE_IN_A_NODE = 2_000
"""A GPU does about this many FLOPs while NVLink moves a byte, as an H100 does at 40% MFU and 200 GB/s."""
_FLOPS_PER_BYTE_BETWEEN_NODES = 16_000
"""The same for a network card of its own, at 25 GB/s."""
_RECOMPUTED = {False: 1.0, "selective": 1.15, True: 4 / 3}


class Flow(NamedTuple):
    """The bytes that a rank sends within one kind of group."""

    bytes: float
    size: int
    stride: int = 1
    """The distance between the group's ranks."""

    @classmethod
    def within(cls, size: int, payload: float, stride: int = 1) -> "Flow":
        """A rank keeps its own share of the payload."""
        return cls(payload * (size - 1) / size, size, stride)

    def flops(self, ranks_on_host: int, *, ring: bool) -> float:
        """The work that would take as long. A `ring` leaves each node only once, through all of its ranks' cards."""
        on_host = max(1, ranks_on_host // self.stride)
        if self.size <= on_host:
            return self.bytes * _FLOPS_PER_BYTE_IN_A_NODE
        return self.bytes * max(_FLOPS_PER_BYTE_IN_A_NODE, _FLOPS_PER_BYTE_BETWEEN_NODES / (on_host if ring else 1))


class Traffic(NamedTuple):
    of_weights: list[Flow]
    """Weights and gradients, which travel while the device computes."""
    of_activations: list[Flow]
    """The device waits for these."""

    @property
    def total(self) -> int:
        return int(sum(flow.bytes for flow in self.of_weights + self.of_activations))


def traffic_of(step: MemoryModel, engine: EngineConfig) -> Traffic:
    return Traffic(_of_weights(step.cost, engine), _of_activations(step, engine))


def step_flops(step: MemoryModel, engine: EngineConfig, ranks_on_host: int) -> float:
    """A step's time, as the FLOPs that a device could do in it. It serves only to compare layouts."""
    cost, dims, traffic = step.cost, engine.dims, traffic_of(step, engine)
    per_token = _RECOMPUTED[step.recompute] * sum(block.flops.computed(dims) for block in cost.blocks)
    computing = _tokens(cost, engine) * (per_token + cost.head_flops / (dims.tensor if step.chunked else 1))
    overlapping = sum(flow.flops(ranks_on_host, ring=True) for flow in traffic.of_weights)
    waiting = sum(flow.flops(ranks_on_host, ring=False) for flow in traffic.of_activations)
    return max(computing, overlapping) + 0.1 * min(computing, overlapping) + waiting  # No overlap is perfect.


def _tokens(cost: Cost, engine: EngineConfig) -> int:
    """The tokens of one rank in a step."""
    return engine.accumulation * engine.micro_batch * cost.seq_len // engine.dims.sequence


def _of_weights(cost: Cost, engine: EngineConfig) -> list[Flow]:
    dims, stage, value, passes = engine.dims, engine.sharding.stage, engine.dtype.itemsize, engine.accumulation
    if not dims.fsdp:
        gathered = 2 * passes * cost.parameters if stage == 3 else cost.trainable if stage else 0
        return [Flow.within(dims.ranks, 4 * cost.trainable * (passes if stage >= 2 else 2) + value * gathered)]

    def gathered_and_reduced(weights: int, trained: int) -> float:
        return passes * (2 * value * weights + 4 * trained)

    spread = [each.expert // dims.expert if dims.expert > 1 else 0 for each in (cost.weights, cost.trained_weights)]
    dense = [each.gathered(dims) - own for each, own in zip((cost.weights, cost.trained_weights), spread, strict=True)]
    unsplit = dense[1] - cost.trained_weights.tensor // dims.tensor
    return [
        Flow.within(dims.shard, gathered_and_reduced(*dense) - passes * value * cost.outside_blocks, dims.tensor),
        Flow.within(dims.expert_shard, gathered_and_reduced(*spread), dims.expert),
        Flow.within(dims.tensor, 2 * 4 * unsplit / dims.shard),
        Flow.within(dims.replicate, 2 * 4 * cost.trained_weights.held(dims), dims.ranks // dims.replicate),
    ]


def _of_activations(step: MemoryModel, engine: EngineConfig) -> list[Flow]:
    cost, dims, value, forwards = step.cost, engine.dims, engine.dtype.itemsize, 2 if step.recompute else 1
    each = value * _tokens(cost, engine)
    # Each layer that is split by its inputs sums its result, and each of the others its input's gradient.
    sums = sum(by_outputs + forwards * by_inputs for by_outputs, by_inputs in (b.split_layers for b in cost.blocks))
    head = engine.accumulation * value * cost.vocabulary * cost.width if step.chunked else 0
    exchanged = len(cost.blocks) * cost.attention_values / (dims.tensor if cost.splits_heads else 1)
    routed = sum(block.parameters.expert > 0 for block in cost.blocks) * cost.experts_per_token * cost.width
    return [
        Flow.within(dims.tensor, 2 * (sums * each * cost.width + head)),
        Flow.within(dims.sequence, (forwards + 1) * each * exchanged, dims.tensor),
        Flow.within(dims.expert, 2 * (forwards + 1) * each * routed / dims.tensor),
    ]
