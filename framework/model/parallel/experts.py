"""Expert parallelism: each token is sent to its experts' ranks and back, and little is kept for the backward pass.

A stock model keeps four copies of a token for each of its experts. Here the router's weight scales an expert's inner
values, so that its result is not needed again, and the token is sent once more in the backward pass. Only the first
matmul's result is kept, and no matmul is repeated.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.integrations.moe import _grouped_linear

from framework.distributed.group import Group
from framework.model.kernels.base import compiled_once
from framework.model.loss.model_call import to_device
from framework.model.parallel.plans import expert_plan
from framework.model.parallel.tensor import computing_with, local

_TYPICAL_ROWS = 2**16
"""Compiled kernels are tuned for this many rows, whichever number a job meets first."""


def split_experts(model: Any, mesh: DeviceMesh, tensor_mesh: DeviceMesh) -> list[nn.Module]:
    """Make DTensors of a meta model's experts, and return the modules that hold them."""
    plan, parameters = expert_plan(model), dict(model.named_parameters())
    apply_expert_parallelism(model, mesh, tensor_mesh, {name: plan[name] for name in plan if name in parameters})
    modules = [model.get_submodule(name) for name in plan if name not in parameters]
    for experts in modules:  # Each call exchanges another number of tokens.
        experts.forward = torch.compiler.disable(SplitExperts(experts, Group.of(mesh), Group.of(tensor_mesh)).forward)
    return modules


def fuse_experts(model: nn.Module) -> None:
    """Have split experts compile the work between their exchanges."""
    for module in model.modules():
        if hasattr(module, "fuses"):
            module.fuses = True  # type: ignore[assignment]


