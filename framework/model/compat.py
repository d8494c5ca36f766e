"""Changes to transformers for which it has no public hook."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from inspect import getclosurevars, unwrap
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


def without_kernels(function: Any) -> Callable[..., Any]:
    """The torch code of a function that prefers a package's kernel. The library `kernels` wraps it in a module."""
    is_wrapped = isinstance(function, nn.Module)
    return unwrap(getclosurevars(type(function).forward).nonlocals["func"] if is_wrapped else function)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass
