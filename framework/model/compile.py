"""Whether to compile a model, and compiling its parts."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.config.schema import ModelConfig
from framework.distributed.world import World
from framework.errors import first_line
from framework.model.structure import blocks_of

log = logging.getLogger(__name__)

# One rank's FLOPs from which compiling repays itself: some ten minutes of training on CPU, and two on a GPU.
_PAYS_FROM_FLOPS = {"cpu": 6e13, "cuda": 3e16}


def wants_compilation(config: ModelConfig, saved: bool | None, device: str, *, flops: float, padded: bool) -> bool:
    """`saved` is the checkpoint's choice, and `flops` is one rank's work in the whole run.

    `auto` does not compile `padded` rows, which are faster when trimmed. fp8 on a GPU is slow unless it is compiled.
    """
    if config.compile != "auto":
        return config.compile
    pays = flops > _PAYS_FROM_FLOPS[device] and not padded
    return (pays if saved is None else saved) or (config.fp8 and device == "cuda")


def can_compile(world: World) -> bool:
    """This is a collective call."""
    if lacking := world.first_of(_missing_compiler(world.device)):
        log.warning("The model is not compiled, and trains more slowly, because this machine lacks %s", lacking)
    return not lacking


def _missing_compiler(device: torch.device) -> str | None:
    """What torch.compile lacks on this machine."""
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        if not has_triton():
            return "Triton"
        return None if any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")) else "a C compiler"
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        return f"a C++ compiler ({first_line(error)})"
    return None


@contextmanager
def compiled_forwards(parts: list[nn.Module], cache: Path) -> Iterator[None]:
    """Parts of one class share a compilation."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch's own place is in /tmp, which a requeued job does not find again.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    with ExitStack() as stack:
        for part in parts:
            # Compiling the module's call would trace its hooks too, which are ZeRO-3's communication.
            stack.enter_context(patch.object(part, "forward", _CompiledForward(part.forward)))
        # A block that fails to compile runs as it is, with torch's warning. Under checkpointing it would not be
        # compiled at all, since transformers sets a context variable in it, which the recomputation can do without.
        lenient = {"suppress_errors": True, "skip_fwd_side_effects_in_bwd_under_checkpoint": True}
        stack.enter_context(torch._dynamo.config.patch(lenient))
        # A view of a weight that is kept for the backward pass would keep ZeRO-3 from freeing the weight.
        stack.enter_context(torch._functorch.config.patch(recompute_views=True))
        if F.linear is not torch._C._nn.linear:
            stack.enter_context(patch.object(F, "linear", _plain_when_traced(F.linear)))
        yield


def _plain_when_traced(replacement: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """ZeRO-3 replaces `F.linear` with one that reads each weight's number, so that no two blocks would share code."""

    def either(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return (torch._C._nn.linear if torch.compiler.is_compiling() else replacement)(input, weight, bias)

    return either


def parts_to_compile(model: Any, *, whole: bool, norms: bool) -> list[nn.Module]:
    """The `whole` decoder, or else its blocks. The `norms` around those each take a dozen passes if left out."""
    if whole:
        return [model.base_model]
    blocks = [block for _, block in blocks_of(model)]
    inside = {module for block in blocks for module in block.modules()}
    outside = [m for m in model.modules() if norms and m not in inside and type(m).__name__.endswith("RMSNorm")]
    return blocks + outside if blocks else [model]


class _CompiledForward:
    """Only training runs the compiled code, since other calls vary in their shapes."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.__wrapped__ = forward
        # Kernels for static shapes do not depend on which shapes came first, which a resume would change.
        self._compiled = torch.compile(forward, dynamic=False)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return (self._compiled if torch.is_grad_enabled() else self.__wrapped__)(*arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, such as a callback's average, must compute with its own weights."""
        return partial, (self.__wrapped__,)
