"""Whether to compile a model, and compiling its blocks."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from framework.config.values import Switch
from framework.distributed.world import World
from framework.errors import first_line
from framework.model.structure import blocks_of

log = logging.getLogger(__name__)

# One rank's FLOPs from which compiling repays itself: some ten minutes of training on CPU, and two on a GPU.
_PAYS_FROM_FLOPS = {"cpu": 6e13, "cuda": 3e16}


def choose_compilation(
    wanted: Switch, saved: bool | None, world: World, *, flops: float, padded: bool, sharded: bool
) -> bool:
    """`saved` is the checkpoint's choice, and `flops` is the work of the whole run.

    `auto` does not compile `padded` rows, which are faster when trimmed, nor blocks whose weights are `sharded`.
    """
    if wanted == "auto":
        pays = flops / world.size > _PAYS_FROM_FLOPS[world.device.type] and not padded
        wanted = (pays if saved is None else saved) and not sharded
    if wanted and (lacking := world.first_of(_missing_compiler(world.device))):
        log.warning("The model is not compiled, and trains more slowly, because this machine lacks %s", lacking)
        return False
    return wanted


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
