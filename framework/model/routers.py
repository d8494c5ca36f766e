"""The routers of a mixture of experts: where they and their biases are, and what they choose in a forward pass."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from framework.model.structure import has_experts, shape_of
from framework.system.patching import replaced

_ROUTER = re.compile(r"(^|_)router$|^(moe_)?gat(e|ing)$")
_BIAS = re.compile(r"_bias(es)?$")
"""A bias that only steers the choice has a name of its own. A plain `bias` is a layer's, and has a gradient."""


class Router(NamedTuple):
    name: str
    module: nn.Module
    bias: str | None
    """The name of the tensor that it adds to the scores when it chooses."""


def routers_of(model: nn.Module) -> list[Router]:
    """Each gate that has a stack or a list of experts beside it."""
    routers = []
    for path, mixture in model.named_modules() if has_experts(model) else ():
        gates = [name for name, _ in mixture.named_children() if _ROUTER.search(name)]
        if not (gates and any(_holds_experts(*child) for child in mixture.named_children())):
            continue
        gate = mixture.get_submodule(gates[0])
        near = [*mixture.named_parameters(path, recurse=False), *mixture.named_buffers(path, recurse=False)]
        near += [*gate.named_parameters(name := f"{path}.{gates[0]}"), *gate.named_buffers(name)]
        routers.append(Router(name, gate, next((key for key, _ in near if _BIAS.search(key)), None)))
    return routers


def _holds_experts(name: str, module: nn.Module) -> bool:
    is_stack = any(len(shape_of(parameter)) == 3 for parameter in module.parameters(recurse=False))
    return "experts" in name or (is_stack and not isinstance(module, nn.Conv1d))


def keep_biases_as_buffers(model: nn.Module) -> None:
    """Some families hold a router's bias as a frozen parameter, which engines would round to bf16 and partition."""
    for owner, _, leaf in (router.bias.rpartition(".") for router in routers_of(model) if router.bias):
        if isinstance(bias := getattr(module := model.get_submodule(owner), leaf), nn.Parameter):
            delattr(module, leaf)
            module.register_buffer(leaf, torch.zeros(bias.shape) if bias.is_meta else bias.detach().float())


class Routed(NamedTuple):
    """One call of a router."""

    router: nn.Module
    outputs: tuple[Any, ...]


@dataclass
class _Recording:
    calls: list[Routed] | None = None


_recording = _Recording()


@contextmanager
def recording_routers() -> Iterator[list[Routed]]:
    """Collect the calls of the routers that are `watched`. A recording around this one gets them too.

    A compiled block needs a recording of its own, since its code holds only for a list of one length.
    """
    own: list[Routed] = []
    outer, _recording.calls = _recording.calls, own
    try:
        yield own
    finally:
        _recording.calls = outer
    if outer is not None:
        outer += own


def not_recording() -> AbstractContextManager[None]:
    return replaced(_recording, "calls", None)


@contextmanager
def watched(routers: Sequence[Router]) -> Iterator[None]:
    with ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(router.module.register_forward_hook(_record))
        yield


def _record(router: nn.Module, _inputs: Any, output: Any) -> None:
    """It computes nothing, so a block that is recomputed outside the recording does the same work."""
    if _recording.calls is not None:
        _recording.calls.append(Routed(router, output if isinstance(output, tuple) else (output,)))


@dataclass(frozen=True)
class RouterOutputs:
    """What a model's routers return, which differs by family."""

    scores: int | None
    """The place of a value for each token and expert."""
    kind: str
    """Those values are `probabilities`, or else the logits of a `softmax` or of a `sigmoid`."""
    choices: int | None
    """The place of each token's experts."""

    @classmethod
    def read(cls, router: Router, inputs: tuple[Any, ...], named: dict[str, Any], tokens: int, experts: int) -> Self:
        """Call the router on the inputs of a forward pass over this many tokens, and see what it does."""
        with _FunctionNames() as used:
            output = router.module.forward(*inputs, **named)
        outputs = dict(enumerate(output if isinstance(output, tuple) else (output,)))
        rows = {at: each.flatten(0, -2) for at, each in outputs.items() if torch.is_tensor(each) and each.ndim > 1}
        rows = {at: each for at, each in rows.items() if len(each) == tokens}
        wide = {at: each.float() for at, each in rows.items() if each.is_floating_point() and each.shape[1] >= experts}
        # The chosen experts' weights may be as wide as the logits, but they are never negative.
        scores = next((at for at, each in wide.items() if (each < 0).any()), next(iter(wide), None))
        kind = "sigmoid" if "sigmoid" in used.names else "softmax"
        if scores is not None and (wide[scores] >= 0).all() and ((wide[scores].sum(1) - 1).abs() < 0.02).all():
            kind = "probabilities"
        return cls(scores, kind, next((at for at, each in rows.items() if not each.is_floating_point()), None))

    def probabilities(self, scores: Tensor) -> Tensor:
        """A sigmoid's values are divided by their sum, as in DeepSeek-V3's loss."""
        if self.kind == "softmax":
            return scores.softmax(-1, torch.float32)
        values = scores.float().sigmoid() if self.kind == "sigmoid" else scores.float()
        return values / (values.sum(-1, keepdim=True) + 1e-20)


class _FunctionNames(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(function.__name__)
        return function(*args, **(kwargs or {}))
