"""Tensor parallelism, as in Megatron-LM: transformers' plans say which matrices to split, and this computes with them.

Autograd differentiates the sum of the ranks' losses, through collectives whose gradients are exact. So where the ranks
have the same values, each has only a share of their gradient. The shares meet in two reductions a block, and no layer
needs a rule for its backward pass. The engine sums the gradients of the weights that are not split.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.distributed.parallel_utils import ALL_PARALLEL_STYLES
from transformers.distributed.tensor_parallel import ColwiseParallel, RowwiseParallel, apply_tensor_parallelism

from framework.distributed.group import Group, chunk_bounds
from framework.model.parallel.layout import SplitFacts
from framework.model.parallel.plans import tensor_plan
from framework.model.parallel.stream import changing_input, changing_output, stream_in, stream_out
from framework.model.structure import blocks_of, head_of
from framework.system.patching import replaced


@dataclass
class Tokens:
    """Moves a stream (row, position, ...) between all of its tokens and this rank's run of them, with no copy."""

    group: Group
    is_training: bool = False
    are_split: bool = False
    """Whether each rank has only its own tokens between the matmuls. Only training passes do so."""

    def own(self, stream: Tensor) -> Tensor:
        return self._moved(partial(self.group.own, dim=0), stream)

    def own_sum(self, stream: Tensor) -> Tensor:
        return self._moved(self.group.scatter_sum, stream)

    def whole(self, stream: Tensor) -> Tensor:
        return self._moved(self.group.gather, stream)

    def _moved(self, move: Callable[[Tensor], Tensor], stream: Tensor) -> Tensor:
        return move(stream.flatten(0, 1)).unflatten(0, (len(stream), -1))


def split_matrices(model: Any, facts: SplitFacts, mesh: DeviceMesh) -> Tokens:
    """Make DTensors of a meta model's weights, and have its layers communicate."""
    plan, parameters, tokens = tensor_plan(model), dict(model.named_parameters()), Tokens(Group.of(mesh))
    apply_tensor_parallelism(model, mesh, {n: s for n, s in plan.items() if n in parameters or s == "local_params"})
    stack = list(model.get_submodule(facts.stack)) if facts.last_layers else []
    last = {layer for block in stack for name, layer in block.named_modules() if name in facts.last_layers}
    for name, layer in model.named_modules():
        if isinstance(style := ALL_PARALLEL_STYLES.get(plan.get(name)), ColwiseParallel):
            layer.forward = _by_outputs(layer, tokens.group, joins=style.output_layouts == Replicate())
        elif isinstance(style, RowwiseParallel):
            layer.forward = _by_inputs(layer, tokens, cuts=style.input_layouts == Replicate(), is_last=layer in last)
    if stack:
        split_tokens(stack, tokens)
    for module in filter(None, [*(block for _, block in blocks_of(model)), head_of(model)]):
        module.register_forward_pre_hook(partial(_average_gradient, tokens), with_kwargs=True)
    if facts.tables:
        _split_vocabulary(mesh, tokens.group, *map(model.get_submodule, facts.tables))
    return tokens


def _average_gradient(tokens: Tokens, _module: nn.Module, arguments: Any, named: dict[str, Any]) -> Any:
    """A callback that takes a gradient expects all of it. That is the mean of the shares, and a share too."""

    def averaging(stream: Tensor) -> Tensor:
        (same := stream.view_as(stream)).register_hook(lambda share: tokens.group.sum(share) / tokens.group.size)
        return same

    is_asked = torch.is_grad_enabled() and not tokens.is_training and stream_in(arguments, named).requires_grad
    return changing_input(averaging, arguments, named) if is_asked else None


def local(parameter: Any) -> Any:
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter


def _multiply(layer: Any, values: Tensor, bias: Tensor | None) -> Tensor:
    """A layer may have a `multiply` of its own, as in fp8."""
    return getattr(layer, "multiply", F.linear)(values, local(layer.weight), bias)


