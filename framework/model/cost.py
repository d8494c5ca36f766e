"""Estimates of a model's work and memory, from its shapes alone."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedModel

from framework.config import Config
from framework.config.schema import ModelConfig
from framework.distributed.parallel_dims import Sharding
from framework.model.loss.cross_entropy import CHUNK_ELEMENTS
from framework.model.structure import blocks_of, head_of, is_stock, parameter_roles

# As DeepSpeed's defaults and the files in ds_configs/ have them, in parameters.
_BUCKET, _SUB_GROUP, _REUSE_DISTANCE = 2**26, 10**9, 10**9
_SHARE_AN_INPUT = ("k_proj.weight", "v_proj.weight", "gate_proj.weight")
"""These read the same values as another layer does."""


@dataclass(frozen=True)
class Memory:
    """Bytes on one device."""

    parameters: int
    gradients: int
    optimizer: int
    """The moments, and the fp32 master weights."""
    activations: int
    workspace: int
    """What lives briefly: logits, buckets, gathered weights and copies."""

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.optimizer + self.activations + self.workspace


@dataclass(frozen=True)
class Cost:
    seq_len: int
    device: str
    parameters: int
    trainable: int
    moments: int
    """The values that the optimizer keeps: two for each of AdamW's parameters, and one for each of Muon's."""
    largest_part: int
    """The most parameters that ZeRO-3 gathers at once."""
    vocabulary: int
    width: int
    block_activations: tuple[int, ...]
    """The values that each block keeps for its backward pass, for one token."""
    compiled_activations: tuple[int, ...]
    """The same for compiled blocks, which keep only what their matmuls read and write."""
    selected_activations: int
    """Those of them, in all blocks together, that selective checkpointing keeps."""
    score_bytes: int
    """What each block keeps beside them where attention has no fused kernel."""
    flops_per_token: int
    """The FLOPs of the forward and backward passes, without recomputation."""
    chunked: bool
    """Whether the loss is expected to be chunked. Only a model with weights can be probed for that."""
    compiled: bool = False
    """Whether the blocks are expected to be compiled, after which they keep less."""

    @classmethod
    def of(cls, meta_model: nn.Module, seq_len: int, config: Config | None = None, device: str | None = None) -> Self:
        """`device` is a type, by default this machine's."""
        config, device = config or Config(), device or ("cuda" if torch.cuda.is_available() else "cpu")
        shape: Any = getattr(meta_model, "config", None)
        shape = shape.get_text_config() if hasattr(shape, "get_text_config") else shape
        embeddings = [module.weight for module in meta_model.modules() if isinstance(module, nn.Embedding)]
        head = getattr(head_of(meta_model), "weight", embeddings[0] if embeddings else None)
        vocabulary, width = (0, 0) if head is None else head.shape
        blocks = [block for _, block in blocks_of(meta_model)]
        work = [_per_token(block, getattr(shape, "num_experts_per_tok", None) or 1, width, seq_len) for block in blocks]
        roles = parameter_roles(meta_model)
        single = {"matrix"} if config.optimizer.name == "muon" else set()
        return cls(
            seq_len,
            device,
            parameters=_size(meta_model),
            trainable=sum(p.numel() for p in roles),
            moments=sum(p.numel() * (1 if role in single else 2) for p, role in roles.items()),
            largest_part=max([*map(_size, blocks), *(p.numel() for p in meta_model.parameters())]),
            vocabulary=vocabulary,
            width=width,
            block_activations=tuple(kept for kept, _, _ in work),
            compiled_activations=tuple(kept for _, kept, _ in work),
            selected_activations=sum(_selected(block, width) for block in blocks),
            score_bytes=seq_len * _bytes_per_key(shape, config.model.attention, device),
            flops_per_token=sum(flops for _, _, flops in work) + (0 if head is None else _passes(head) * head.numel()),
            chunked=_expects_chunked_loss(meta_model, config.model),
        )

    @property
    def live_parameters(self) -> int:
        """What ZeRO-3 may hold gathered. Its prefetching stops at this limit.

        The last blocks stay for the backward pass. Beside them are one that runs, the next, and one on its way out.
        """
        return _REUSE_DISTANCE + 3 * self.largest_part

    def micro_batches(self, rows: int, capacity: float, sharding: Sharding, **settings: Any) -> list[int]:
        """The divisors of `rows` that fit in `capacity` bytes."""
        divisors = (size for size in range(1, rows + 1) if rows % size == 0)
        return [size for size in divisors if self.memory(sharding, micro_batch=size, **settings).total <= capacity]

    def memory(self, sharding: Sharding, *, half: bool, micro_batch: int, recompute: bool | str) -> Memory:
        parameters, gradients, optimizer = self._state(sharding, half)
        tokens, value = micro_batch * self.seq_len, 2 if half else 4
        values = self.compiled_activations if self._is_fused else self.block_activations
        blocks = [value * kept + self.score_bytes for kept in values]
        kept = len(blocks) * value * self.width + max(blocks, default=0) if recompute else sum(blocks)
        kept += value * self.selected_activations if recompute == "selective" else 0
        activations = tokens * (kept + 4 * value * self.width)
        in_backward = self._loss(tokens, half) + self._in_flight(sharding, half)
        # The optimizer is given a flat copy of the gradient, but only once the activations are gone.
        flat = self.trainable // sharding.ranks if sharding.stage else 0
        in_update = 4 * (min(flat, _SUB_GROUP) if sharding.stage == 3 else flat)
        if self.device != "cpu" and sharding.offload_optimizer:
            gradients, optimizer, in_update = gradients if sharding.stage == 1 else 0, 0, 0
        if self.device != "cpu" and sharding.offload_parameters:
            parameters = 0
        if sharding.secondary_ranks:
            parameters += value * self.parameters // sharding.secondary_ranks
        return Memory(parameters, gradients, optimizer, activations, max(in_backward, in_update - activations))

    @property
    def _is_fused(self) -> bool:
        return self.compiled and self.device == "cuda"

    def offloaded(self, sharding: Sharding, *, half: bool) -> int:
        """The bytes that each rank moves from its GPU to host memory."""
        if self.device == "cpu":
            return 0
        parameters, _, optimizer = self._state(sharding, half)
        gradients = 4 * self.trainable // sharding.ranks
        return parameters * sharding.offload_parameters + (gradients + optimizer) * sharding.offload_optimizer

    def _state(self, sharding: Sharding, half: bool) -> tuple[int, int, int]:
        """One rank's bytes of parameters, gradients and optimizer state."""
        ranks, stage = sharding.ranks, sharding.stage
        if not stage:  # Under autocast, the weights in half precision are its copies.
            return (2 if half else 4) * self.parameters, 4 * self.trainable, 4 * (half * self.trainable + self.moments)
        # In fp32, stage 3's partition is its own master. In half precision, stage 1 keeps both kinds of gradient.
        master = 0 if stage == 3 and not half else self.trainable
        return (
            (2 if half else 4) * self.parameters // (ranks if stage == 3 else 1),
            (6 if half else 4) * self.trainable if stage == 1 else 4 * self.trainable // ranks,
            4 * (master + self.moments) // ranks,
        )

    def _loss(self, tokens: int, half: bool) -> int:
        """The logits, and the gradients of the head and the embedding before they are added up."""
        logits = tokens * self.vocabulary
        each = (2 if half else 4) if self._is_fused else 8 if half else 4
        held = min(logits, CHUNK_ELEMENTS[self.device]) * each if self.chunked else 12 * logits
        return held + (6 if half else 8) * self.vocabulary * self.width

    def _in_flight(self, sharding: Sharding, half: bool) -> int:
        if not sharding.stage:
            return 0
        value, bucket = 2 if half else 4, min(self.trainable // 8, _BUCKET)
        reducing = 8 * bucket + (value + 4) * min(self.largest_part, self.trainable)
        gathered = min(self.parameters, self.live_parameters) + self.largest_part  # A prefetch arrives in a buffer.
        return reducing + value * gathered * (sharding.stage == 3)


def _expects_chunked_loss(meta_model: nn.Module, config: ModelConfig) -> bool:
    if config.chunked_loss == "auto" and not config.legacy:
        return is_stock(meta_model)
    return config.chunked_loss is not False and isinstance(meta_model, PreTrainedModel)


def _size(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def _passes(weight: torch.Tensor) -> int:
    """FLOPs for each value: two forward, two for the input's gradient, and two for its own."""
    return 6 if weight.requires_grad else 4


def _per_token(block: nn.Module, experts: int, width: int, seq_len: int) -> tuple[int, int, int]:
    """The values that a block keeps as it is, those that it keeps when compiled, and its FLOPs."""
    kept = shared = flops = 0
    for name, p in block.named_parameters():
        if name.endswith("A_log"):  # A state-space scan keeps a few copies of its state for each token.
            kept += 4 * p.numel()
        elif p.ndim >= 2 and "conv" not in name:
            copies = experts if p.ndim == 3 else 1  # Experts are stacked along a third dimension.
            flops += _passes(p) * copies * p.shape[-2] * p.shape[-1]
            kept += copies * (p.shape[-2] + p.shape[-1]) * ("lora_" not in name)  # An adapter shares its layer's.
            shared += p.shape[-1] if name.endswith(_SHARE_AN_INPUT) else 0
    kinds = [type(module).__name__.lower() for module in block.modules()]
    compiled = kept - shared
    if "newgeluactivation" in kinds:  # GPT-2's is written out in steps, each of which keeps its input.
        kept += 5 * width
    if any("attention" in kind for kind in kinds):
        flops += 6 * width * seq_len  # Causal attention does half of the full square.
    return kept * 4 // 3, compiled, flops  # Norms and activation functions keep about a third more.


def _selected(block: nn.Module, width: int) -> int:
    """The results of attention, and of the layers that do not widen, for one token."""
    layers = (layer for layer in block.modules() if isinstance(layer, nn.Linear))
    return width + sum(layer.out_features for layer in layers if layer.out_features <= layer.in_features)


def _bytes_per_key(shape: Any, attention: str, device: str) -> int:
    """For one query, over all heads. The CPU's fused kernel cannot do dropout."""
    dropout = any(getattr(shape, key, None) for key in ("attention_dropout", "attn_pdrop"))
    eager = "eager" in (attention, getattr(shape, "_attn_implementation", None))
    if not (eager or (dropout and device == "cpu")):
        return 0
    return getattr(shape, "num_attention_heads", 0) * (12 if dropout else 6)
