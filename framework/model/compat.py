"""Changes to transformers for which it has no public hook."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from inspect import getmodule
from typing import Any

from torch import nn
from transformers import PreTrainedModel, modeling_utils

from framework.system.patching import replaced


def without_dispatch() -> AbstractContextManager[None]:
    """Load with a device map, but without the hooks that would move each layer's inputs to its device, even `meta`."""
    return replaced(modeling_utils, "accelerate_dispatch", _do_nothing)


def without_initialisation(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Resize embeddings without initialising the new ones, on which xLSTM's `_init_weights` fails."""
    return replaced(model, "_init_weights", _do_nothing)


def using_scan(mixer: nn.Module, scan: Callable[..., Any]) -> AbstractContextManager[None]:
    """Have a Mamba-1 layer call `scan`. It finds its scan by a global name, which other models must still see."""
    return replaced(getmodule(mixer), "mamba_selective_scan", scan)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass
