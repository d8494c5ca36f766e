"""A model's sizes and work, from its shapes alone."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from transformers import PreTrainedModel

from framework.config import Config
from framework.distributed.parallel_dims import ParallelDims
from framework.model.mtp import mtp_of
from framework.model.parallel.layout import Layout
from framework.model.parallel.plans import expert_plan, splits_heads, tensor_plan
from framework.model.routers import routers_of
from framework.model.structure import (
    block_of,
    blocks_of,
    expert_count,
    experts_per_token,
    head_of,
    layer_sizes,
    parameter_roles,
    parts_of,
)

_REUSE_DISTANCE = 10**9
"""DeepSpeed's default, in parameters."""
_SHARE_AN_INPUT = ("k_proj.weight", "v_proj.weight", "gate_proj.weight", "w3.weight")
"""The layers that read the same values as another layer does."""
_FOLLOW_A_GATE = ("down_proj", "down_proj.weight", "w2.weight")
_JOIN_THE_HEADS = ("qkv_proj.weight", "query_key_value.weight", "Wqkv.weight")
_FOLLOWS_ATTENTION = re.compile(r"(\.o_proj|\.out_proj|attention\.dense|attn\.(dense|c_proj))\.weight$")
_HEAD_NORM = re.compile(r"(?<=\.)([qk])_(?:layer)?norm\.weight$")
_SCAN_COPIES = 8
"""Of each channel's value. One of them stands for the states, of which `kernels/mamba.py` keeps one for each chunk."""


