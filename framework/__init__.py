"""Language-model pretraining in which a run is a function of its config."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from framework.system.errors import RunError, UserError

if TYPE_CHECKING:
    from framework.callbacks.base import Callback, Run
    from framework.config import load_config
    from framework.training.trainer import Outcome, Trainer

__all__ = ["Callback", "Outcome", "Run", "RunError", "Trainer", "UserError", "load_config"]

_MODULES = {
    "Callback": "callbacks.base",
    "Outcome": "training.trainer",
    "Run": "callbacks.base",
    "Trainer": "training.trainer",
    "load_config": "config",
}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `pretrain --help` must not pay.
    if name not in _MODULES:
        raise AttributeError(f"module 'framework' has no attribute '{name}'")
    import_module("framework.system.logs")  # It quiets what the libraries print as they are imported.
    return getattr(import_module(f"framework.{_MODULES[name]}"), name)
