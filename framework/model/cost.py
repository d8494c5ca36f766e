"""Estimates of a model's work and memory, from its shapes alone."""

from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from framework.model.structure import blocks_of, head_of


@dataclass(frozen=True)
class Memory:
    """Bytes on one device."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int
    workspace: int

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.optimizer + self.activations + self.workspace


@dataclass(frozen=True)
class Sharding:
    """How the model's state is spread."""

    ranks: int = 1
    stage: int = 0
    offload_optimizer: bool = False
    offload_parameters: bool = False
    secondary_ranks: int | None = None
    """Under hierarchical partitioning, the ranks that share a second copy of the weights."""


@dataclass(frozen=True)
class Cost:
    seq_len: int
    parameters: int
    trainable: int
    largest_part: int
    """The most parameters that ZeRO-3 gathers at once."""
    vocabulary: int
    width: int
    block_activations: tuple[int, ...]
    """The values that each block keeps for its backward pass, for one token."""
    flops_per_token: int
    """Of training: forward and backward, without recomputation."""

    @classmethod
    def of(cls, skeleton: nn.Module, seq_len: int) -> Self:
        config: Any = getattr(skeleton, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        chosen = getattr(config, "num_experts_per_tok", None) or 1
        embeddings = [module.weight for module in skeleton.modules() if isinstance(module, nn.Embedding)]
        head = getattr(head_of(skeleton), "weight", embeddings[0] if embeddings else None)
        vocabulary, width = (0, 0) if head is None else head.shape
        flops = 0 if head is None else (6 if head.requires_grad else 4) * head.numel()
        activations, parts = [], [p.numel() for p in skeleton.parameters()]
        for _, block in blocks_of(skeleton):
            kept = 0
            for name, p in block.named_parameters():
                if name.endswith("A_log"):  # A state-space scan keeps a few copies of its state for each token.
                    kept += 4 * p.numel()
                elif p.ndim >= 2 and "conv" not in name:
                    copies = chosen if p.ndim == 3 else 1  # Experts are stacked along a third dimension.
                    flops += (6 if p.requires_grad else 4) * copies * p.shape[-2] * p.shape[-1]
                    kept += copies * (p.shape[-2] + p.shape[-1])
            if any("attention" in type(module).__name__.lower() for module in block.modules()):
                flops += 6 * width * seq_len  # Causal attention does half of the full square.
            activations.append(kept * 4 // 3)  # Norms and activation functions keep about a third more.
            parts.append(sum(p.numel() for p in block.parameters()))
        parameters = list(skeleton.parameters())
        total, trainable = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
        return cls(seq_len, total, trainable, max(parts), vocabulary, width, tuple(activations), flops)

    def micro_batches(self, rows: int, capacity: int, sharding: Sharding, **settings: bool) -> list[int]:
        """The divisors of `rows` that fit in `capacity` bytes."""
        divisors = (size for size in range(1, rows + 1) if rows % size == 0)
        return [size for size in divisors if self.memory(sharding, micro_batch=size, **settings).total <= capacity]

    def memory(self, sharding: Sharding, *, half: bool, micro_batch: int, recompute: bool, chunked: bool) -> Memory:
        ranks, stage = sharding.ranks, sharding.stage
        value = 2 if half else 4
        weight = value if stage else 4  # Without ZeRO the weights stay in fp32, under autocast.
        parameters = weight * self.parameters // (ranks if stage == 3 else 1)
        if sharding.offload_parameters:
            parameters = 0
        if sharding.secondary_ranks:
            parameters += weight * self.parameters // sharding.secondary_ranks
        gradients = 4 * self.trainable // (ranks if stage >= 2 else 1)
        optimizer = 12 * self.trainable // ranks if stage else 8 * self.trainable
        if sharding.offload_optimizer:
            optimizer, gradients = 0, gradients if stage == 1 else 0

        tokens, blocks = micro_batch * self.seq_len, self.block_activations
        kept = len(blocks) * self.width + max(blocks, default=0) if recompute else sum(blocks)
        activations = tokens * value * (kept + 4 * self.width)

        logits = (
            min(tokens * self.vocabulary, 2**28) * (4 + value) if chunked else tokens * self.vocabulary * (8 + value)
        )
        workspace = logits + 4 * self.vocabulary * self.width
        if stage:  # A part in flight as weights and as gradients, and the flat gradient that the optimizer is given.
            workspace += (weight + 4) * self.largest_part * (2 if stage == 3 else 1) + (
                optimizer // 3 if stage < 3 else 0
            )
        else:  # Autocast's copy of the weights, and DDP's buckets.
            workspace += (2 * self.parameters if half else 0) + (gradients if ranks > 1 else 0)
        return Memory(parameters, gradients, optimizer, activations, workspace)