class Divisible(NamedTuple):
    """A number of values, by the axis of parallelism that would divide them."""

    whole: int = 0
    tensor: int = 0
    expert: int = 0

    @classmethod
    def of(cls, parts: list[tuple[str, int]]) -> Self:
        return cls(*(sum(size for axis, size in parts if axis == field) for field in cls._fields))

    @property
    def total(self) -> int:
        return sum(self)

    def gathered(self, dims: ParallelDims) -> int:
        """How many of these weights a rank computes with."""
        return self.whole + self.tensor // dims.tensor + self.expert // dims.expert

    def held(self, dims: ParallelDims) -> int:
        """How many of these weights FSDP2 leaves to a rank between its passes."""
        experts = dims.expert * dims.expert_shard if dims.expert > 1 else dims.shard
        return (self.whole + self.tensor // dims.tensor) // dims.shard + self.expert // experts

    def computed(self, dims: ParallelDims) -> int:
        """How many of a token's values a rank has. Tensor-parallel ranks share out the tokens that go to experts."""
        return self.whole + self.tensor // dims.tensor + self.expert // (dims.tensor if dims.expert > 1 else 1)


@dataclass(frozen=True)
class BlockCost:
    """All but `name` and `parameters` is for one token."""

    name: str
    parameters: Divisible
    flops: Divisible
    attention_flops: int
    """The part of those that is attention's own."""
    matmul_values: Divisible
    """What its matmuls read and write. A compiled block keeps only these for its backward pass."""
    cheap_values: Divisible
    """Those of them that a norm or an activation function has made, and that a lean block makes again."""
    other_values: Divisible
    """What its activation functions keep beside them."""
    norm_values: Divisible
    """What goes through norms that are written out in steps, which keep it once more, and also in fp32."""
    backward_values: Divisible
    """What its backward pass has beside those: two gradients of the widest matmul's size, and the adapters' own."""
    scan_values: int
    """What a state-space scan keeps, in fp32."""
    selected_values: int
    """What selective checkpointing keeps: the results of attention, and of the layers that do not widen."""
    reduced_values: int
    """What tensor-parallel ranks sum in each pass. Values that they only gather count half."""
    expert_values: int
    """What split experts keep: the results of their first matmul."""


@dataclass(frozen=True)
class Cost:
    seq_len: int
    device: str
    weights: Divisible
    trained_weights: Divisible
    optimizer_values: Divisible
    """Two for each of AdamW's parameters, and one for each of Muon's."""
    active_parameters: int
    """Those that a token uses, which leaves out the experts that it is not sent to."""
    largest_part: int
    """The most parameters that ZeRO-3 gathers at once."""
    vocabulary: int
    width: int
    blocks: tuple[BlockCost, ...]
    attention_values: int
    """A token's queries, keys, values and results in one block."""
    splits_heads: bool
    """Whether tensor parallelism divides those."""
    experts_per_token: int
    scores: int
    """A token's attention scores in one block, or 0 if a fused kernel never stores them."""
    score_bytes: int
    """What a block that is not compiled keeps for each of them."""
    head_flops: int
    tables: Divisible
    """The parameters of the embedding, and as many as the head has."""
    is_tied: bool

    @classmethod
    def of(cls, meta_model: nn.Module, seq_len: int, config: Config | None = None, device: str | None = None) -> Self:
        """`device` is a type, by default this machine's."""
        config, device = config or Config(), device or ("cuda" if torch.cuda.is_available() else "cpu")
        shape: Any = getattr(meta_model, "config", None)
        shape = shape.get_text_config() if hasattr(shape, "get_text_config") else shape
        embeddings = [module.weight for module in meta_model.modules() if isinstance(module, nn.Embedding)]
        head = getattr(head_of(meta_model), "weight", embeddings[0] if embeddings else None)
        vocabulary, width = (0, 0) if head is None else head.shape
        has_plans = isinstance(meta_model, PreTrainedModel)
        styles = tensor_plan(meta_model) | expert_plan(meta_model) if has_plans else {}
        tables = [name for name, p in meta_model.named_parameters() if p is head or any(p is e for e in embeddings[:1])]
        styles |= dict.fromkeys(tables if has_plans and not config.model.lora else (), "vocabulary_wise")
        experts, parameters, mtp = (
            experts_per_token(meta_model),
            dict(meta_model.named_parameters()),
            mtp_of(meta_model),
        )
        names = parts_of(meta_model)
        attention = 6 * _attention_width(shape, width) * seq_len  # Causal attention does half of the full square.
        blocks = [
            _block_cost(name, block, {n: parameters[n] for n in names.get(name, [])}, styles, experts, width, attention)
            for name, block in blocks_of(meta_model)
        ]
        roles, single = parameter_roles(meta_model), {"matrix"} if config.optimizer.name == "muon" else set()
        sizes = [(_axis(styles.get(name)), p.numel(), roles.get(p)) for name, p in parameters.items()]
        heads = max(layer_sizes(shape, "num_attention_heads"), default=0)
        dropout = any(getattr(shape, key, None) for key in ("attention_dropout", "attn_pdrop"))
        eager = "eager" in (config.model.attention, getattr(shape, "_attn_implementation", None))
        return cls(
            seq_len,
            device,
            weights=Divisible.of([(axis, size) for axis, size, _ in sizes]),
            trained_weights=Divisible.of([(axis, size) for axis, size, role in sizes if role]),
            optimizer_values=Divisible.of(
                [(a, size * (1 if role in single else 2)) for a, size, role in sizes if role]
            ),
            active_parameters=_active_parameters(meta_model),
            largest_part=max([*(block.parameters.total for block in blocks), *(size for _, size, _ in sizes)]),
            vocabulary=vocabulary,
            width=width,
            blocks=tuple(blocks),
            attention_values=_attention_values(shape, width),
            splits_heads=splits_heads(styles),
            experts_per_token=experts,
            scores=seq_len * heads if eager or (dropout and device == "cpu") else 0,  # The CPU's kernel has no dropout.
            score_bytes=12 if dropout else 8 if getattr(shape, "attn_logit_softcapping", None) else 6,
            head_flops=0 if head is None else _passes(head) * head.numel() * (1 + (len(mtp.layers) if mtp else 0)),
            tables=Divisible.of([(_axis(styles.get(name)), vocabulary * width) for name in tables[:1]]),
            is_tied=len(tables) < 2,
        )

    def of_stage(self, layout: Layout, stage: int) -> Self:
        """The part of the model that a stage of a pipeline holds."""
        blocks = tuple(block for block in self.blocks if layout.stage_of(block.name) == stage)
        has_head, has_mtp = stage == layout.dims.pipeline - 1, any(b.name.startswith("mtp.") for b in self.blocks)
        embeds = stage in layout.embedding_stages(has_mtp=has_mtp)
        absent = [block.parameters for block in self.blocks if layout.stage_of(block.name) != stage]
        absent += [self.tables] * (not (embeds or has_head) if self.is_tied else 2 - embeds - has_head)
        kept = [1 - sum(gone) / (whole or 1) for whole, *gone in zip(self.weights, *absent, strict=True)]
        sizes: dict[str, Any] = {
            name: Divisible(*(round(size * share) for size, share in zip(getattr(self, name), kept, strict=True)))
            for name in ("weights", "trained_weights", "optimizer_values")
        }
        return replace(self, blocks=blocks, head_flops=self.head_flops * has_head, **sizes)

    @property
    def parameters(self) -> int:
        return self.weights.total

    @property
    def trainable(self) -> int:
        return self.trained_weights.total

    @property
    def moments(self) -> int:
        return self.optimizer_values.total

    @property
    def outside_blocks(self) -> int:
        """The parameters of the embedding, the head and the like."""
        return self.parameters - sum(block.parameters.total for block in self.blocks)

    @property
    def flops_per_token(self) -> int:
        """The FLOPs of the forward and backward passes, without recomputation."""
        return self.head_flops + sum(block.flops.total for block in self.blocks)

    @property
    def bucket_parameters(self) -> int:
        """How many gradients ZeRO reduces at once.

        That is enough for the network, and so few that a bucket leaves while the backward pass still runs.
        """
        return min(self.trainable // 8, 2**26)

    @property
    def live_parameters(self) -> int:
        """What ZeRO-3 may hold gathered. Its prefetching stops at this limit.

        The last blocks stay for the backward pass. Beside them are one that runs, the next, and one on its way out.
        """
        return _REUSE_DISTANCE + 3 * self.largest_part


def _passes(weight: torch.Tensor) -> int:
    """FLOPs for each value: two forward, two for the input's gradient, and two for its own."""
    return 6 if weight.requires_grad else 4


def _active_parameters(model: nn.Module) -> int:
    mixtures = {router.name.rpartition(".")[0] for router in routers_of(model)}
    routed = re.compile(r"(?<!shared_)experts\.(?!router)|\.(in|out)put_linear")
    sizes = [(p.numel(), block_of(name, mixtures) and routed.search(name)) for name, p in model.named_parameters()]
    in_experts, experts = sum(size for size, is_routed in sizes if is_routed), expert_count(model) or 1
    return sum(size for size, _ in sizes) - in_experts * (experts - experts_per_token(model)) // experts


def _axis(style: str | None) -> str:
    return "expert" if style == "grouped_gemm" else "tensor" if style and "wise" in style else "whole"


def _block_cost(
    block_name: str,
    block: nn.Module,
    parameters: dict[str, nn.Parameter],
    styles: dict[str, str],
    experts: int,
    width: int,
    attention_flops: int,
) -> BlockCost:
    flops, matmul, other, norms, adapted, cheap = [], [], [], [], [], []
    scanned, reduced, inner = 0, 0, 0
    for name, p in parameters.items():
        style = styles.get(name, "")
        if name.endswith("A_log"):
            scanned += _SCAN_COPIES * len(p)
        elif (normed := _HEAD_NORM.sub(r"\1_proj.weight", name)) != name and normed in parameters:
            norms.append((_axis(styles.get(normed)), len(parameters[normed])))
            matmul.append(norms[-1])
            cheap.append(norms[-1])
        elif p.ndim >= 2 and "conv" not in name:
            copies, axis = experts if p.ndim == 3 else 1, _axis(style)  # Experts are stacked along a third dimension.
            flops.append((axis, _passes(p) * copies * p.shape[-2] * p.shape[-1]))
            if "lora_" in name:  # An adapter shares the values that its layer keeps.
                adapted.append((axis, max(p.shape)))
                continue
            name = name.replace(".base_layer", "")
            inputs = "whole" if style.startswith("colwise") else axis, copies * p.shape[-1]
            outputs = axis if style in ("colwise", "grouped_gemm") else "whole", copies * p.shape[-2]
            matmul += [outputs] if name.endswith(_SHARE_AN_INPUT) else [inputs, outputs]
            cheap += [] if name.endswith(_SHARE_AN_INPUT) or _FOLLOWS_ATTENTION.search(name) else [inputs]
            if name.endswith(_JOIN_THE_HEADS):  # The queries and keys are kept again, once they are rotated.
                matmul.append((outputs[0], (outputs[1] + width) // 2))
            if name.endswith(_FOLLOW_A_GATE):  # Experts' results are kept again, back in the order of the tokens.
                other += [inputs, outputs] if p.ndim == 3 else [inputs]
            joins = style.startswith("colwise") and style != "colwise"
            reduced += len(p) * style.startswith("rowwise") + len(p) // 2 * joins
            inner += copies * p.shape[-2] * p.shape[-1] // width * (axis == "expert" and "down" not in name)
    widest = max(matmul, key=lambda each: each[1], default=("whole", 0))
    on_the_stream = [each for each in block.children() if "norm" in type(each).__name__.lower()]
    norms += [("whole", width) for each in on_the_stream if not isinstance(each, nn.LayerNorm)]
    kinds = [type(module).__name__.lower() for module in block.modules()]
    if "newgeluactivation" in kinds:  # GPT-2's is written out in steps, each of which keeps its input.
        other.append(("whole", 12 * width))
    if has_attention := any("attention" in kind for kind in kinds):
        flops.append(("tensor" if splits_heads(styles) else "whole", attention_flops))
        # With one norm, attention and the MLP share their input and their sum. A third or a fourth keeps its input.
        matmul.append(("whole", width * (-2 if len(on_the_stream) == 1 else len(on_the_stream[2:]))))
    layers = (layer for layer in block.modules() if isinstance(layer, nn.Linear))
    return BlockCost(
        block_name,
        Divisible.of([(_axis(styles.get(name)), p.numel()) for name, p in parameters.items()]),
        Divisible.of(flops),
        attention_flops * has_attention,
        Divisible.of(matmul),
        Divisible.of(cheap),
        Divisible.of(other),
        Divisible.of(norms),
        Divisible.of([widest, widest, *adapted]),
        scan_values=scanned,
        selected_values=width + sum(layer.out_features for layer in layers if layer.out_features <= layer.in_features),
        reduced_values=reduced,
        expert_values=inner,
    )


def _attention_width(shape: Any, width: int) -> int:
    """The heads together may be wider or narrower than the model."""
    sizes = layer_sizes(shape, "v_head_dim") or layer_sizes(shape, "head_dim")
    return max(layer_sizes(shape, "num_attention_heads"), default=0) * max(sizes, default=0) or width


def _attention_values(shape: Any, width: int) -> int:
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    heads, shared, size = (max(layer_sizes(shape, name), default=0) for name in names)
    return heads and 2 * (heads + (shared or heads)) * (size or width // heads)
