"""The memory that a step needs on one device, from a model's `Cost` and the engine's sharding."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch

from framework.distributed.parallel_dims import Sharding
from framework.model.cost import BlockCost, Cost, Divisible
from framework.model.kernels.cross_entropy import chunk_rows
from framework.model.parallel.layout import Layout
from framework.model.recompute import is_among_recomputed
from framework.plan import Saving

_SUB_GROUP = 10**9
"""DeepSpeed's default `sub_group_size`, in parameters."""
_CUBLAS_BYTES = 3 * 2**25
"""cuBLAS's workspaces: for the forward pass, for the backward pass, and for the recording of a graph."""


@dataclass(frozen=True)
class Memory:
    """Bytes on one device."""

    parameters: int
    gradients: int
    optimizer: int
    """The moments, and the fp32 master weights. Under FSDP2 those count as the parameters."""
    activations: int
    workspace: int
    """What lives briefly: logits, buckets, gathered weights and copies."""

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.optimizer + self.activations + self.workspace


@dataclass(frozen=True)
class MemoryModel:
    cost: Cost
    sharding: Sharding
    half: bool
    selective: bool = False
    """Whether a recomputed block keeps the results of its attention and its narrow matmuls."""
    layout: Layout = Layout()
    rows: int = 1
    """The rows of a rank in a step."""
    autocast: bool = False
    """Whether the weights are in fp32, and with them the sums that pass from block to block."""
    chunked: bool = False
    """Whether the loss is chunked."""
    compiled: bool = False
    """Whether the blocks are compiled, after which they keep less."""
    has_mask: bool = False
    """Whether packed documents need a mask."""
    stage: int | None = None
    """The stage of a pipeline that `cost` is of."""

    @cached_property
    def stages(self) -> list[Self]:
        """Each stage of a pipeline by itself."""
        if (count := self.sharding.dims.pipeline) == 1:
            return [self]
        return [replace(self, cost=self.cost.of_stage(self.layout, at), stage=at) for at in range(count)]

    def of_step(self, micro_batch: int, saving: Saving = Saving()) -> Memory:
        """In a pipeline, the fullest stage counts."""
        by_stage = (each._of_step(micro_batch, saving) for each in self.stages)
        return max(by_stage, key=lambda memory: memory.total)

    def _of_step(self, micro_batch: int, saving: Saving) -> Memory:
        cost, sharding = self.cost, self.sharding
        parameters, gradients, optimizer = self._state()
        tokens = micro_batch * cost.seq_len // sharding.dims.sequence
        passes = self._passes_in_flight(self.rows // micro_batch)
        activations = int(tokens * self._activations(saving, passes) + passes * self._shared_mask(micro_batch))
        fixed = _CUBLAS_BYTES if cost.device == "cuda" else 0
        if sharding.dims.fsdp:
            workspace = self._fsdp_workspace(tokens, activations, saving) + self._messages(tokens, passes)
            return Memory(parameters, gradients, optimizer, activations, fixed + workspace)
        # The optimizer is given a flat copy of the gradient, but only once the activations are gone.
        flat = cost.trainable // sharding.ranks if sharding.stage else 0
        in_update = 4 * (min(flat, _SUB_GROUP) if sharding.stage == 3 else flat)
        if cost.device != "cpu" and sharding.offload_optimizer:
            gradients, optimizer, in_update = gradients if sharding.stage == 1 else 0, 0, 0
        if cost.device != "cpu" and sharding.offload_parameters:
            parameters = 0
        if sharding.secondary_ranks:
            parameters += self._value * cost.parameters // sharding.secondary_ranks
        workspace = fixed + max(self._in_backward(tokens), in_update - activations)
        return Memory(parameters, gradients, optimizer, activations, workspace)

    def offloaded(self) -> int:
        """The bytes that each rank moves from its GPU to host memory."""
        if self.cost.device == "cpu":
            return 0
        sharding, (parameters, _, optimizer) = self.sharding, self._state()
        gradients = 4 * self.cost.trainable // sharding.ranks
        return parameters * sharding.offload_parameters + (gradients + optimizer) * sharding.offload_optimizer

    @property
    def _value(self) -> int:
        return 2 if self.half else 4

    @property
    def is_fused(self) -> bool:
        return self.compiled and self.cost.device == "cuda"

    @property
    def _head_ranks(self) -> int:
        return self.sharding.dims.tensor if self.cost.splits_heads else 1

    def _state(self) -> tuple[int, int, int]:
        """One rank's bytes of parameters, gradients and optimizer state."""
        cost, half, value = self.cost, self.half, self._value
        dims, ranks, stage = self.sharding.dims, self.sharding.ranks, self.sharding.stage
        if dims.fsdp:
            trained = cost.trained_weights.held(dims)
            frozen = cost.weights.held(dims) - trained
            return 4 * trained + value * frozen, 4 * trained, 4 * cost.optimizer_values.held(dims)
        if not stage:  # Under autocast, the weights in half precision are its copies.
            return value * cost.parameters, 4 * cost.trainable, 4 * (half * cost.trainable + cost.moments)
        # In fp32, stage 3's partition is its own master. In half precision, stage 1 keeps both kinds of gradient.
        master = 0 if stage == 3 and not half else cost.trainable
        return (
            value * cost.parameters // (ranks if stage == 3 else 1),
            (6 if half else 4) * cost.trainable if stage == 1 else 4 * cost.trainable // ranks,
            4 * (master + cost.moments) // ranks,
        )

    def _passes_in_flight(self, micro_batches: int) -> float:
        """How many micro-batches' activations a rank has at once. A stage runs ahead of those that follow it."""
        if self.stage is None:
            return 1
        stages, chunks = self.sharding.dims.pipeline, self.layout.interleave
        later, per_round = stages - 1 - self.stage, micro_batches // max(1, micro_batches // stages)
        return min(micro_batches, ((chunks - 1) * per_round + (2 if chunks > 1 else 1) * later + 1) / chunks)

    def _messages(self, tokens: int, passes: float) -> int:
        """A chunk keeps its result until its backward pass, and a few more streams are on their way."""
        return 0 if self.stage is None else int((passes * self.layout.interleave + 4) * tokens * self._stream)

    @property
    def _token_ranks(self) -> int:
        return self.sharding.dims.tensor if self.layout.splits_tokens else 1

    @property
    def _stream(self) -> int:
        """The bytes of a token between two blocks."""
        return (4 if self.autocast else self._value) * self.cost.width // self._token_ranks

    @cached_property
    def _kept(self) -> dict[bool, list[int]]:
        """What each block keeps, by whether it is lean."""
        return {lean: [self._kept_by(block, lean=lean) for block in self.cost.blocks] for lean in (False, True)}

    def _activations(self, saving: Saving, passes: float) -> float:
        """The bytes that the forward passes keep for one token. A block is recomputed once the later ones are freed."""
        cost, kept, peak = self.cost, 0, 0
        for block, whole in zip(cost.blocks, self._kept[saving.lean], strict=True):
            is_recomputed = is_among_recomputed(block.name, saving.recomputed)
            kept += self._stream + self._value * block.selected_values * self.selective if is_recomputed else whole
            peak = max(peak, kept + whole * is_recomputed)
        return (passes - 1) * kept + peak + 4 * self._value * cost.width * bool(cost.head_flops)

    def _kept_by(self, block: BlockCost, *, lean: bool) -> int:
        cost, dims = self.cost, self.sharding.dims
        matmul, other, cheap = block.matmul_values, block.other_values, block.cheap_values
        if dims.expert > 1 and block.expert_values:  # Their result is summed, and their input kept in any case.
            matmul = Divisible(matmul.whole + cost.width, matmul.tensor, block.expert_values)
            other, cheap = other._replace(expert=0), Divisible(cheap.whole - cost.width, cheap.tensor)
        values = matmul.computed(dims) + 2 * cost.width * (self.autocast and self.is_fused)
        values -= lean * (cheap._replace(whole=0) if self.layout.splits_tokens else cheap).computed(dims)
        values -= 2 * (cost.width - cost.width // self._token_ranks)  # The norms' inputs.
        if not self.is_fused:
            norms = block.norm_values._replace(whole=block.norm_values.whole // self._token_ranks)
            values += other.computed(dims) + (2 if self.half else 1) * norms.computed(dims)
        if dims.sequence > 1:  # Attention's result is kept before its exchange and after it.
            values += cost.width // self._head_ranks
        elif self.has_mask and not cost.scores:  # SDPA converts it anew in each block.
            values += cost.seq_len
        each_score = (1 if lean else 2) * self._value if self.is_fused else cost.score_bytes
        return self._value * values + 4 * block.scan_values + each_score * cost.scores // self._head_ranks

    def _gradients_in_a_block(self, tokens: int) -> int:
        widths = (block.backward_values.computed(self.sharding.dims) for block in self.cost.blocks)
        dims, in_mlp = self.sharding.dims, max(widths, default=0)
        in_mlp += 2 * self.cost.experts_per_token * self.cost.width // dims.tensor * (dims.expert > 1)  # In transit.
        in_attention = 2 * self.cost.scores // self._head_ranks - 3 * in_mlp // 2  # The MLP's values are gone by then.
        return self._value * tokens * max(in_mlp, in_attention)

    def _shared_mask(self, micro_batch: int) -> int:
        is_shared = self.has_mask and self.sharding.dims.sequence > 1
        return self._value * micro_batch * self.cost.seq_len**2 if is_shared else 0

    def _logits(self, tokens: int) -> int:
        cost = self.cost
        if not self.chunked:
            return 12 * tokens * cost.vocabulary
        each = self._value if self.is_fused else 6 if self.half else 4
        own = max(1, cost.tables.gathered(self.sharding.dims) // max(1, cost.width))
        return min(tokens, chunk_rows(own, torch.device(cost.device))) * own * each

    def _in_backward(self, tokens: int) -> int:
        """Without FSDP2, the peak comes in the loss, in a block, or while the largest gradient is taken to fp32."""
        cost, value, stage = self.cost, self._value, self.sharding.stage
        block = max((each.parameters.total for each in cost.blocks), default=0)
        head, block, largest = (
            min(size, cost.trainable) for size in (cost.vocabulary * cost.width, block, cost.largest_part)
        )
        in_loss = self._logits(tokens) + 4 * head
        in_block = self._gradients_in_a_block(tokens) + (value + 4) * block * (stage > 0)
        peak = max(in_loss, in_block, (value + 4) * (largest if stage else head))
        if stage and cost.device == "cpu":  # The host's allocator keeps what the loss has freed.
            peak += in_loss
        gathered = min(cost.parameters, cost.live_parameters) + cost.largest_part  # A prefetch arrives in a buffer.
        return peak + 8 * cost.bucket_parameters * (stage > 0) + value * gathered * (stage == 3)

    def _fsdp_workspace(self, tokens: int, activations: int, saving: Saving) -> int:
        """The peak comes in the loss, in the last block's backward pass, or in reducing the embedding."""
        cost, value, dims = self.cost, self._value, self.sharding.dims
        block = max((each.parameters.gathered(dims) for each in cost.blocks), default=0)
        table, share = cost.tables.gathered(dims), cost.trainable / cost.parameters
        head, apart = table * bool(cost.head_flops), bool(self.layout.facts.tables) and not cost.is_tied
        root = 0 if apart else cost.weights.gathered(dims) - sum(each.parameters.gathered(dims) for each in cost.blocks)
        if saving.stays_gathered or self.stage is not None:  # A stage also has whole gradients until it scatters them.
            whole = 0 if self.stage is None else cost.trained_weights.gathered(dims) - cost.trained_weights.held(dims)
            with_head = with_block = value * cost.weights.gathered(dims) + 4 * whole
        else:  # A block is gathered while the one before it is on its way in, and the one after it is on its way out.
            with_head, with_block = value * (root or head + block), value * (root + 2 * block)
        in_loss = with_head + self._logits(tokens) * bool(head) + share * (value + 4 if self.half else 4) * head
        # The head's gradient is on its way out, or else waits for the embedding's.
        leaving = 4 * max(head, block) if apart else value * head + 4 * block
        in_block = with_block + share * (leaving + value * block) + self._gradients_in_a_block(tokens)
        in_root = value * root + share * ((value + 4) * (root or table) + 4 * block) - activations
        return int(max(in_loss, in_block, in_root))
