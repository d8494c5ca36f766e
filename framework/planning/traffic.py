"""What a rank sends in a step."""

from typing import NamedTuple

from framework.engine.config import EngineConfig
from framework.model.cost import Cost
from framework.model.recompute import is_among_recomputed


class Flow(NamedTuple):
    """The bytes that a rank sends within one kind of group."""

    bytes: float
    size: int
    stride: int = 1
    """The distance between the group's ranks."""
    is_ring: bool = True
    """A ring leaves each node only once, through all of its ranks' cards. In an exchange each rank sends for itself."""

    @classmethod
    def within(cls, size: int, payload: float, stride: int = 1, *, is_ring: bool = True) -> "Flow":
        """A rank keeps its own share of the payload."""
        return cls(payload * (size - 1) / size, size, stride, is_ring)


class Traffic(NamedTuple):
    overlapping: list[Flow]
    """Weights, gradients and a pipeline's streams, which travel while the device computes."""
    waited_for: list[Flow]

    @property
    def total(self) -> int:
        return int(sum(flow.bytes for flow in self.overlapping + self.waited_for))


def traffic_of(cost: Cost, engine: EngineConfig) -> Traffic:
    """`cost` is of the rank's stage."""
    return Traffic([*_of_weights(cost, engine), _of_pipeline(cost, engine)], _of_activations(cost, engine))


def tokens_of(cost: Cost, engine: EngineConfig) -> int:
    """The tokens of one rank in a step."""
    return engine.accumulation * engine.micro_batch * cost.seq_len // engine.dims.sequence


def _of_weights(cost: Cost, engine: EngineConfig) -> list[Flow]:
    dims, stage, value = engine.dims, engine.sharding.stage, engine.dtype.itemsize
    passes = engine.accumulation if dims.pipeline == 1 else 1
    if not dims.fsdp:
        gathered = 2 * passes * cost.parameters if stage == 3 else cost.trainable if stage else 0
        return [Flow.within(dims.ranks, 4 * cost.trainable * (passes if stage >= 2 else 2) + value * gathered)]
    spread = [each.expert // dims.expert if dims.expert > 1 else 0 for each in (cost.weights, cost.trained_weights)]
    dense = [each.gathered(dims) - own for each, own in zip((cost.weights, cost.trained_weights), spread, strict=True)]
    in_blocks = sum(block.parameters.gathered(dims) for block in cost.blocks) - spread[0]
    outside, unsplit = dense[0] - in_blocks, dense[1] - cost.trained_weights.tensor // dims.tensor
    once, twice = (1, 1) if engine.saving.stays_gathered or dims.pipeline > 1 else (passes, 2 * passes)
    gathered = twice * (1 if engine.fp8 else value) * in_blocks + once * value * outside
    return [
        Flow.within(dims.shard, gathered + 4 * passes * dense[1], dims.tensor),
        Flow.within(dims.expert_shard, twice * value * spread[0] + 4 * passes * spread[1], dims.expert),
        Flow.within(dims.tensor, 2 * 4 * unsplit / dims.shard),
        Flow.within(dims.replicate, 2 * 4 * cost.trained_weights.held(dims), dims.stage_ranks // dims.replicate),
    ]


def _of_pipeline(cost: Cost, engine: EngineConfig) -> Flow:
    """Each chunk sends its stream on and its gradient back, but for one of each at the two ends."""
    dims, layout = engine.dims, engine.layout
    stream = engine.dtype.itemsize * tokens_of(cost, engine) * cost.width / (dims.tensor if layout.splits_tokens else 1)
    sent = stream * (2 * layout.interleave - (dims.pipeline <= 2)) * (dims.pipeline > 1)
    return Flow(sent, dims.pipeline, dims.stage_ranks, is_ring=False)


def _of_activations(cost: Cost, engine: EngineConfig) -> list[Flow]:
    dims, each = engine.dims, engine.dtype.itemsize * tokens_of(cost, engine)
    # Beside the blocks: the embedding's sum, and gathering the last block's tokens.
    reduced, exchanged, routed = (2 + engine.layout.splits_tokens) * cost.width / dims.pipeline, 0.0, 0.0
    for block in cost.blocks:
        passes, has_experts = 2 + is_among_recomputed(block.name, engine.saving.recomputed), block.parameters.expert > 0
        joined = has_experts * (engine.layout.splits_tokens + (dims.expert > 1)) * cost.width / 2
        reduced += passes * (block.reduced_values + joined)
        exchanged += passes * cost.attention_values / (dims.tensor if cost.splits_heads else 1)
        routed += has_experts * (2 * passes + 1) * cost.experts_per_token * cost.width / dims.tensor
    return [
        Flow.within(dims.tensor, 2 * each * reduced),
        Flow.within(dims.sequence, each * exchanged, dims.tensor, is_ring=False),
        Flow.within(dims.expert, each * routed, is_ring=False),
    ]