def _by_outputs(layer: Any, group: Group, *, joins: bool) -> Callable[[Tensor], Tensor]:
    def forward(values: Tensor) -> Tensor:
        own = _multiply(layer, values, local(layer.bias))
        return group.join(own, -1, layer.out_features) if joins else own

    return forward


def _by_inputs(layer: Any, tokens: Tokens, *, cuts: bool, is_last: bool) -> Callable[[Tensor], Tensor]:
    def forward(values: Tensor) -> Tensor:
        share = _multiply(layer, tokens.group.own(values, -1) if cuts else values, None)
        total = tokens.own_sum(share) if is_last and tokens.are_split else tokens.group.sum(share)
        return total if layer.bias is None else total + local(layer.bias)

    return forward


def parts_with_matrices(block: nn.Module) -> list[nn.Module]:
    """A block's attention and its MLP, or what it has in their place."""
    return [part for part in block.children() if any(parameter.ndim > 1 for parameter in part.parameters())]


def split_tokens(stack: list[nn.Module], tokens: Tokens) -> ExitStack:
    """Until the result is closed, and while `tokens.are_split`, the blocks' norms and sums see only a rank's own."""

    def enter(_: nn.Module, arguments: Any, named: Any) -> Any:
        return changing_input(tokens.own, arguments, named) if tokens.are_split else None

    def leave(_: nn.Module, __: Any, result: Any) -> Any:
        return changing_output(tokens.whole, result) if tokens.are_split else None

    changes = ExitStack()
    changes.enter_context(stack[0].register_forward_pre_hook(enter, with_kwargs=True))
    changes.enter_context(stack[-1].register_forward_hook(leave))
    for part in (part for block in stack for part in parts_with_matrices(block)):
        part.forward = _on_all_tokens(part.forward, tokens)
        changes.callback(delattr, part, "forward")
    return changes


def _on_all_tokens(original: Callable[..., Any], tokens: Tokens) -> Callable[..., Any]:
    def forward(*arguments: Any, **named: Any) -> Any:
        if not tokens.are_split:
            return original(*arguments, **named)
        width = stream_in(arguments, named).shape[1]
        arguments, named = changing_input(tokens.whole, arguments, named)
        result = original(*arguments, **named)
        return result if stream_out(result).shape[1] == width else changing_output(tokens.own, result)

    return forward


@contextmanager
def computing_with(layer: nn.Module, change: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Within this, the layer has `change(name, parameter)` in place of each of its parameters."""
    changed = {name: each if each is None else change(name, each) for name, each in layer._parameters.items()}
    with replaced(layer, "_parameters", changed):
        yield


def _split_vocabulary(mesh: DeviceMesh, group: Group, embedding: Any, head: Any) -> None:
    """Each rank has a run of the tokens' rows. The chunked loss finds it in the head's `vocabulary`."""
    if min(len(embedding.weight), len(head.weight)) < group.size**2:  # A rank might have no row.
        return
    split: dict[Tensor, nn.Parameter] = {}
    for table in (embedding, head):
        for name, whole in list(table.named_parameters(recurse=False)):
            own = DTensor.from_local(group.own(whole, 0), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
            setattr(table, name, split.setdefault(whole, nn.Parameter(own.detach(), whole.requires_grad)))
    (first, rows), size = chunk_bounds(len(embedding.weight), group.size, group.rank), len(head.weight)
    padding = embedding.padding_idx
    embedding.padding_idx = padding - first if padding in range(first, first + rows) else None
    head.vocabulary = group, chunk_bounds(size, group.size, group.rank)[0]

    def call(table: Any, values: Tensor) -> Tensor:
        with computing_with(table, lambda _, parameter: local(parameter)):
            return type(table).forward(table, values)

    def embed(ids: Tensor) -> Tensor:
        own = (ids - first).clamp(0, rows - 1)
        return group.sum(call(embedding, own).where((own + first == ids)[..., None], 0))

    def score(hidden: Tensor) -> Tensor:
        result = call(head, hidden)
        return result if getattr(head, "computes_loss", False) else group.join(result, -1, size)

    embedding.forward, head.forward = embed, score
