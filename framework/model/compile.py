"""Changes to how a model computes that leave its results alone: compilation and gradient checkpointing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from framework.errors import UserError, first_line
from framework.model.structure import blocks_of


def checkpoint_gradients(model: nn.Module) -> None:
    if isinstance(model, PreTrainedModel) and model.supports_gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
        return
    blocks = [block for _, block in blocks_of(model)]
    if not blocks:
        raise UserError("model.gradient_checkpointing needs a model whose layers are in an nn.ModuleList")
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def missing_compiler(device: torch.device) -> str | None:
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
def compiled_blocks(model: nn.Module, cache: Path) -> Iterator[None]:
    """Blocks share one compilation, whatever the depth, and the names of their parameters stay."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch's own place is in /tmp, which a requeued job does not find again.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    blocks = [block for _, block in blocks_of(model)] or [model]
    for block in blocks:
        # Kernels for static shapes do not depend on which shapes came first, which a resume would change.
        block.compile(dynamic=False)
    try:
        # A block that fails to compile runs as it is, with torch's warning.
        with torch._dynamo.config.patch(suppress_errors=True):
            yield
    finally:
        for block in blocks:
            block._compiled_call_impl = None