class SplitExperts:
    def __init__(self, experts: Any, group: Group, sharers: Group) -> None:
        """`sharers` are the ranks that have the same tokens. Each sends a part of them."""
        self._experts, self._own_forward, self._group, self._sharers = experts, experts.forward, group, sharers
        experts.fuses = False

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The inputs are (token, channel), and twice (token, choice)."""
        experts, tokens, sharers = self._experts, len(hidden), self._sharers
        if sharers.size > 1:
            hidden, chosen, weights = (sharers.own(each, 0) for each in (hidden, chosen, weights))
        run = _run_compiled if experts.fuses and torch.is_grad_enabled() else _run_plainly
        routes = Routes(chosen, weights.detach(), experts.num_experts, self._group, run)
        weights = _Moved.apply(weights.reshape(-1, 1), lambda _: routes.weights[:, None], routes.fetch_choices)
        is_plain = hasattr(experts, "has_gate") and not experts.has_post_expert_norm
        with computing_with(experts, lambda _, parameter: local(parameter)):
            rows = (self._lean if is_plain else self._stock)(hidden, weights, routes)
        result = _Moved.apply(rows.to(hidden.dtype), routes.fetch_tokens, routes.send_tokens)
        return sharers.join(result, 0, tokens) if sharers.size > 1 else result

    def _lean(self, hidden: Tensor, weights: Tensor, routes: "Routes") -> Tensor:
        experts, first = self._experts, "gate_up_proj" if self._experts.has_gate else "up_proj"
        multiply = partial(_multiply, ends=routes.ends, is_transposed=experts.is_transposed)
        biases = [getattr(experts, f"{name}_bias") for name in (first, "down_proj")] if experts.has_bias else []

        def widen(hidden: Tensor, matrices: Tensor) -> Tensor:
            return multiply(routes.sent(hidden), matrices)

        def narrow(inner: Tensor, weights: Tensor, matrices: Tensor) -> Tensor:
            return multiply(routes.run(_activate, experts, inner, weights, varying=(1, 2)), matrices)

        # A checkpoint stops as soon as it has the inputs of its last operation, and so before the matmul.
        again = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
        inner = again(widen, hidden, getattr(experts, first))
        rows = again(narrow, inner + biases[0][routes.experts()] if biases else inner, weights, experts.down_proj)
        return rows + biases[1][routes.experts()] * weights if biases else rows

    def _stock(self, hidden: Tensor, weights: Tensor, routes: "Routes") -> Tensor:
        """Experts of another build compute in their own way. A row of zeros keeps them from having none."""
        parts = routes.sent(hidden), routes.experts()[:, None], weights
        return self._own_forward(*(F.pad(each, (0, 0, 0, 1)) for each in parts))[:-1]


def _run_plainly(function: Callable[..., Any], *arguments: Any, varying: tuple[int, ...] = ()) -> Any:
    return function(*arguments)


def _run_compiled(function: Callable[..., Any], *arguments: Any, varying: tuple[int, ...] = ()) -> Any:
    """The arguments at the places `varying` have any number of rows. One compilation serves all numbers above 1."""
    if any(len(arguments[at]) < 2 for at in varying):
        return function(*arguments)
    for at in varying:
        torch._dynamo.mark_dynamic(arguments[at], 0, hint_override=_TYPICAL_ROWS)
    return compiled_once(function)(*arguments)


def _activate(experts: Any, inner: Tensor, weights: Tensor) -> Tensor:
    return ((experts._apply_gate if experts.has_gate else experts.act_fn)(inner) * weights).to(inner.dtype)


def _multiply(rows: Tensor, matrices: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
    if len(rows):
        return _grouped_linear(rows, matrices, ends, is_transposed=is_transposed)
    return _multiply(F.pad(rows, (0, 0, 0, 1)), matrices, torch.ones_like(ends), is_transposed)[:0]


class Routes:
    """Where each choice of a token goes. A rank's rows arrive by their sender, and are then put in order by expert."""

    def __init__(self, chosen: Tensor, weights: Tensor, experts: int, group: Group, run: Callable[..., Any]) -> None:
        """`experts` is how many each rank has. This is a collective call, in which the host waits for the device."""
        self._group, self._shape, self.run = group, chosen.shape, run
        weights, self._tokens, self._places, counts = run(_sort_choices, chosen, weights, group.size * experts)
        table = self._read(group.gather(counts)).reshape(group.size, group.size, experts)  # Sender, owner, expert.
        sent, received = table[group.rank], table[:, group.rank]
        self._sent, self._received = sent.sum(1).tolist(), received.sum(1).tolist()
        by_sender = received.cumsum().reshape(received.shape)
        by_expert = received.T.cumsum().reshape(received.T.shape).T
        runs = [by_expert.T, (by_sender - by_expert).T, by_sender, by_expert - by_sender]
        tables = np.concatenate([*(each.ravel() for each in runs), by_expert[-1]]).astype(np.int32)
        tables, self.ends = to_device(tables, chosen.device).split([4 * received.size, experts])
        weights = group.exchange(weights, self._received, self._sent)
        self.weights, self._by_expert, self._by_sender = run(_reorderings, tables, weights, varying=(1,))

    def _read(self, counts: Tensor) -> NDArray[np.int64]:
        return counts.cpu().numpy()

    def experts(self) -> Tensor:
        """The expert of each row that this rank has received."""
        return torch.bucketize(torch.arange(len(self._by_expert), device=self.ends.device), self.ends, right=True)

    def sent(self, hidden: Tensor) -> Tensor:
        return _Moved.apply(hidden, self.send_tokens, self.fetch_tokens)

    def send_tokens(self, values: Tensor) -> Tensor:
        rows = values.index_select(0, self._tokens)
        return self._group.exchange(rows, self._received, self._sent).index_select(0, self._by_expert)

    def fetch_choices(self, rows: Tensor) -> Tensor:
        return self._fetch(rows).index_select(0, self._places)

    def fetch_tokens(self, rows: Tensor) -> Tensor:
        return self.run(_sum_choices, self._fetch(rows), self._places.view(self._shape))

    def _fetch(self, rows: Tensor) -> Tensor:
        return self._group.exchange(rows.index_select(0, self._by_sender), self._sent, self._received)


def _sum_choices(rows: Tensor, places: Tensor) -> Tensor:
    return rows[places].sum(1)


def _sort_choices(chosen: Tensor, weights: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The choices' weights and tokens in the order of their experts, their places in that order, and the counts."""
    keys = torch.uint8 if experts < 256 else torch.int16  # Narrow ones take fewer passes.
    ordered, choices = chosen.flatten().to(keys).sort(stable=True)
    places = torch.empty_like(choices).index_put_((choices,), torch.arange(len(choices), device=chosen.device))
    numbers = torch.arange(experts, device=chosen.device, dtype=ordered.dtype)
    counts = torch.bucketize(numbers, ordered, right=True) - torch.bucketize(numbers, ordered)
    return weights.flatten()[choices], choices // chosen.shape[1], places, counts


def _reorderings(tables: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights by expert, that order, and its inverse. An order is runs of rows, with their ends and shifts."""
    places = torch.arange(len(weights), device=weights.device, dtype=tables.dtype)
    there, back = (places + shifts[torch.bucketize(places, ends, right=True)] for ends, shifts in tables.view(2, 2, -1))
    return weights[there], there, back


class _Moved(torch.autograd.Function):
    """A linear map with its transpose. autograd's own gradient of an index would sort, or add in a varying order."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, move: Callable[[Tensor], Tensor], transpose: Any) -> Tensor:
        ctx.transpose = transpose
        return move(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient), None, None
